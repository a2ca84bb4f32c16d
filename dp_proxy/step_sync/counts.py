"""Which step each rank has reached, and how wrong counts are corrected. No I/O.

A rank announces a step, then blocks until every rank of its group has reached that step.

1. We count each rank's steps. A flag for "has announced" would lose a step when a rank's next
   announcement arrives before another rank's announcement of the previous step.
2. All nodes of a group use the same step numbers. A node that joins adopts its peers' numbers.
3. No step can end before its last rank has begun it. So if a rank keeps announcing a step just as
   the next step begins, it is really announcing the next step, and we raise its count.
4. Wrong counts can also stall the group: some ranks wait with a request and others have none, yet
   no rank appears to lag. After a while we run a recount, which wakes every rank for one more
   step. A rank that does not finish that step when others do is one step further on than its
   count. We also run a recount when a broken group becomes whole again.
5. If a recount brings no announcement and no answer either, the group is stuck.
6. Ranks that finish many requests without announcing a step are stock engines, and need no waking.
   Ranks that registered as the announcing kind do get a recount, in case their first
   announcement was lost.
"""

from collections.abc import Collection

from dp_proxy.step_sync.peer_messages import Progress
from dp_proxy.step_sync.rank_steps import LATE_STEPS, LATENESS, Idle, RankSteps
from registry.address import Address

# A recount follows this many seconds of silence. The longer wait applies if a step may be slow.
STALL = 1.0
LONG_STALL = 5.0
_LONGEST_STALL = 40.0
_LATE_SHARE_OF_STEP = 0.75
# After this many seconds of silence, no announcement can still be on its way.
_REST = 0.2
# After this many requests per rank end with no announcement, we take the ranks for stock engines.
_SILENT_ENDS_PER_RANK = 4
# If no rank is missing, we wait this many times --stuck-after: a first step can compile a graph.
_PATIENCE_WITH_A_STEP = 8


