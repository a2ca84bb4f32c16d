"""Opening legs to members. Flows come here, and know nothing of what carries a leg."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
from proxy_core.relay import http
from proxy_core.relay.http_client import HttpClient
from proxy_core.relay.leg import Leg


class Upstream:
    def __init__(self, api_key: str, prober: Prober) -> None:
        self._own_headers = [http.JSON_CONTENT, *http.bearer(api_key)]
        self._prober = prober
        self._http = HttpClient()
        self._legs: set[Leg] = set()
        self._closed = False
        self._last_failure = (0, "")

    @asynccontextmanager
    async def leg(
        self, engine: Engine, exchange: Exchange, body: http.Parts, steering: http.Headers
    ) -> AsyncIterator[Leg]:
        """`steering` picks a rank behind the engine's address."""
        request_id = (http.REQUEST_ID, exchange.id)
        headers = [*exchange.headers, *self._own_headers, request_id, *steering]
        if self._closed:
            raise ProxyError(*self._last_failure)
        exchange.via.append(engine.label)
        failure_before = self._last_failure
        try:
            call = http.Call(exchange.target, headers, body)
            with await self._open(engine, call) as leg:
                # A leg that was still being opened has missed `fail_all`.
                if self._last_failure is not failure_before:
                    raise ProxyError(*self._last_failure)
                self._legs.add(leg)
                try:
                    yield leg
                finally:
                    self._legs.remove(leg)
        except ProxyError:
            self._prober.probe_now(engine)
            raise

    def fail_all(self, status: int, cause: str) -> None:
        self._last_failure = status, cause
        for leg in self._legs:
            leg.fail(ProxyError(status, cause))

    def close(self) -> None:
        self._closed = True
        self.fail_all(503, "the proxy is shutting down")
        self._http.close()

    async def _open(self, engine: Engine, call: http.Call) -> Leg:
        if link := engine.ready_link:
            return await link.open(call)
        return await self._http.open(engine.address, call, engine.label)
