"""Pausing and resuming all of a node's ranks, and calling their other control routes."""

import asyncio

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from proxy_core.endpoints import control
from proxy_core.endpoints.prober import Prober
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.upstream import Upstream
from proxy_core.vllm import pausing

_POLL = 0.02


class RankControl:
    """Passes vLLM's control routes on to every rank. Each method returns why some have failed."""

    def __init__(
        self,
        node: Node,
        local_ranks: LocalRanks,
        peer_group: PeerGroup,
        exchanges: Exchanges,
        prober: Prober,
        upstream: Upstream,
    ) -> None:
        self._node = node
        self._local_ranks = local_ranks
        self._peer_group = peer_group
        self._exchanges = exchanges
        self._prober = prober
        self._upstream = upstream

    async def tell(self, what: control.Control, query: str) -> dict[str, str]:
        ranks, asker = self._local_ranks.ranks, self._prober.asker
        return await control.tell_all(ranks, asker, what, query, lambda rank: "")

    async def pause(self, query: str) -> dict[str, str]:
        mode = pausing.mode_of(query := pausing.with_mode(query))
        self._node.set_paused(True)
        self._upstream.set_pause_mode(mode)
        # An empty rank would pause at once, and the busy ranks cannot step without it.
        while mode == pausing.WAIT and self._has_open_requests():
            await asyncio.sleep(_POLL)
            if not self._node.readiness.paused:
                return {"all ranks": "a resume has come first"}
        return await self.tell(control.PAUSE, query)

    async def resume(self, query: str) -> dict[str, str]:
        try:
            failed = await self.tell(control.RESUME, query)
            await asyncio.gather(*map(self._prober.probe, self._local_ranks.ranks))
        finally:
            self._upstream.set_pause_mode("")
            self._node.set_paused(False)
        return failed

    def _has_open_requests(self) -> bool:
        return self._exchanges.in_flight > 0 or self._peer_group.has_open_requests()
