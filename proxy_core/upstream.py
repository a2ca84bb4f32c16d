"""Opening legs to ranks, over HTTP or a link, and ending those that would otherwise hang."""

import asyncio
import functools
import math
from collections.abc import Callable
from typing import Protocol

from proxy_core.endpoints.activity import Activity
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import Fault
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import FULL, SHUTTING_DOWN, Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.pause_query import ABORT
from proxy_core.family.requests import LastLeg
from proxy_core.http import messages as http
from proxy_core.http.patch import NO_CHANGE, Patch
from proxy_core.observe.timeline import CALL, DECODE, PREFILL, Stretch, Timeline
from proxy_core.relay.connection import HttpLeg
from proxy_core.relay.http_client import HttpClient
from proxy_core.relay.leg import Leg
from registry import clock

# Deadlines count ticks and not the clock, so that a freeze of our own blames no engine.
TICK = 0.25
_TICKS_TO_PROVE_ALIVE = 12
_TIME_TO_REACH_THE_SCHEDULER = 1.0


class Link(Protocol):
    """A transport that carries legs in place of HTTP."""

    async def open(self, call: http.Call) -> Leg: ...


class Upstream:
    """Opens every leg of a proxy, and keeps their deadlines."""

    def __init__(
        self,
        api_key: str,
        prober: Prober,
        max_reply_size: int,
        link_to: Callable[[Endpoint], Link | None] = lambda _: None,
    ) -> None:
        """`link_to` returns an endpoint's link, if it has one that is ready."""
        self.link_to = link_to
        self._max_reply_size = max_reply_size
        self.set_api_key(api_key)
        self.pause_mode = ""  # that of an operator's pause, while there is one
        self._prober = prober
        self._http = HttpClient()
        self._legs: dict[Leg, Rank] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._closed = False
        self._last_failure = (0, "", Cause.FINAL)

    def set_api_key(self, api_key: str) -> None:
        self._key_headers = http.bearer(api_key)

    def set_pause_mode(self, mode: str) -> None:
        """While an operator has paused the engines, no deadline runs and silence ends no leg."""
        self.pause_mode = mode

    async def open(
        self, rank: Rank, exchange: Exchange, patch: Patch = NO_CHANGE, expires: float = math.inf
    ) -> Leg:
        """Send the request, as the patch changes it. After `expires` it is not sent any more."""
        endpoint, failure_before = rank.endpoint, self._last_failure
        if self._closed:
            raise self._failure()
        request_id = patch.request_id.encode() or exchange.request_id
        headers = [*exchange.headers, http.JSON_CONTENT, (http.REQUEST_ID, request_id)]
        if self._key_headers and self._prober.asker.may_have_key(endpoint.address):
            headers += self._key_headers
        headers += patch.headers
        if (last_patch := endpoint.family.requests.LAST_PATCH) and not endpoint.is_node:
            engine = endpoint.traits, endpoint.base_models, endpoint.model_names
            last = last_patch(LastLeg(exchange.route, exchange.body, headers, *engine))
            headers += last.headers
            patch |= last
        call = http.Call(exchange.target, headers, patch.apply(exchange.body), expires)
        timeline, stretch = exchange.timeline, _begin_leg(exchange, rank, request_id)
        try:
            if link := self.link_to(endpoint):
                leg = await link.open(call)
            else:
                leg = await self._http.open(endpoint.address, call, endpoint.label)
        except BaseException as error:
            timeline.end(stretch, error)
            if isinstance(error, ProxyError):
                self._prober.probe_now(endpoint)
            raise
        reader, confirm_end = endpoint.family.readers[exchange.route], None
        # A DP proxy makes this check on its own ranks.
        if reader.hides_aborts and not endpoint.is_node:
            confirm_end = functools.partial(self._confirm_not_stopping, endpoint)
        on_close = functools.partial(self._forget, timeline, stretch)
        leg.supervise(self._max_reply_size, reader, confirm_end, on_close)
        self._legs[leg] = rank
        rank.stats.activity.add_leg(leg)
        # While the leg was being opened, it could not be reached by `fail_all` or `follow_health`.
        if self._last_failure is not failure_before:
            leg.fail(self._failure())
        elif endpoint.lifecycle.is_halted:
            leg.fail(_not_run(endpoint))
        if not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(TICK, self._tick)
        return leg

    def fail_all(self, status: int, message: str, cause: Cause) -> None:
        self._last_failure = status, message, cause
        for leg in self._legs:
            leg.fail(self._failure())

    def note_refusal(self, rank: Rank, status: int) -> None:
        """Correct what we believed about a rank that has refused a request for its own reasons."""
        if status in (401, 404):
            self._prober.doubt_listing(rank.endpoint)
            return
        self._prober.probe_now(rank.endpoint)
        # It counts as full until its gauges are next read. A DP proxy does this for its own ranks.
        if status in FULL and not rank.endpoint.is_node:
            rank.set_ceiling(0)

    def follow_health(self, endpoint: Endpoint, can_be_replaced: bool) -> None:
        """End the legs that an endpoint's new state leaves hanging."""
        if self.pause_mode:
            return
        lifecycle = endpoint.lifecycle
        is_back = lifecycle.is_up and lifecycle.was_out_of_reach
        for member in endpoint.members:
            for leg in list(member.activity.legs):
                # A frozen engine would never close its connections. With no one to take over,
                # its requests are better off waiting for it.
                if lifecycle.is_frozen and can_be_replaced:
                    message = f"{endpoint.label} has stopped answering: {lifecycle.health_reason}"
                    leg.fail(ProxyError(504, message, cause=Cause.DIED))
                elif lifecycle.is_halted and not _may_finish(leg, endpoint, member.activity):
                    leg.fail(_not_run(endpoint))
                # A link needs no such check, because it has pings of its own.
                elif is_back and isinstance(leg, HttpLeg):
                    leg.doubt(_TICKS_TO_PROVE_ALIVE)

    def close(self, cause: Cause) -> None:
        self._closed = True
        self.fail_all(503, SHUTTING_DOWN, cause)
        self._http.close()

    def _failure(self) -> ProxyError:
        status, message, cause = self._last_failure
        return ProxyError(status, message, cause=cause)

    async def _confirm_not_stopping(self, endpoint: Endpoint) -> None:
        """Raise if the engine is going down, because its reply may then have been cut."""
        if self.pause_mode == ABORT:
            message = f"a pause may have cut the reply of {endpoint.label} short"
            raise ProxyError(503, message, cause=Cause.DIED)
        # A pause that we already knew of has done its aborting, and lets the other requests finish.
        if not endpoint.lifecycle.is_halted and await self._prober.is_gone(endpoint):
            if self.pause_mode and endpoint.lifecycle.is_halted:
                return
            why = endpoint.lifecycle.health_reason or "it has left"
            message = (
                f"{endpoint.label} went down as its reply ended, so it may be cut short: {why}"
            )
            raise ProxyError(503, message, cause=Cause.DIED)

    def _forget(
        self, timeline: Timeline, stretch: Stretch, leg: Leg, error: BaseException | None
    ) -> None:
        timeline.end(stretch, error)
        rank = self._legs.pop(leg)
        rank.stats.activity.remove_leg(leg)
        endpoint = rank.endpoint
        if leg.heard:
            endpoint.note_output(clock.now())
        if isinstance(error, ProxyError) and error.cause is not Cause.FINAL:
            self._prober.probe_now(endpoint)
            if error.cause is Cause.STALE:
                self._http.drop_idle(endpoint.address)

    def _tick(self) -> None:
        # The next tick is set first, so that a bug below cannot end every deadline for good.
        loop = asyncio.get_running_loop()
        self._ticker = loop.call_later(TICK, self._tick) if self._legs else None
        now, seconds = clock.now(), 0 if self.pause_mode else TICK
        for leg, rank in self._legs.items():
            if leg.tick(seconds, now):
                rank.endpoint.note_output(now)


def _begin_leg(exchange: Exchange, rank: Rank, request_id: bytes) -> Stretch:
    endpoint, member = rank.endpoint, rank.stats
    name = CALL
    if exchange.route.generates:
        name = PREFILL if endpoint.role == "prefill" else DECODE
    label = endpoint.label if member.dp_rank is None else f"{endpoint.label}/{member.dp_rank}"
    return exchange.timeline.begin_leg(name, member.name, label, request_id)


def _may_finish(leg: Leg, endpoint: Endpoint, activity: Activity) -> bool:
    """Say whether the request was running before the engine paused. A pause can let it finish."""
    if leg.is_streaming:
        return True
    is_unstreamed_decode = endpoint.role != "prefill" and leg.head_at == math.inf
    had_begun = leg.opened_at + _TIME_TO_REACH_THE_SCHEDULER < activity.passed_probe_at
    return endpoint.lifecycle.fault is Fault.PAUSED and is_unstreamed_decode and had_begun


def _not_run(endpoint: Endpoint) -> ProxyError:
    message = f"{endpoint.label} does not run the request: {endpoint.lifecycle.health_reason}"
    return ProxyError(504, message, cause=Cause.STALLED)
