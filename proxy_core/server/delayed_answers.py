"""Delaying answers, for as long as pacing.py says. This happens only with tenants."""

import math

from proxy_core.exchange.exchanges import Exchanges
from proxy_core.exchange.pacing import Manner, Pacing
from proxy_core.exchange.standing import Standing
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.callers import Caller
from proxy_core.server.connection import ClientConnection
from registry import clock

# A byte takes at least so many times the CPU that it takes in HTTP/1.1.
_COST_OF_HTTP2 = 4


class DelayedAnswers:
    """An answer waits after its request has been logged, and has released all that it had."""

    def __init__(self, exchanges: Exchanges) -> None:
        self._exchanges, self._admission = exchanges, exchanges.admission
        self._pacing = Pacing(exchanges.admission.standings)

    @property
    def are_in_use(self) -> bool:
        return bool(self._admission.standings.by_tenant) and not self._exchanges.draining

    async def delay(
        self,
        caller: Caller,
        client: ClientConnection,
        acceptor: Acceptor,
        status: int,
        is_probe: bool = False,
    ) -> None:
        """Call this before a refusal is sent, or the answer to a call that runs no model.

        A probe has no key, so anyone could slow it down. It waits only if it is part of a flood.
        """
        if not self.are_in_use:
            return
        standing, now = self._admission.standing_of(caller.headers), clock.now()
        manner = Manner.of(client.answered_at, now)
        client.note_tenant(standing)
        acceptor.spare_connection(client, standing, caller.http_version == "2")
        if manner is Manner.HASTY or not is_probe:
            standing.note_request(now)
            size = min(caller.body_size or 0, self._admission.max_body)
            # No client needs a page or the list of models again and again.
            is_futile = status >= 400 or caller.method != "POST"
            if delay := self._pacing.delay(standing, manner, is_futile, size, now):
                await client.linger(delay)
        client.note_answered()

    def check_body(self, standing: Standing, caller: Caller, client: ClientConnection) -> None:
        """Call this before reading a body that is still coming. Raises a 429."""
        manner = Manner.of(client.answered_at, now := clock.now())
        self._pacing.check_body(standing, manner, caller.body_size or math.inf, now)

    def note_refused_body(self, standing: Standing, caller: Caller, size: int) -> None:
        cost = _COST_OF_HTTP2 if caller.http_version == "2" else 1
        self._pacing.note_refused_body(standing, cost * size, clock.now())
