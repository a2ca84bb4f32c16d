"""Probing endpoints, to learn whether they can work and which models they serve."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from proxy_core.endpoints import builds, recognition
from proxy_core.endpoints.asking import Answer, Asker, ShareProbe, Unreachable
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.gauge_reader import GaugeReader
from proxy_core.endpoints.lifecycle import Diagnosis, Fault, State
from proxy_core.endpoints.rhythm import recently, until_multiple
from proxy_core.endpoints.step_probe import StepProbe
from proxy_core.errors import KEY_REFUSED, describe, is_our_shortage
from proxy_core.family import EngineFamily
from proxy_core.family.traits import UNKNOWN
from proxy_core.freezes import OwnFreezes
from proxy_core.http import paths
from proxy_core.http.messages import BUILDS, ENGINES, HAS_SIGNS
from proxy_core.tasks import spawn
from registry import clock
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

# An engine that is not up is asked this many times as often, so that it joins promptly.
_EAGERNESS = 4
# An idle endpoint is probed only once in this many intervals.
_INTERVALS_WHEN_IDLE = 8
_MODELS_INTERVAL = 30.0

_PAUSED = Diagnosis(Fault.PAUSED, "it is paused")
_NOT_READY = Diagnosis(Fault.PAUSED, "it is paused, starting or stopping")
_ASLEEP = Diagnosis(Fault.ASLEEP, "it is asleep")
_KEY_REFUSED = Diagnosis(Fault.KEY_REFUSED, KEY_REFUSED)


@dataclass(slots=True)
class _Watch:
    on_change: Callable[[Endpoint], None]
    is_idle: Callable[[Endpoint], bool]
    gauges: GaugeReader
    steps: StepProbe
    since: float  # a sibling's request serves this probe if it began then or later
    listed_at: float = -math.inf
    has_pause_route: bool = True  # an engine may have it only in a development mode
    refuses_key: bool = False
    has_answered: bool = False
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    next_done: asyncio.Event = field(default_factory=asyncio.Event)
    first_done: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[None]] = field(init=False)

    def probe_now(self) -> None:
        self.since = clock.now()
        self.hurry.set()


class Prober:
    """Keeps each watched endpoint's health, models and gauges up to date."""

    def __init__(
        self,
        families: Sequence[EngineFamily],
        interval: float,
        timeout: float,
        api_key: str,
        needs_key: bool = True,
        share: ShareProbe | None = None,
    ) -> None:
        """A caller that sends no requests unsets `needs_key`: a refused key is then no fault."""
        self._families, self._needs_key = families, needs_key
        self.asker = Asker(timeout, api_key, share)
        self.own_freezes = OwnFreezes()
        # How often an engine was seen to pause or to go on, in which time its weights may change.
        self.halts_seen = 0
        self._interval = interval
        self._timeout = timeout
        self._watches: dict[Endpoint, _Watch] = {}
        self._refresh: asyncio.Task[None] | None = None
        self._shortages = ThrottledCounter(log, "probe")

    def watch(
        self,
        endpoint: Endpoint,
        on_change: Callable[[Endpoint], None],
        is_idle: Callable[[Endpoint], bool] = lambda _: False,
    ) -> None:
        """Start probing the endpoint, less often while `is_idle`.

        `on_change` is called when its health or its models change, and after each probe that finds
        it frozen.
        """
        gauges = GaugeReader(endpoint, self.asker, lambda: self.doubt_listing(endpoint))
        steps = StepProbe(endpoint, self.asker)
        since = recently(self._interval, clock.now())
        watch = self._watches[endpoint] = _Watch(on_change, is_idle, gauges, steps, since)
        watch.tasks = [
            spawn(self._keep_probing(endpoint, watch)),
            spawn(gauges.keep_reading(self._interval)),
        ]

    def probe_now(self, endpoint: Endpoint) -> None:
        if watch := self._watches.get(endpoint):
            watch.probe_now()

    async def look_at(self, endpoint: Endpoint, within: float, needs_step: bool = False) -> None:
        """Bring its ranks' activity up to date, as far as that can be done in time.

        With `needs_step`, a rank that has no other way to show a step is asked for a token.
        """
        if watch := self._watches.get(endpoint):
            watch.probe_now()
            await watch.gauges.read(watch.since, within)
            if needs_step:
                await watch.steps.ask(within)

    def hurry_gauges(self, endpoint: Endpoint) -> None:
        if watch := self._watches.get(endpoint):
            watch.gauges.hurry()

    async def read_gauges(self, endpoint: Endpoint, since: float, within: float) -> bool:
        """Say whether what we know from its metrics is now at least as new as `since`."""
        watch = self._watches.get(endpoint)
        return watch is not None and await watch.gauges.read_since(since, within)

    def has_pause_route(self, endpoint: Endpoint) -> bool:
        watch = self._watches.get(endpoint)
        return watch is None or watch.has_pause_route

    async def is_gone(self, endpoint: Endpoint) -> bool:
        """Say whether the endpoint has left, or fails a probe that begins after this call."""
        if (watch := self._watches.get(endpoint)) and endpoint.lifecycle.is_up:
            watch.probe_now()
            await watch.next_done.wait()
        return endpoint not in self._watches or not endpoint.lifecycle.is_up

    async def probe(self, endpoint: Endpoint) -> None:
        """Wait for a probe that begins after this call, but not for long."""
        if watch := self._watches.get(endpoint):
            watch.probe_now()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(watch.next_done.wait(), 2 * self._timeout)

    async def until_all_probed(self) -> None:
        for watch in list(self._watches.values()):
            await watch.first_done.wait()

    def forget(self, endpoint: Endpoint) -> None:
        watch = self._watches.pop(endpoint)
        watch.next_done.set()
        watch.first_done.set()
        watch.steps.close()
        for task in watch.tasks:
            task.cancel()

    def doubt_listing(self, endpoint: Endpoint) -> None:
        """The engine may have changed its models, its version or its key, so ask again."""
        if watch := self._watches.get(endpoint):
            watch.listed_at = -math.inf
            watch.probe_now()

    async def refresh_models(self) -> None:
        """Read again any model list that is older than a probe interval, to find new adapters."""
        if not self._refresh or self._refresh.done():
            self._refresh = spawn(self._list_stale_models())
        # A DP proxy that asks its ranks must still answer its front door in time.
        await asyncio.wait([self._refresh], timeout=self._timeout / 2)

    async def __aenter__(self) -> Self:
        self._noting_freezes = spawn(self.own_freezes.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for watch in self._watches.values() for task in watch.tasks]
        tasks += [task for task in (self._refresh, self._noting_freezes) if task]
        for endpoint in list(self._watches):
            self.forget(endpoint)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.asker.close()

    async def _keep_probing(self, endpoint: Endpoint, watch: _Watch) -> None:
        while True:
            watch.hurry.clear()
            done, watch.next_done = watch.next_done, asyncio.Event()
            was_silent = False
            try:
                was_silent = await self._probe(endpoint, watch)
            except Exception:
                log.exception("bug while probing %s; probing goes on", endpoint.label)
            finally:
                done.set()
                watch.first_done.set()
            # A silence is followed up at once, since a frozen engine still takes work.
            period = self._timeout if was_silent else await self._until_due(endpoint, watch)
            watch.since = max(watch.since, recently(period, clock.now()))

    async def _until_due(self, endpoint: Endpoint, watch: _Watch) -> float:
        """Return the period with which it is probed."""
        is_up, is_halted = endpoint.lifecycle.is_up, endpoint.lifecycle.is_halted
        period = self._interval if is_up or is_halted else self._interval / _EAGERNESS
        rhythm, began = self.asker.rhythm, clock.now()
        delay = rhythm.delay(period, began)
        for _ in range(_INTERVALS_WHEN_IDLE if is_up else 1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await watch.hurry.wait()
            is_time = rhythm.has_struck(_INTERVALS_WHEN_IDLE * period, began, clock.now())
            if is_time or watch.hurry.is_set() or not watch.is_idle(endpoint):
                break
            # Idle nodes are looked at together, which wakes the loop once for all of them.
            delay = until_multiple(period, clock.now())
        return period

    async def _probe(self, endpoint: Endpoint, watch: _Watch) -> bool:
        """Return whether the endpoint stayed silent."""
        lifecycle, was_silent, was_halted = endpoint.lifecycle, False, endpoint.lifecycle.is_halted
        before, reason_before, started = lifecycle.health, lifecycle.health_reason, clock.now()
        try:
            diagnosis = await self._examine(endpoint, watch)
        except OSError as error:
            was_silent = isinstance(error, TimeoutError)
            self._note_no_answer(endpoint, error, started)
        else:
            if diagnosis:
                lifecycle.probe_failed(diagnosis)
            else:
                lifecycle.probe_passed()
        self.halts_seen += lifecycle.is_halted != was_halted
        if lifecycle.health is not before and lifecycle.is_up:
            log.info("%s is up", endpoint.label)
        elif lifecycle.health is not before:
            log.warning("%s is down: %s", endpoint.label, lifecycle.health_reason)
        elif before is State.STARTING and lifecycle.health_reason != reason_before:
            log.info("waiting for %s: %s", endpoint.label, lifecycle.health_reason)
        if lifecycle.health is not before or lifecycle.is_frozen:
            watch.on_change(endpoint)
        return was_silent

    def _note_no_answer(self, endpoint: Endpoint, error: OSError, started: float) -> None:
        if is_our_shortage(error.__cause__):
            self._shortages.add(
                "probe", f"cannot probe {endpoint.label} for lack of sockets: {error}"
            )
        elif self.own_freezes.any_since(started):
            self.probe_now(endpoint)
        elif isinstance(error, TimeoutError):
            reason = f"no answer on {endpoint.family.probes.HEALTH_PATH} within {self._timeout:g} s"
            endpoint.lifecycle.probe_unanswered(reason, tokens_came=endpoint.heard_at > started)
        else:
            fault = Fault.UNREACHABLE if isinstance(error, Unreachable) else Fault.ERROR
            endpoint.lifecycle.probe_failed(Diagnosis(fault, describe(error)))

    async def _examine(self, endpoint: Endpoint, watch: _Watch) -> Diagnosis | None:
        """Return why the endpoint cannot work, if so. Raises OSError if it does not answer."""
        if not (watch.has_answered or (endpoint.heartbeat and endpoint.heartbeat.ranks)):
            await self._recognise(endpoint, watch)
        probes, is_up = endpoint.family.probes, endpoint.lifecycle.is_up
        answer, started = await self.asker.probe(endpoint.address, probes.HEALTH_PATH, watch.since)
        watch.since, watch.has_answered = max(watch.since, started), True
        endpoint.note_is_node(HAS_SIGNS.decode() in answer.headers)
        if answer.refusal:
            return Diagnosis(Fault.ERROR, answer.refusal)
        if answer.status == 503 and not (probes.IS_PAUSED_PATH or endpoint.is_node):
            return _NOT_READY
        # The original DP proxy script has no such route, so a 404 counts as a sign of life.
        if answer.status >= 500:
            return Diagnosis(Fault.ERROR, f"{probes.HEALTH_PATH} answered {answer.status}")
        before = _identity(endpoint)
        endpoint.note_builds(builds.from_header(answer.headers.get(BUILDS.decode(), "")))
        if ranks := answer.headers.get(ENGINES.decode()):
            recognition.recognise_ranks(endpoint, ranks, self._families)
        if is_up and _identity(endpoint) != before:
            watch.on_change(endpoint)
        is_time = self.asker.rhythm.has_struck(_MODELS_INTERVAL, watch.listed_at, started)
        if is_time or not is_up or started > watch.listed_at + _MODELS_INTERVAL:
            # It may have restarted with other weights, so the list that we have is worth nothing.
            silent_on = await self._list_models(endpoint, watch)
            if silent_on and not is_up and (endpoint.models or silent_on != paths.MODELS):
                return Diagnosis(Fault.ERROR, f"it does not answer on {silent_on}")
            watch.has_pause_route = True
        if watch.refuses_key:
            return _KEY_REFUSED
        is_paused: bool | None = False
        # An engine may pass that probe while asleep or paused. A DP proxy checks its own ranks.
        if not endpoint.is_node:
            if not is_up:
                await watch.gauges.read(watch.since)
            if watch.gauges.is_asleep:
                return _ASLEEP
            if is_paused := watch.has_pause_route and await self._is_paused(endpoint, watch):
                return _PAUSED
        if is_paused is None:
            return _PAUSED if endpoint.lifecycle.fault is Fault.PAUSED else None
        for member in endpoint.members:
            member.activity.note_passed_probe(started)
        endpoint.activity.note_passed_probe(started)
        return None

    async def _recognise(self, endpoint: Endpoint, watch: _Watch) -> None:
        """One family's probe can cost an engine of another a token, so this comes before any."""
        with contextlib.suppress(TimeoutError):
            answer = await self._get(endpoint, watch, paths.MODELS)
            models = recognition.read_models(answer.body) or []
            recognition.recognise(endpoint, models, self._families)
            # Without the engine's key, we can tell only by a probe that is the family's own.
            for family in self._families if answer.status == 401 else ():
                path = family.probes.HEALTH_PATH
                if path != paths.HEALTH:
                    said = await self._get(endpoint, watch, path)
                    if said.status in (200, 503) and HAS_SIGNS.decode() not in said.headers:
                        endpoint.note_family(family)

    async def _is_paused(self, endpoint: Endpoint, watch: _Watch) -> bool | None:
        """Return None if it does not say in time. The engine core answers only between steps."""
        if not (probes := endpoint.family.probes).IS_PAUSED_PATH:
            return False
        try:
            answer = await self._get(endpoint, watch, probes.IS_PAUSED_PATH)
        except OSError:
            return None
        is_paused = probes.read_is_paused(answer.body)
        watch.has_pause_route = is_paused is not None
        return bool(is_paused)

    async def _list_stale_models(self) -> None:
        stale = [
            self._list_models(endpoint, watch)
            for endpoint, watch in self._watches.items()
            if endpoint.lifecycle.is_up and clock.now() > watch.listed_at + self._interval
        ]
        await asyncio.gather(*stale)

    async def _list_models(self, endpoint: Endpoint, watch: _Watch) -> str:
        """Return the path on which it stayed silent, if any. It need not say what it serves."""
        is_in_doubt = watch.listed_at == -math.inf or not endpoint.lifecycle.is_up
        watch.listed_at, before = clock.now(), _identity(endpoint)
        try:
            answer = await self._get(endpoint, watch, paths.MODELS)
        except OSError:
            return paths.MODELS
        if endpoint not in self._watches:
            return paths.MODELS
        watch.refuses_key = self._needs_key and answer.status == 401
        if answer.status in (401, 403) and endpoint.lifecycle.fault is not Fault.KEY_REFUSED:
            log.warning("%s wants an API key that we lack: set --engine-api-key", endpoint.label)
        models = recognition.read_models(answer.body)
        recognition.recognise(endpoint, models or [], self._families)
        is_in_doubt |= models is not None and endpoint.base_models != list(builds.roots_of(models))
        silent_on = await self._read_traits(endpoint, watch, is_in_doubt)
        if models is not None:
            endpoint.note_models(models)
        if _identity(endpoint) != before and endpoint.lifecycle.is_up and endpoint in self._watches:
            watch.on_change(endpoint)
        return silent_on

    async def _read_traits(self, endpoint: Endpoint, watch: _Watch, is_in_doubt: bool) -> str:
        """Return the path if it stayed silent, and we cannot do without its answer."""
        probes = endpoint.family.probes
        is_known = endpoint.traits != UNKNOWN and not is_in_doubt
        if probes.ARE_TRAITS_DEAR and (endpoint.is_node or is_known):
            return ""
        try:
            said = await self._get(endpoint, watch, probes.TRAITS_PATH)
        except OSError:
            return probes.TRAITS_PATH if probes.ARE_TRAITS_DEAR else ""
        if probes.ARE_TRAITS_DEAR and said.status >= 500:
            return probes.TRAITS_PATH
        endpoint.note_traits(probes.read_traits(said.body))
        return ""

    async def _get(self, endpoint: Endpoint, watch: _Watch, path: str) -> Answer:
        return (await self.asker.probe(endpoint.address, path, watch.since))[0]


def _identity(endpoint: Endpoint) -> object:
    listed = endpoint.model_names, endpoint.max_model_len
    return *listed, endpoint.builds, endpoint.family, endpoint.traits
