"""Opening legs to members, and watching them. Flows know nothing of what carries a leg."""

import asyncio
import math
import time

from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange import Exchange
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
from proxy_core.relay import http
from proxy_core.relay.http_client import HttpClient
from proxy_core.relay.leg import Leg

# Deadlines count ticks and not the clock, so that a stall of our own blames no engine.
TICK = 0.25


class Upstream:
    def __init__(self, api_key: str, prober: Prober) -> None:
        self._own_headers = [http.JSON_CONTENT, *http.bearer(api_key)]
        self._prober = prober
        self._http = HttpClient()
        self._legs: dict[Leg, Engine] = {}
        self._ticker: asyncio.TimerHandle | None = None
        self._closed = False
        self._last_failure = (0, "", Cause.FINAL)

    async def open(
        self,
        engine: Engine,
        exchange: Exchange,
        body: http.Parts,
        steering: http.Headers,
        expires: float = math.inf,
    ) -> Leg:
        """`steering` picks a rank behind the address. After `expires` the body is not sent."""
        failure_before = self._last_failure
        if self._closed:
            raise self._failure()
        request_id = (http.REQUEST_ID, exchange.id)
        headers = [*exchange.headers, *self._own_headers, request_id, *steering]
        call = http.Call(exchange.target, headers, body, expires)
        exchange.note_call(engine.label)
        try:
            if link := engine.ready_link:
                leg = await link.open(call)
            else:
                leg = await self._http.open(engine.address, call, engine.label)
        except ProxyError:
            self._prober.probe_now(engine)
            raise
        self._legs[leg], leg.on_close = engine, self._forget
        # A leg that was still being opened has missed `fail_all`.
        if self._last_failure is not failure_before:
            leg.fail(self._failure())
        if not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(TICK, self._tick)
        return leg

    def fail_all(self, status: int, message: str, cause: Cause) -> None:
        self._last_failure = status, message, cause
        for leg in self._legs:
            leg.fail(self._failure())

    def doubt(self, engine: Engine) -> None:
        self._prober.probe_now(engine)

    def abandon(self, engine: Engine) -> None:
        """Give up on an engine that has gone silent. It would never close its connections."""
        message = f"{engine.label} has stopped answering: {engine.health.reason}"
        for leg, called in self._legs.items():
            if called is engine:
                leg.fail(ProxyError(504, message, cause=Cause.DIED))

    def close(self, cause: Cause) -> None:
        self._closed = True
        self.fail_all(503, "the proxy is shutting down", cause)
        self._http.close()

    def _failure(self) -> ProxyError:
        status, message, cause = self._last_failure
        return ProxyError(status, message, cause=cause)

    def _forget(self, leg: Leg, error: BaseException | None) -> None:
        engine = self._legs.pop(leg)
        if leg.heard:
            engine.heard_at = time.monotonic()
        if isinstance(error, ProxyError) and error.cause is not Cause.FINAL:
            self._prober.probe_now(engine)
            if error.cause is Cause.STALE:
                self._http.drop_idle(engine.address)

    def _tick(self) -> None:
        now = time.monotonic()
        for leg, engine in self._legs.items():
            if leg.tick(TICK):
                engine.heard_at = now
        loop = asyncio.get_running_loop()
        self._ticker = loop.call_later(TICK, self._tick) if self._legs else None
