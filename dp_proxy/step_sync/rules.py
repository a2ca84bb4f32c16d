"""When a rank is sent an idle request. No I/O: facts come in, idle requests come out.

A rank announces a step, then blocks until every rank of its group has reached that step.

1. Steps are counted per rank. A flag would lose a step that overtakes a peer's announcement.
2. A rank lags while it has neither announced the group's newest step nor been woken for it.
3. A laggard is woken after a grace: a short one if it holds no request, a longer one if it
   does, since it will probably step by itself but may be waiting for KV.
4. One missing step costs one idle request. The next is sent only when the last has been
   announced or answered: two that arrived together would run as one step.
5. An idle request that fails before its step is announced is sent again, with a back-off.

Nothing is sent for a step that no rank has announced. So a group with no work goes quiet, and
ranks that never announce, as in stock vLLM, are never sent anything.
"""

from collections.abc import Collection
from dataclasses import dataclass

from registry.address import Address

BUSY_GRACE = 0.05
_FIRST_RETRY = 0.005
_SLOWEST_RETRY = 1.0


@dataclass(frozen=True, slots=True)
class Idle:
    rank: Address
    step: int


@dataclass(slots=True)
class _Rank:
    announced: int
    woken_for: int = 0
    awaited: Idle | None = None
    busy: bool = False
    back_off: float = 0.0
    retry_at: float = 0.0

    @property
    def reached(self) -> int:
        return max(self.announced, self.woken_for)


class StepSync:
    def __init__(self, group_size: int, empty_grace: float) -> None:
        self._group_size = group_size
        self._empty_grace = empty_grace
        self._busy_grace = max(BUSY_GRACE, empty_grace)
        self._ranks: dict[Address, _Rank] = {}
        self._newest_step_at = 0.0

    def knows(self, address: Address) -> bool:
        return address in self._ranks

    def set_ranks(self, addresses: Collection[Address]) -> None:
        start = self._last_common_step()
        self._ranks = {address: self._ranks.get(address) or _Rank(start) for address in addresses}

    def rank_died(self, address: Address) -> None:
        """Its next process will not be waiting in the step that this one announced."""
        if rank := self._ranks.get(address):
            self._ranks[address] = _Rank(self._last_common_step(), busy=rank.busy)

    def set_busy(self, address: Address, busy: bool) -> None:
        if rank := self._ranks.get(address):
            rank.busy = busy

    def announced(self, address: Address, now: float) -> None:
        rank = self._ranks[address]
        if rank.announced == self._newest_step():
            self._newest_step_at = now
        rank.announced += 1
        rank.back_off = rank.retry_at = 0.0
        if rank.announced >= rank.woken_for:
            rank.awaited = None

    def idle_answered(self, idle: Idle) -> None:
        if rank := self._awaiting(idle):
            rank.awaited, rank.back_off = None, 0.0

    def idle_failed(self, idle: Idle, now: float) -> None:
        if rank := self._awaiting(idle):
            rank.awaited, rank.woken_for = None, idle.step - 1
            rank.back_off = min(2 * rank.back_off or _FIRST_RETRY, _SLOWEST_RETRY)
            rank.retry_at = now + rank.back_off

    def take_due(self, now: float) -> list[Idle]:
        """The idle requests to send now, all at once."""
        idles = []
        for address, due in self._due_times().items():
            if due <= now:
                rank = self._ranks[address]
                rank.woken_for = rank.reached + 1
                rank.awaited = Idle(address, rank.woken_for)
                idles.append(rank.awaited)
        return idles

    def next_due(self) -> float | None:
        return min(self._due_times().values(), default=None)

    def _due_times(self) -> dict[Address, float]:
        newest = self._newest_step()
        return {
            address: max(
                self._newest_step_at + (self._busy_grace if rank.busy else self._empty_grace),
                rank.retry_at,
            )
            for address, rank in self._ranks.items()
            if rank.reached < newest and rank.awaited is None
        }

    def _awaiting(self, idle: Idle) -> _Rank | None:
        rank = self._ranks.get(idle.rank)
        return rank if rank and rank.awaited is idle else None

    def _newest_step(self) -> int:
        return max((rank.announced for rank in self._ranks.values()), default=0)

    def _last_common_step(self) -> int:
        """The newest step that a whole group's worth of ranks has announced."""
        counts = sorted((rank.announced for rank in self._ranks.values()), reverse=True)
        return counts[self._group_size - 1] if len(counts) >= self._group_size else 0
