"""Builds a DP proxy's /status from its parts. No I/O."""

from dataclasses import dataclass

from msgspec.structs import replace

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.node import Node
from dp_proxy.node.peer_group import PeerGroup
from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import member_status
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.status import DpStatus, MemberStatus, PdProxyConnection, StepSyncStatus
from registry import clock
from registry.announcers import Announcers
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage
from registry.refusals import Refusals


@dataclass(frozen=True)
class StatusBuilder:
    """Reads the present state of a DP proxy's parts into a `DpStatus`."""

    idle_mode: str
    node: Node
    local_ranks: LocalRanks
    peer_group: PeerGroup | None  # None unless the DP group spans several nodes
    monitor: Monitor
    idles: IdleSender
    announcers: Announcers
    exchanges: Exchanges
    drop_counters: list[ThrottledCounter]
    refusals: Refusals

    def build(self, why_not_serving: str) -> DpStatus:
        return DpStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self.exchanges.in_flight,
            buffered_bytes=self.exchanges.admission.buffered,
            keys=self.exchanges.admission.keys.status(clock.now()),
            members=[
                self._member(endpoint, member)
                for endpoint in self.local_ranks.ranks
                for member in endpoint.members
            ],
            state_error=self.node.store.error,
            recent=self.exchanges.observer.recent(),
            dropped_messages=total(self.drop_counters, BadMessage.KINDS),
            refused=self.refusals.status(),
            independent=self.local_ranks.are_independent,
            paused=self.node.readiness.paused,
            dp_size=self.local_ranks.size,
            group=self.peer_group.status() if self.peer_group else None,
            pd_proxies=self._pd_proxies(),
            step_sync=self._step_sync(),
        )

    def _member(self, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
        nearly_full = any(rank.tokens >= rank.ceiling for rank in endpoint.ranks_of(member))
        status = member_status(endpoint, member)
        return replace(status, nearly_full=nearly_full, **self.monitor.totals(endpoint.address))

    def _pd_proxies(self) -> list[PdProxyConnection]:
        connected = {announcer.peer: announcer.connected for announcer in self.announcers}
        connected |= dict.fromkeys(self.announcers.unresolved(), False)
        return [PdProxyConnection(str(address), is_up) for address, is_up in connected.items()]

    def _step_sync(self) -> StepSyncStatus:
        idles, stuck_without = self.idles, self.node.readiness.stuck_without
        addresses = self.local_ranks.pool.endpoints
        by_rank = {str(one): self.monitor.totals(one)["idle_requests"] for one in addresses}
        return StepSyncStatus(
            mode=self.idle_mode,
            steps_heard=self.monitor.steps_heard,
            steps_from_strangers=self.node.strangers.counts["steps"],
            idle_requests=idles.sent,
            idle_requests_by_rank={rank: sent for rank, sent in by_rank.items() if sent},
            fillers=idles.fillers_sent,
            idle_requests_forbidden=self.monitor.idles_forbidden,
            idle_failures=idles.faults.counts["failed"],
            stuck=stuck_without is not None,
            missing_ranks=stuck_without or [],
        )
