"""Pausing and unpausing all of a node's ranks, and calling their other control routes."""

import asyncio

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.step_sync.idle_sender import IdleSender
from proxy_core.endpoints import control
from proxy_core.endpoints.prober import Prober
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.upstream import Upstream
from proxy_core.vllm import pausing
from registry import clock

_POLL = 0.02
# Idle requests go on for a step or two after the last real one, on every node of the group.
_QUIET, _LONGEST_WAIT_FOR_IDLES = 0.3, 15.0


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
        idles: IdleSender,
    ) -> None:
        self._node = node
        self._local_ranks = local_ranks
        self._peer_group = peer_group
        self._exchanges = exchanges
        self._prober = prober
        self._upstream = upstream
        self._idles = idles

    async def tell(self, what: control.Control, query: str) -> dict[str, str]:
        ranks, asker = self._local_ranks.ranks, self._prober.asker
        return await control.tell_all(ranks, asker, what, query, lambda rank: "")

    async def pause(self, query: str) -> dict[str, str]:
        mode = pausing.mode_of(query := pausing.with_mode(query))
        self._node.set_paused(True)
        self._upstream.set_pause_mode(mode)
        # An empty rank would pause at once, and the busy ranks cannot step without it.
        if mode == pausing.WAIT:
            await self._until_quiet()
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

    async def _until_quiet(self) -> None:
        had_requests_at = had_idles_at = clock.now()
        while self._node.readiness.paused:
            now = clock.now()
            if self._exchanges.in_flight or self._peer_group.has_open_requests():
                had_requests_at = had_idles_at = now
            elif not self._idles.sent or now > had_requests_at + _LONGEST_WAIT_FOR_IDLES:
                return
            elif self._idles.has_open_requests:
                had_idles_at = now
            elif now > had_idles_at + _QUIET:
                return
            await asyncio.sleep(_POLL)
