"""Pausing and unpausing all of a node's ranks, and calling their other control routes."""

import asyncio
from dataclasses import dataclass
from typing import Any

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.step_sync.idle_sender import IdleSender
from proxy_core.endpoints import adapters, control
from proxy_core.endpoints.prober import Prober
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.family.pause_query import WAIT, pause_mode, pause_query
from proxy_core.upstream import Upstream
from registry import clock

_POLL = 0.02
# Idle requests go on for a step or two after the last real one, on every node of the group.
_QUIET, _LONGEST_WAIT_FOR_IDLES = 0.3, 15.0


@dataclass(frozen=True)
class RankControl:
    """Passes control routes on to every rank. Each method returns why some have failed."""

    node: Node
    local_ranks: LocalRanks
    peer_group: PeerGroup
    exchanges: Exchanges
    prober: Prober
    upstream: Upstream
    idles: IdleSender

    async def tell(self, what: control.Control, query: str) -> dict[str, str]:
        ranks, asker = self.local_ranks.ranks, self.prober.asker
        return await control.tell_all(ranks, asker, what, query, lambda rank: "")

    async def change_adapter(
        self, what: control.Control, _: adapters.Order, body: bytes
    ) -> tuple[dict[str, Any], int]:
        """Return the whole answer, which has every rank's result."""
        if not (ranks := self.local_ranks.ranks):
            none = adapters.Result("all ranks", adapters.Outcome.DOWN, "none has registered")
            return adapters.answer_for([none])
        results = await adapters.tell_all(ranks, self.prober.asker, what, body, lambda rank: "")
        await adapters.list_anew(ranks, self.prober)
        return adapters.answer_for(results)

    async def pause(self, query: str) -> dict[str, str]:
        mode = pause_mode(query := pause_query(query))
        self.node.set_paused(True)
        self.upstream.set_pause_mode(mode)
        # An empty rank would pause at once, and the busy ranks cannot step without it.
        if mode == WAIT:
            await self._until_quiet()
        if not self.node.readiness.paused:
            return {"all ranks": "a resume has come first"}
        return await self.tell(control.PAUSE, query)

    async def unpause(self, query: str) -> dict[str, str]:
        try:
            failed = await self.tell(control.UNPAUSE, query)
            await asyncio.gather(*map(self.prober.probe, self.local_ranks.ranks))
        finally:
            self.upstream.set_pause_mode("")
            self.node.set_paused(False)
        return failed

    async def _until_quiet(self) -> None:
        had_requests_at = had_idles_at = clock.now()
        while self.node.readiness.paused:
            now = clock.now()
            if self.exchanges.in_flight or self.peer_group.has_open_requests():
                had_requests_at = had_idles_at = now
            elif not self.idles.sent or now > had_requests_at + _LONGEST_WAIT_FOR_IDLES:
                return
            elif self.idles.has_open_requests:
                had_idles_at = now
            elif now > had_idles_at + _QUIET:
                return
            await asyncio.sleep(_POLL)