class StepCounts:
    """The step counts of a node's ranks and its peers, and the corrections listed above."""

    def __init__(self, node_size: int, stuck_after: float) -> None:
        self.ranks: dict[Address, RankSteps] = {}
        self.peers: dict[str, Progress] = {}
        self.newest, self.newest_at = 0, 0.0
        self.finished = 0  # the newest step for which an idle request has been answered
        self.recount_step = 0
        self.signs_of_life = 0
        self._node_size = node_size
        self._stuck_after = stuck_after
        self._trust = 0  # how many more requests may end unannounced before rule 6 applies
        self._in_doubt = self._had_requests = self._may_announce = False
        self._long_stall = LONG_STALL
        self._news_at = 0.0
        # The next sign of life, from any rank of the group, resets these two.
        self._missed_before_recount: list[str] | None = None
        self._waiting_since: float | None = None

    @property
    def ranks_announce(self) -> bool:
        return self._trust > 0

    def expect_steps(self) -> None:
        """The ranks are known to announce their steps."""
        self._trust = _SILENT_ENDS_PER_RANK * self._node_size

    def suspect_steps(self) -> None:
        """The ranks may be the announcing kind, even if we have heard no step from them."""
        self._may_announce = True

    def is_settled(self) -> bool:
        """Whether no rank can be waiting in a step, including a step that we have not heard of."""
        return self.newest > 0 and not self._in_doubt and not self.missing()

    def doubt(self, now: float) -> None:
        """The counts may be wrong, so schedule a recount if the ranks announce steps."""
        self._in_doubt, self._news_at = self.ranks_announce, now

    def set_ranks(self, addresses: Collection[Address]) -> None:
        counts = sorted((rank.announced for rank in self.ranks.values()), reverse=True)
        common = counts[self._node_size - 1] if len(counts) >= self._node_size else 0
        start = max(common, self.newest - 1)
        self.ranks = {
            address: self.ranks.get(address) or RankSteps(address, start) for address in addresses
        }

    def work_began(self, now: float) -> None:
        if now - self._news_at > _REST:
            for rank in self.ranks.values():
                if not rank.unanswered:
                    rank.count_up_to(min(rank.woken_for, self.newest))
        self._news_at, self._long_stall = now, LONG_STALL

    def work_ended(self) -> None:
        self._trust -= 1
        self._may_announce = False

    def announced(self, rank: RankSteps, steps: int, now: float) -> None:
        rank.announce(steps, now)
        self.expect_steps()
        self._note_own_life(now)
        self._reach(rank.announced, now)

    def answered(self, idle: Idle, now: float) -> None:
        self.finished = max(self.finished, idle.step)
        self.work_ended()
        self._note_own_life(now)

    def hear_peer(self, name: str, progress: Progress, now: float) -> None:
        before, self.peers[name] = self.peers.get(name), progress
        if before is None:
            self._meet(progress, now)
        elif progress.signs_of_life != before.signs_of_life:
            self._note_life(now)
        self.finished = max(self.finished, progress.finished)
        if progress.recount > self.newest:
            self.recount(progress.recount, now)
        self._reach(progress.step, now)

    def lose_peer(self, name: str) -> None:
        self.peers.pop(name, None)

    def note_waiting(self, now: float) -> None:
        """Track how long the group has waited. Call this after sending all due idle requests."""
        newest, has_requests = self.newest, any(r.has_any_request for r in self.ranks.values())
        if has_requests and not self._had_requests:
            self._news_at = now  # no rank had a request before, so that silence was no stall
        self._had_requests = has_requests
        if not any(rank.is_being_woken or rank.reached < newest for rank in self.ranks.values()):
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now

    def missing(self) -> list[str]:
        """The addresses of this node's ranks that the rest of the group is waiting for."""
        if self._missed_before_recount is not None:
            return self._missed_before_recount
        return [str(r.address) for r in self.ranks.values() if r.is_missing_from(self.newest)]

    def is_silent(self, now: float) -> bool:
        return now - self._news_at > _REST or self._missed_before_recount is not None

    def stuck_without(self, now: float) -> list[str] | None:
        """The ranks, on any node, that a stuck group is waiting for. None if it is not stuck."""
        if self._waiting_since is None or (waited := now - self._waiting_since) < self._stuck_after:
            return None
        missing = [
            *self.missing(),
            *(rank for peer in self.peers.values() for rank in peer.missing),
        ]
        return missing if missing or waited >= _PATIENCE_WITH_A_STEP * self._stuck_after else None

    def _note_own_life(self, now: float) -> None:
        self.signs_of_life += 1
        self._note_life(now)

    def _note_life(self, now: float) -> None:
        self._news_at, self._missed_before_recount, self._waiting_since = now, None, None

    def _meet(self, peer: Progress, now: float) -> None:
        if peer.step > self.newest + 1:
            self.newest, self.newest_at = peer.step, now
            for rank in self.ranks.values():
                rank.adopt_count(peer.step)
        if peer.step or self.newest:
            self.expect_steps()
            self.doubt(now)

    def _reach(self, step: int, now: float) -> None:
        if step <= self.newest:
            return
        too_late = self.newest_at + max(_LATE_SHARE_OF_STEP * (now - self.newest_at), LATENESS)
        # Spare steps keep a recount from showing which rank is further on, so the group would
        # stall again and again. Lateness in a recount's step therefore counts for more.
        weight = LATE_STEPS // 2 if self.newest == self.recount_step else 1
        for rank in self.ranks.values():
            heard_at = now if rank.announced < step - 1 else rank.announced_at
            is_late = rank.announced < step and heard_at > too_late
            rank.note_lateness(step, is_late, weight)
        self.newest, self.newest_at = step, now
        self.expect_steps()

    def _is_a_step_further(self, rank: RankSteps) -> bool:
        return bool(rank.unanswered) and rank.unanswered[0].step <= self.finished

    def may_have_stalled(self, now: float) -> bool:
        """No recount is due unless this is true, and it is much cheaper to ask."""
        return now >= self._news_at + STALL

    def recount_due(self) -> float | None:
        ranks, peers = self.ranks.values(), self.peers.values()
        if not (self.ranks_announce or self._may_announce):
            return None
        if self._in_doubt or any(map(self._is_a_step_further, ranks)):
            return self._news_at + STALL
        with_requests = sum(rank.has_any_request for rank in ranks)
        if not with_requests or self._missed_before_recount is not None:
            return None
        # If every rank has a request, or a rank has yet to join the step, it is probably just slow.
        has_empty_rank = with_requests < len(ranks) or any(peer.has_empty_rank for peer in peers)
        lacks_a_rank = any(rank.is_missing_from(self.newest) for rank in ranks) or any(
            peer.missing for peer in peers
        )
        is_suspicious = self.ranks_announce and has_empty_rank and not lacks_a_rank
        return self._news_at + (STALL if is_suspicious else self._long_stall)

    def recount(self, step: int, now: float) -> None:
        self._missed_before_recount = self.missing()
        # Steps may really be this slow. Wait longer, so that the recount's step causes no recount.
        if now - self._news_at > self._long_stall / 2:
            self._long_stall = min(2 * self._long_stall, _LONGEST_STALL)
        for rank in self.ranks.values():
            rank.recount(step, self._is_a_step_further(rank))
        self.newest = self.recount_step = step
        self.newest_at = self._news_at = now
        self._in_doubt = False
