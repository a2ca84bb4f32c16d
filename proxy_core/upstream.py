"""Opening legs to members, and watching them. Flows know nothing of what carries a leg."""

import asyncio
import functools
import math
import time

from proxy_core.api import RESPONSES
from proxy_core.endpoints.endpoint import Endpoint, Member
from proxy_core.endpoints.health import PAUSED, State
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http import messages as http
from proxy_core.relay.connection import HttpLeg
from proxy_core.relay.http_client import HttpClient
from proxy_core.relay.leg import Leg
from proxy_core.vllm import refusals

# Deadlines count ticks and not the clock, so that a stall of our own blames no engine.
TICK = 0.25
_TICKS_TO_PROVE_ALIVE = 12
_TIME_TO_REACH_THE_SCHEDULER = 1.0


class Upstream:
    def __init__(self, api_key: str, prober: Prober, max_reply_size: int) -> None:
        self._max_reply_size = max_reply_size
        self._own_headers = [http.JSON_CONTENT, *http.bearer(api_key)]
        self._prober = prober
        self._http = HttpClient()
        self._legs: dict[Leg, Member] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._closed = False
        self._last_failure = (0, "", Cause.FINAL)

    async def open(
        self,
        member: Member,
        exchange: Exchange,
        body: http.Parts,
        steering: http.Headers,
        expires: float = math.inf,
    ) -> Leg:
        """`steering` picks a rank behind the address. After `expires` the body is not sent."""
        endpoint, failure_before = member.endpoint, self._last_failure
        if self._closed:
            raise self._failure()
        request_id = (http.REQUEST_ID, exchange.id)
        headers = [*exchange.headers, *self._own_headers, request_id, *steering]
        call = http.Call(exchange.target, headers, body, expires)
        exchange.note_call(endpoint.label)
        try:
            if link := endpoint.ready_link:
                leg = await link.open(call)
            else:
                leg = await self._http.open(endpoint.address, call, endpoint.label)
        except ProxyError:
            self._prober.probe_now(endpoint)
            raise
        self._legs[leg], leg.on_close, leg.max_size = member, self._forget, self._max_reply_size
        member.activity.legs.add(leg)
        # A DP proxy does this for its own ranks.
        if exchange.path == RESPONSES and not endpoint.is_node:
            leg.confirm_end = functools.partial(self._confirm_not_stopping, endpoint)
        # A leg that was still being opened has missed `fail_all` or `follow_health`.
        if self._last_failure is not failure_before:
            leg.fail(self._failure())
        elif endpoint.health.is_halted:
            leg.fail(_not_run(endpoint))
        if not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(TICK, self._tick)
        return leg

    def fail_all(self, status: int, message: str, cause: Cause) -> None:
        self._last_failure = status, message, cause
        for leg in self._legs:
            leg.fail(self._failure())

    def note_refusal(self, member: Member, status: int) -> None:
        """Correct what we believed of a member that has refused a request for its own reasons."""
        if status in (401, 404):
            self._prober.doubt_listing(member.endpoint)
            return
        self._prober.probe_now(member.endpoint)
        # This lasts until its gauges are next read. A DP proxy does it for its own ranks.
        if status in refusals.FULL and not member.endpoint.is_node:
            for rank in member.ranks:
                rank.set_ceiling(0)

    def follow_health(self, endpoint: Endpoint, can_be_replaced: bool) -> None:
        """End the legs that an engine's new state leaves hanging."""
        health = endpoint.health
        is_back = health.state is State.UP and health.was_out_of_reach
        for member in endpoint.members:
            for leg in list(member.activity.legs):
                # A frozen engine would never close its connections. With no one to take over,
                # its requests are better off waiting for it.
                if health.is_frozen and can_be_replaced:
                    message = f"{endpoint.label} has stopped answering: {health.reason}"
                    leg.fail(ProxyError(504, message, cause=Cause.DIED))
                elif health.is_halted and not _may_finish(leg, member):
                    leg.fail(_not_run(endpoint))
                # A link has pings of its own.
                elif is_back and isinstance(leg, HttpLeg):
                    leg.doubt(_TICKS_TO_PROVE_ALIVE)

    def close(self, cause: Cause) -> None:
        self._closed = True
        self.fail_all(503, "the proxy is shutting down", cause)
        self._http.close()

    def _failure(self) -> ProxyError:
        status, message, cause = self._last_failure
        return ProxyError(status, message, cause=cause)

    async def _confirm_not_stopping(self, endpoint: Endpoint) -> None:
        """On /v1/responses vLLM calls a reply "completed" that a shutdown or a pause has cut."""
        # A pause that we knew of has aborted all that it will, and lets the rest finish.
        if not endpoint.health.is_halted and await self._prober.is_gone(endpoint):
            why = endpoint.health.reason or "it has left"
            message = (
                f"{endpoint.label} went down as its reply ended, so it may be cut short: {why}"
            )
            raise ProxyError(503, message, cause=Cause.DIED)

    def _forget(self, leg: Leg, error: BaseException | None) -> None:
        member = self._legs.pop(leg)
        member.activity.legs.remove(leg)
        endpoint = member.endpoint
        if leg.heard:
            endpoint.heard_at = time.monotonic()
        if isinstance(error, ProxyError) and error.cause is not Cause.FINAL:
            self._prober.probe_now(endpoint)
            if error.cause is Cause.STALE:
                self._http.drop_idle(endpoint.address)

    def _tick(self) -> None:
        # The next tick comes first, so that a bug below cannot end every deadline for good.
        loop = asyncio.get_running_loop()
        self._ticker = loop.call_later(TICK, self._tick) if self._legs else None
        now = time.monotonic()
        for leg, member in self._legs.items():
            if leg.tick(TICK, now):
                member.endpoint.heard_at = now


def _may_finish(leg: Leg, member: Member) -> bool:
    """A pause can let running requests finish. A whole reply may be one, if it is old enough."""
    if leg.is_streaming:
        return True
    endpoint = member.endpoint
    is_whole_reply = endpoint.role != "prefill" and leg.head_at == math.inf
    had_begun = leg.opened_at + _TIME_TO_REACH_THE_SCHEDULER < member.activity.passed_probe_at
    return endpoint.health.reason == PAUSED and is_whole_reply and had_begun


def _not_run(endpoint: Endpoint) -> ProxyError:
    message = f"{endpoint.label} does not run the request: {endpoint.health.reason}"
    return ProxyError(504, message, cause=Cause.STALLED)
