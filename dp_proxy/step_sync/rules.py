"""When a rank is sent an idle request. No I/O: facts come in, idle requests come out.

A rank announces a step, then blocks until every rank of its group has reached that step.

1. Steps are counted per rank. A flag would lose a step that overtakes a peer's announcement.
2. A rank lags while it has neither announced the group's newest step nor been woken for it.
3. A laggard is woken after a grace: a short one if it holds no request, a longer one if it
   does, since it will probably step by itself but may be waiting for KV. One that holds a
   request and keeps needing to be woken mostly gets the short one.
4. One missing step costs one idle request. The next is sent only when the last has been
   announced or answered: two that arrived together would run as one step.
5. An idle request that fails before its step is announced is sent again, with a back-off.
6. The counts can be wrong, as after a crash in mid-step. Then some ranks sit on a request while
   others have nothing, and no one is left to wake. After a while of that, every rank is woken for
   one more step. A rank that does not finish that step, although others did, is one step further
   on than we knew, and its count is put right.

So a group with no work goes quiet, and ranks that never announce, as in stock vLLM, are never
sent anything.
"""

from collections.abc import Collection
from dataclasses import dataclass

from registry.address import Address

BUSY_GRACE = 0.05
STALL = 1.0
_FIRST_RETRY = 0.005
_SLOWEST_RETRY = 1.0
# A busy rank gets the long grace for its first few missed steps in a row, then only now and
# again, which is its chance to show that it steps by itself once more.
_MISSES_FORGIVEN = 3
_MISSES_BETWEEN_CHANCES = 16
# Ranks that run this many of our steps without a word have been replaced by stock engines.
_SILENT_RECOUNTS = 4


@dataclass(frozen=True, slots=True)
class Idle:
    rank: Address
    step: int


@dataclass(slots=True)
class _Rank:
    announced: int
    woken_for: int = 0
    unanswered: Idle | None = None  # its latest idle request
    busy: bool = False
    misses: int = 0
    back_off: float = 0.0
    retry_at: float = 0.0

    @property
    def reached(self) -> int:
        return max(self.announced, self.woken_for)

    @property
    def is_being_woken(self) -> bool:
        return self.unanswered is not None and self.announced < self.woken_for

    @property
    def should_step_by_itself(self) -> bool:
        misses = self.misses
        return self.busy and (misses < _MISSES_FORGIVEN or misses % _MISSES_BETWEEN_CHANCES == 0)


class StepSync:
    def __init__(self, group_size: int, empty_grace: float) -> None:
        self._group_size = group_size
        self._empty_grace = empty_grace
        self._busy_grace = max(BUSY_GRACE, empty_grace)
        self._ranks: dict[Address, _Rank] = {}
        self._newest_step = 0
        self._newest_step_at = 0.0
        self._finished_step = 0  # the newest that an idle request has come back from
        self._recount_step = 0
        self._recounts_left = 0
        self._last_news_at = 0.0

    def knows(self, address: Address) -> bool:
        return address in self._ranks

    def set_ranks(self, addresses: Collection[Address]) -> None:
        start = self._last_common_step()
        self._ranks = {address: self._ranks.get(address) or _Rank(start) for address in addresses}

    def expect_steps(self) -> None:
        """Apply rule 6 although no step has been announced yet."""
        self._recounts_left = _SILENT_RECOUNTS

    def set_busy(self, address: Address, busy: bool, now: float) -> None:
        if rank := self._ranks.get(address):
            rank.busy, rank.misses = busy, 0
            self._last_news_at = now

    def announced(self, address: Address, now: float) -> None:
        rank = self._ranks[address]
        if rank.announced >= rank.woken_for:
            rank.misses = 0
        rank.announced += 1
        rank.back_off = rank.retry_at = 0.0
        self._recounts_left, self._last_news_at = _SILENT_RECOUNTS, now
        self._reach(rank.announced, now)

    def idle_answered(self, idle: Idle, now: float) -> None:
        if rank := self._settle(idle):
            rank.back_off = 0.0
            self._finished_step, self._last_news_at = max(self._finished_step, idle.step), now

    def idle_failed(self, idle: Idle, now: float) -> None:
        if (rank := self._settle(idle)) and rank.announced < idle.step:
            rank.woken_for = idle.step - 1
            rank.back_off = min(2 * rank.back_off or _FIRST_RETRY, _SLOWEST_RETRY)
            rank.retry_at = now + rank.back_off

    def take_due(self, now: float) -> list[Idle]:
        """The idle requests to send now, all at once."""
        if now >= self._last_news_at + STALL and self._may_be_stalled():
            self._recount(now)
        idles = []
        for address, due in self._due_times().items():
            if due <= now:
                rank = self._ranks[address]
                rank.woken_for, rank.misses = rank.reached + 1, rank.misses + 1
                rank.unanswered = Idle(address, rank.woken_for)
                idles.append(rank.unanswered)
        return idles

    def next_due(self) -> float | None:
        if due_times := self._due_times():
            return min(due_times.values())
        return self._last_news_at + STALL if self._may_be_stalled() else None

    def _due_times(self) -> dict[Address, float]:
        return {
            address: max(self._newest_step_at + self._grace(rank), rank.retry_at)
            for address, rank in self._ranks.items()
            if rank.reached < self._newest_step and not rank.is_being_woken
        }

    def _grace(self, rank: _Rank) -> float:
        if self._newest_step == self._recount_step:
            return 0.0  # only an idle request of its own can show that a rank is further on
        return self._busy_grace if rank.should_step_by_itself else self._empty_grace

    def _may_be_stalled(self) -> bool:
        ranks = self._ranks.values()
        if not self._recounts_left or self._due_times():
            return False
        if any(map(self._is_a_step_further, ranks)):
            return True
        # If every rank holds something, this is merely a slow step.
        holders = sum(rank.busy or rank.unanswered is not None for rank in ranks)
        return 0 < holders < len(ranks)

    def _is_a_step_further(self, rank: _Rank) -> bool:
        return rank.unanswered is not None and rank.unanswered.step <= self._finished_step

    def _recount(self, now: float) -> None:
        ranks, self._last_news_at = self._ranks.values(), now
        self._recounts_left -= 1
        further = list(filter(self._is_a_step_further, ranks))
        for rank in ranks:
            rank.announced = self._newest_step
        for rank in further:
            rank.announced = rank.woken_for = self._newest_step + 1
            rank.unanswered = None
        self._recount_step = self._newest_step + 1
        self._reach(self._recount_step, now)

    def _reach(self, step: int, now: float) -> None:
        if step > self._newest_step:
            self._newest_step, self._newest_step_at = step, now

    def _settle(self, idle: Idle) -> _Rank | None:
        """The rank, if this was its latest idle request."""
        rank = self._ranks.get(idle.rank)
        if rank is None or rank.unanswered is not idle:
            return None
        rank.unanswered = None
        return rank

    def _last_common_step(self) -> int:
        """The newest step that a whole group's worth of ranks has announced."""
        counts = sorted((rank.announced for rank in self._ranks.values()), reverse=True)
        return counts[self._group_size - 1] if len(counts) >= self._group_size else 0
