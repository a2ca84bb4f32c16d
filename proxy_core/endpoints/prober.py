"""Asking engines, for as long as they are watched, whether they can work and what they serve."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import msgspec

from proxy_core.endpoints.asking import Asker, Unreachable
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.gauge_reader import GaugeReader
from proxy_core.endpoints.health import ASLEEP, PAUSED, State
from proxy_core.errors import describe, is_our_shortage
from proxy_core.http.messages import HAS_SIGNS
from proxy_core.pauses import OwnPauses
from proxy_core.tasks import spawn
from proxy_core.vllm.refusals import KEY_REFUSED
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

T = TypeVar("T")

# An engine that is not up is asked this many times as often, so that it joins promptly.
_EAGERNESS = 4
_INTERVALS_AT_REST = 8
_MODELS_INTERVAL = 30.0


class _ModelList(msgspec.Struct):
    data: list[dict[str, Any]]


class _Version(msgspec.Struct):
    version: str


class _Paused(msgspec.Struct):
    is_paused: bool


@dataclass(slots=True)
class _Watch:
    on_change: Callable[[Endpoint], None]
    gauges: GaugeReader
    has_pause_route: bool = True  # vLLM has it only in its development mode
    refuses_key: bool = False
    hurry: asyncio.Event = field(default_factory=asyncio.Event)
    next_done: asyncio.Event = field(default_factory=asyncio.Event)
    tasks: list[asyncio.Task[None]] = field(init=False)


class Prober:
    """Keeps each watched engine's health, models and gauges up to date."""

    def __init__(
        self, interval: float, timeout: float, api_key: str, needs_key: bool = True
    ) -> None:
        """Without `needs_key`, we send no requests, so an engine may refuse our key and be up."""
        self._needs_key = needs_key
        self.asker = Asker(timeout, api_key)
        self.own_pauses = OwnPauses()
        self._interval = interval
        self._timeout = timeout
        self._watches: dict[Endpoint, _Watch] = {}
        self._refresh: asyncio.Task[None] | None = None
        self._shortages = ThrottledCounter(log, "probe")

    def watch(self, endpoint: Endpoint, on_change: Callable[[Endpoint], None]) -> None:
        """`on_change` hears of each new state or model, and of each probe that finds it frozen."""

        async def get_metrics() -> tuple[int, bytes]:
            return (await self.asker.get(endpoint.address, "/metrics"))[:2]

        gauges = GaugeReader(endpoint, get_metrics, on_asleep=lambda: self.probe_now(endpoint))
        watch = self._watches[endpoint] = _Watch(on_change, gauges)
        watch.tasks = [
            spawn(self._keep_probing(endpoint, watch)),
            spawn(gauges.keep_reading(self._interval)),
        ]

    def probe_now(self, endpoint: Endpoint) -> None:
        if watch := self._watches.get(endpoint):
            watch.hurry.set()

    async def look_at(self, endpoint: Endpoint, within: float) -> None:
        """Bring its ranks' activity up to date, as far as that can be done in time."""
        if watch := self._watches.get(endpoint):
            watch.hurry.set()
            await watch.gauges.read(within)

    async def is_gone(self, endpoint: Endpoint) -> bool:
        """Whether the engine has left, or is down by a probe that has not begun yet."""
        if (watch := self._watches.get(endpoint)) and endpoint.health.state is State.UP:
            watch.hurry.set()
            await watch.next_done.wait()
        return endpoint not in self._watches or endpoint.health.state is not State.UP

    def forget(self, endpoint: Endpoint) -> None:
        watch = self._watches.pop(endpoint)
        watch.next_done.set()
        for task in watch.tasks:
            task.cancel()

    def doubt_listing(self, endpoint: Endpoint) -> None:
        """The engine has refused a model or our key, so its next probe asks for its list."""
        endpoint.listed_at = -math.inf
        self.probe_now(endpoint)

    async def refresh_models(self) -> None:
        """Bring the lists to at most one probe interval old: adapters are loaded at run time."""
        if not self._refresh or self._refresh.done():
            self._refresh = spawn(self._list_stale_models())
        # A DP proxy that asks its ranks must still answer its front door in time.
        await asyncio.wait([self._refresh], timeout=self._timeout / 2)

    async def __aenter__(self) -> Self:
        self._noting_pauses = spawn(self.own_pauses.run())
        return self

    async def __aexit__(self, *_: object) -> None:
        tasks = [task for watch in self._watches.values() for task in watch.tasks]
        tasks += [task for task in (self._refresh, self._noting_pauses) if task]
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
            # A silence is followed up at once, since a frozen engine still takes work.
            if not was_silent:
                await self._pause(endpoint, watch.hurry)

    async def _pause(self, endpoint: Endpoint, hurry: asyncio.Event) -> None:
        is_up = endpoint.health.state is State.UP
        pause = (
            self._interval if is_up or endpoint.health.is_halted else self._interval / _EAGERNESS
        )
        for _ in range(_INTERVALS_AT_REST if is_up else 1):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await hurry.wait()
            # Resting nodes are looked at together, which wakes the loop once for all of them.
            pause = 1.5 * self._interval - (time.monotonic() + self._interval / 2) % self._interval
            # A link has pings of its own, which show a node's death or freeze.
            is_resting = endpoint.ready_link and not endpoint.members[0].in_flight
            if hurry.is_set() or not is_resting:
                return

    async def _probe(self, endpoint: Endpoint, watch: _Watch) -> bool:
        """Returns whether the engine stayed silent."""
        health, was_silent = endpoint.health, False
        before, reason_before, started = health.state, health.reason, time.monotonic()
        try:
            objection = await self._objection(endpoint, watch)
        except OSError as error:
            was_silent = isinstance(error, TimeoutError)
            self._note_no_answer(endpoint, error, started)
        else:
            if objection:
                health.failed(objection)
            else:
                health.answered()
        if health.state is not before:
            endpoint.begin_life()
            _log_change(endpoint)
        elif before is State.STARTING and health.reason != reason_before:
            log.info("waiting for %s: %s", endpoint.label, health.reason)
        if health.state is not before or health.is_frozen:
            watch.on_change(endpoint)
        return was_silent

    def _note_no_answer(self, endpoint: Endpoint, error: OSError, started: float) -> None:
        if is_our_shortage(error.__cause__):
            self._shortages.add(
                "probe", f"cannot probe {endpoint.label} for lack of sockets: {error}"
            )
        elif self.own_pauses.any_since(started):
            self.probe_now(endpoint)
        elif isinstance(error, TimeoutError):
            reason = f"no answer on /health within {self._timeout:g} s"
            endpoint.health.stayed_silent(reason, tokens_flow=endpoint.heard_at > started)
        else:
            endpoint.health.failed(describe(error), is_unreachable=isinstance(error, Unreachable))

    async def _objection(self, endpoint: Endpoint, watch: _Watch) -> str:
        """Why an engine that answers cannot work, or "". Raises OSError if it does not answer."""
        started, is_up = time.monotonic(), endpoint.health.state is State.UP
        answer = await self.asker.get(endpoint.address, "/health")
        endpoint.has_signs = HAS_SIGNS.decode() in answer.headers
        # The original DP proxy script has no such route. Its 404 is a sign of life.
        if answer.status >= 500:
            return f"/health answered {answer.status}"
        if not is_up or _list_age(endpoint) > _MODELS_INTERVAL:
            await self._list_models(endpoint)
            watch.has_pause_route = True
        if watch.refuses_key:
            return KEY_REFUSED
        is_paused: bool | None = False
        # vLLM passes /health while it is asleep or paused. A DP proxy speaks for its ranks.
        if not endpoint.is_node:
            if not is_up:
                await self._read_version(endpoint)
                await watch.gauges.read()
            if watch.gauges.is_asleep:
                return ASLEEP
            if is_paused := watch.has_pause_route and await self._is_paused(endpoint, watch):
                return PAUSED
        if is_paused is None:
            return PAUSED if endpoint.health.reason == PAUSED else ""
        for member in endpoint.members:
            member.activity.passed_probe_at = started
        return ""

    async def _is_paused(self, endpoint: Endpoint, watch: _Watch) -> bool | None:
        """None if it does not say in time. Its core answers this, and only between steps."""
        try:
            answer = await self.asker.get(endpoint.address, "/is_paused")
        except OSError:
            return None
        said = _decode(answer.body, _Paused)
        watch.has_pause_route = said is not None
        return bool(said and said.is_paused)

    async def _read_version(self, endpoint: Endpoint) -> None:
        with contextlib.suppress(OSError):
            said = _decode((await self.asker.get(endpoint.address, "/version")).body, _Version)
            endpoint.version = said.version if said else ""
            for member in endpoint.members:
                member.activity.is_vllm = bool(endpoint.version)

    async def _list_stale_models(self) -> None:
        answering = (endpoint for endpoint in self._watches if endpoint.health.state is State.UP)
        stale = [endpoint for endpoint in answering if _list_age(endpoint) > self._interval]
        await asyncio.gather(*map(self._list_models, stale))

    async def _list_models(self, endpoint: Endpoint) -> None:
        """An engine that will not say what it serves is used all the same."""
        endpoint.listed_at, names = time.monotonic(), endpoint.model_names
        try:
            answer = await self.asker.get(endpoint.address, "/v1/models")
        except OSError:
            return
        if not (watch := self._watches.get(endpoint)):
            return
        watch.refuses_key = self._needs_key and answer.status == 401
        if answer.status in (401, 403) and endpoint.health.reason != KEY_REFUSED:
            log.warning("%s wants an API key that we lack: set --engine-api-key", endpoint.label)
        if listing := _decode(answer.body, _ModelList):
            endpoint.set_models(listing.data)
        if endpoint.model_names != names and endpoint.health.state is State.UP:
            watch.on_change(endpoint)


def _decode(body: bytes, shape: type[T]) -> T | None:
    try:
        return msgspec.json.decode(body, type=shape)
    except (ValueError, RecursionError):
        return None


def _list_age(endpoint: Endpoint) -> float:
    return time.monotonic() - endpoint.listed_at


def _log_change(endpoint: Endpoint) -> None:
    if endpoint.health.state is State.UP:
        log.info("%s is up", endpoint.label)
    else:
        log.warning("%s is down: %s", endpoint.label, endpoint.health.reason)
