"""Builds a DP proxy's /status from its parts. No I/O."""

from typing import NamedTuple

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
from registry.announcers import Announcers
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage
from registry.refusals import Refusals


class StepCounts(NamedTuple):
    """One rank's totals. Heartbeats carry them under the same names."""

    busy_steps: int
    idle_steps: int
    idle_requests: int


class StatusBuilder:
    """Reads the present state of a DP proxy's parts into a `DpStatus`."""

    def __init__(
        self,
        idle_mode: str,
        node: Node,
        local_ranks: LocalRanks,
        peer_group: PeerGroup | None,
        monitor: Monitor,
        idles: IdleSender,
        announcers: Announcers,
        exchanges: Exchanges,
        drop_counters: list[ThrottledCounter],
        refusals: Refusals,
    ) -> None:
        """`peer_group` is None unless the DP group spans several nodes."""
        self._idle_mode = idle_mode
        self._node = node
        self._local_ranks = local_ranks
        self._peer_group = peer_group
        self._monitor = monitor
        self._idles = idles
        self._announcers = announcers
        self._exchanges = exchanges
        self._drop_counters = drop_counters
        self._refusals = refusals

    def build(self, why_not_serving: str) -> DpStatus:
        return DpStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self._exchanges.in_flight,
            buffered_bytes=self._exchanges.admission.buffered,
            members=[
                self._member(endpoint, member)
                for endpoint in self._local_ranks.ranks
                for member in endpoint.members
            ],
            state_error=self._node.state_error,
            recent=self._exchanges.observer.recent(),
            dropped_messages=total(self._drop_counters, BadMessage.KINDS),
            refused=self._refusals.status(),
            independent=self._local_ranks.are_independent,
            paused=self._node.readiness.paused,
            dp_size=self._local_ranks.size,
            group=self._peer_group.status() if self._peer_group else None,
            pd_proxies=self._pd_proxies(),
            step_sync=self._step_sync(),
        )

    def step_counts(self, rank: Endpoint) -> StepCounts:
        steps = self._monitor.steps_by_rank
        return StepCounts(
            busy_steps=steps[rank.address, True],
            idle_steps=steps[rank.address, False],
            idle_requests=self._idles.sent_by_rank[rank.address],
        )

    def _member(self, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
        counts = self.step_counts(endpoint)
        return replace(
            member_status(endpoint, member),
            nearly_full=any(rank.tokens >= rank.ceiling for rank in endpoint.ranks_of(member)),
            busy_steps=counts.busy_steps,
            idle_steps=counts.idle_steps,
            idle_requests=counts.idle_requests,
        )

    def _pd_proxies(self) -> list[PdProxyConnection]:
        connected = {announcer.peer: announcer.connected for announcer in self._announcers}
        connected |= dict.fromkeys(self._announcers.unresolved(), False)
        return [PdProxyConnection(str(address), is_up) for address, is_up in connected.items()]

    def _step_sync(self) -> StepSyncStatus:
        idles, stuck_without = self._idles, self._node.readiness.stuck_without
        by_rank = dict(idles.sent_by_rank)  # one atomic copy, since the monitor thread writes to it
        return StepSyncStatus(
            mode=self._idle_mode,
            steps_heard=self._monitor.steps_heard,
            steps_from_strangers=self._node.strangers.counts["steps"],
            idle_requests=idles.sent,
            idle_requests_by_rank={str(rank): sent for rank, sent in by_rank.items()},
            fillers=idles.fillers_sent,
            idle_requests_forbidden=self._monitor.idles_forbidden,
            idle_failures=idles.faults.counts["failed"],
            stuck=stuck_without is not None,
            missing_ranks=stuck_without or [],
        )
