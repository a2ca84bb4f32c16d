"""When a rank is sent an idle request. No I/O: events come in, and idle requests come out.

1. A rank that runs a request will take the next step too, unless the request is at its token
   limit. So we wake the empty ranks ahead of time, and they find their idle request waiting when
   the current step ends. In `hold` mode they run fillers instead.
2. For steps that we did not predict, a rank lags while it has neither announced the newest step
   nor been woken for it. We wake a lagging rank after a grace period. An empty rank gets a short
   grace. A rank with a request gets a longer one, because it will probably step by itself,
   although it may be waiting for KV. Once it has missed a step, it mostly gets the short grace.
   We never wake it ahead of time, because a vLLM V0 engine would then run only the idle requests.
3. Each missing step costs one idle request. We send the next only when the previous one has been
   announced or answered, because two requests that arrived together would run as one step.
4. If an idle request fails before its step is announced, we send it again after a back-off.
5. On engines where an idle request costs two steps, empty ranks keep waking each other in turn.
   Waking them all for the same step, which we call levelling, ends these echoes. If it does not,
   we wake them only once a second.

So a group with no work goes quiet. Ranks that never announce a step, as in stock vLLM, are never
sent anything.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

from dp_proxy.step_sync.counts import STALL, StepCounts
from dp_proxy.step_sync.fillers import Fillers
from dp_proxy.step_sync.peer_messages import Progress
from dp_proxy.step_sync.rank_steps import LATENESS, Due, Idle, RankSteps
from registry.address import Address

BUSY_GRACE = 0.05
# This grace replaces BUSY_GRACE in a step in which only idle requests are waiting.
UNHURRIED_GRACE = STALL / 2
# We occasionally wait for a rank that keeps missing steps, to see whether it now steps by itself.
_MISSES_BETWEEN_CHANCES = 16
ECHO_DELAY = 1.0
_ECHOES_BETWEEN_LEVELLINGS = 4
_ECHOES_BEFORE_DELAYS = 6
# An operator who sets --idle-after longer than an idle request takes wants no waking ahead.
_LONGEST_GRACE_WITH_FORESIGHT = 0.001


@dataclass(frozen=True)
class Tuning:
    """The settings that the rules depend on."""

    empty_grace: float  # --idle-after
    stuck_after: float
    filler_tokens: int = 0  # 0 outside `hold` mode


class StepSync:
    """Decides which of a node's ranks to wake, and when, by the rules above."""

    def __init__(self, node_size: int, tuning: Tuning) -> None:
        self.counts = StepCounts(node_size, tuning.stuck_after)
        self.next_wake = math.inf  # the first wake-up that `take_due` has left for later
        self._empty_grace = tuning.empty_grace
        self._wakes_ahead = tuning.empty_grace <= _LONGEST_GRACE_WITH_FORESIGHT
        self._fillers = Fillers(tuning.filler_tokens) if tuning.filler_tokens else None
        self._real_step, self._real_at = 0, 0.0  # the newest step that was not an echo

    def set_ranks(self, addresses: Collection[Address]) -> None:
        self.counts.set_ranks(addresses)

    def dispatched(self, address: Address, limit: float, now: float) -> None:
        """The rank has been given a request for at most `limit` tokens."""
        if not (rank := self.counts.ranks.get(address)):
            return
        was_busy = rank.busy
        rank.take_request(limit)
        if not was_busy:
            self.counts.work_began(now)
            self._note_real(self.counts.newest, now)

    def emptied(self, address: Address, now: float) -> None:
        if rank := self.counts.ranks.get(address):
            rank.end_requests()
            self.counts.work_ended()
            self._note_real(self.counts.newest, now)

    def announced(self, address: Address, now: float, steps: int = 1) -> None:
        rank = self.counts.ranks[address]
        self.counts.announced(rank, steps, now)
        if rank.is_running or (rank.stepped_unasked and not rank.has_filler):
            self._note_real(self.counts.newest, now)

    def ended(self, idle: Idle, answered: bool, now: float) -> None:
        if self._fillers and idle.tokens > 1:
            self._fillers.ended(idle, answered, now)
        elif (rank := self.counts.ranks.get(idle.rank)) and idle in rank.unanswered:
            rank.settle(idle, answered, now)
            if answered:
                self.counts.answered(idle, now)

    def hear_peer(self, name: str, progress: Progress, now: float) -> None:
        self.counts.hear_peer(name, progress, now)
        if progress.real > self._real_step:
            self._note_real(progress.real, now)

    def lose_peer(self, name: str) -> None:
        self.counts.lose_peer(name)

    def progress(self, now: float) -> Progress:
        counts, ranks = self.counts, self.counts.ranks.values()
        return Progress(
            counts.newest,
            self._real_step,
            counts.finished,
            counts.recount_step,
            self._expected_here(),
            counts.signs_of_life,
            busy=any(rank.busy for rank in ranks),
            has_empty_rank=not all(rank.has_any_request for rank in ranks),
            missing=tuple(counts.missing()) if counts.is_silent(now) else (),
        )

    def take_due(self, now: float) -> Due:
        """The idle requests to send now, all at once, and the fillers to drop."""
        counts, (send, drop) = self.counts, Due([], [])
        recount = self._recount_due() if counts.may_have_stalled(now) else None
        if recount is not None and recount <= now:
            counts.recount(counts.newest + 1, now)
        if counts.recount_step > self._real_step:
            self._note_real(counts.recount_step, now)
        if self._fillers:
            send, drop = self._fillers.plan(counts.ranks.values(), self._expected() > 0, now)
        self.next_wake = math.inf
        for rank, at in self._wake_times():
            if at <= now:
                send.append(rank.wake())
            else:
                self.next_wake = min(self.next_wake, at)
        counts.note_waiting(now)
        return Due(send, drop)

    def next_due(self) -> float | None:
        """The time of the next wake-up or recount, unless an event comes sooner."""
        times = [at for _, at in self._wake_times()]
        if (recount := self._recount_due()) is not None:
            times.append(recount)
        return min(times, default=None)

    def _note_real(self, step: int, now: float) -> None:
        self._real_step, self._real_at = max(self._real_step, step), now

    def _recount_due(self) -> float | None:
        due = self.counts.recount_due()
        # While we delay echoes, the silence is our own doing and not a stall.
        return due + ECHO_DELAY if due is not None and self._delays_echoes() else due

    def _expected_here(self) -> int:
        """The furthest step that our ranks' real work is about to take, or 0."""
        if not self.counts.ranks_announce:
            return 0
        ranks = self.counts.ranks.values()
        return max((rank.announced + 1 for rank in ranks if rank.will_step_again), default=0)

    def _expected(self) -> int:
        return max([self._expected_here(), *(peer.expected for peer in self.counts.peers.values())])

    def _wake_times(self) -> list[tuple[RankSteps, float]]:
        counts, newest = self.counts, self.counts.newest
        expected = self._expected() if self._wakes_ahead else 0
        echoes, delaying = newest - self._real_step, self._delays_echoes()
        levelling = echoes > 0 and echoes % _ECHOES_BETWEEN_LEVELLINGS == 0 and not delaying
        times = []
        for rank in counts.ranks.values():
            if rank.is_being_woken:
                continue
            reached = rank.reached
            if reached < expected and not rank.has_work:
                at = -math.inf
            elif reached < newest:
                at = counts.newest_at + (ECHO_DELAY if delaying else self._grace(rank))
            elif reached == newest and levelling and not rank.has_work:
                at = -math.inf
            else:
                continue
            times.append((rank, max(at, rank.retry_at)))
        return times

    def _delays_echoes(self) -> bool:
        counts = self.counts
        return (
            counts.newest - self._real_step >= _ECHOES_BEFORE_DELAYS
            and counts.newest_at - self._real_at >= ECHO_DELAY
            and not any(rank.busy for rank in counts.ranks.values())
            and not any(peer.busy for peer in counts.peers.values())
        )

    def _grace(self, rank: RankSteps) -> float:
        if self.counts.newest == self.counts.recount_step:
            return 0.0  # a recount can test a rank only by sending it an idle request
        hurried = self._real_step >= self.counts.newest
        if rank.has_work and not rank.misses:
            return max(BUSY_GRACE if hurried else UNHURRIED_GRACE, self._empty_grace)
        has_its_chance = rank.has_work and rank.misses % _MISSES_BETWEEN_CHANCES == 0
        if has_its_chance or not hurried:
            return max(LATENESS, self._empty_grace)
        return self._empty_grace
