"""Whether this node can serve, given its own ranks and the other nodes of its group. No I/O."""

from dp_proxy.node.local_ranks import LocalRanks
from dp_proxy.node.peer_group import PeerGroup
from proxy_core.exchange.exchanges import DRAINING

_RANKS_NAMED = 8
_PAUSED = "an operator has paused its ranks"


class Readiness:
    """Says why this node cannot serve. A method returns an empty string if there is no reason."""

    def __init__(self, local_ranks: LocalRanks, peer_group: PeerGroup) -> None:
        self.draining = False  # the process is exiting
        self.drained = False  # an operator has taken the node out of service
        self.paused = False  # an operator has paused its ranks
        self.stuck_without: list[str] | None = None  # None unless the group is stuck
        self._local_ranks = local_ranks
        self._peer_group = peer_group

    def start_draining(self) -> None:
        self.draining = True

    def set_drained(self, drained: bool) -> None:
        self.drained = drained

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def set_stuck(self, missing: list[str] | None) -> None:
        self.stuck_without = missing

    def own_fault(self) -> str:
        """Why this node's own ranks cannot step, leaving aside what its peers report."""
        return self._local_ranks.why_unable() or self._why_stuck()

    def why_broken(self) -> str:
        """Why ranks that share a collective cannot step."""
        return self._local_ranks.why_unable() or self._peer_group.why_broken() or self._why_stuck()

    def why_not_serving(self) -> str:
        if self.draining or self.drained:
            return DRAINING if self.draining else "an operator has drained this node"
        if self.paused:
            return _PAUSED
        return self.why_broken() or self._peer_group.why_withdrawn()

    def why_refusing(self, was_reserved: bool) -> str:
        """Why a new request is refused.

        A request that a PD proxy assigned to this node before a drain counts as already open.
        Only a broken group or a pause refuses it.
        """
        return self.why_broken() if was_reserved and not self.paused else self.why_not_serving()

    def _why_stuck(self) -> str:
        if (missing := self.stuck_without) is None:
            return ""
        if not missing:
            return "the group is stuck: every rank has begun a step, and none has finished it"
        more = f" and {len(missing) - _RANKS_NAMED} more" if len(missing) > _RANKS_NAMED else ""
        return (
            f"the group is stuck in a step, waiting for {', '.join(missing[:_RANKS_NAMED])}{more}"
        )
