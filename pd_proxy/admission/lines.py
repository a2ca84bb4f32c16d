"""The order in which waiting requests are admitted. No I/O.

Requests that need the same endpoints and have the same priority stand in one line.

1. A higher priority goes first.
2. Within a priority, a request that has had its turn before goes first: a retry or a resume.
3. Then goes the tenant that has had the least work for its weight, with its oldest request.
4. A line is overdue once its oldest request has waited too long. One admission in four is for an
   overdue line, so nothing starves, and a backlog of old work cannot take over. It goes to that
   oldest request if its tenant has had no turn for as long, and otherwise follows rule 3.
5. If the queue is full, the lowest priority makes room. Within it, the tenant with the most
   requests for its weight does.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from pd_proxy.admission.overtaking import Waiter
from pd_proxy.admission.shares import Claim, Share
from pd_proxy.scheduling.matching import Constraints

ADMISSIONS_BETWEEN_OVERDUE = 3


@dataclass(eq=False, slots=True, kw_only=True)
class Entry(Waiter):
    """A waiting request."""

    need: Constraints
    claim: Claim
    number: int = 0  # in the order of arrival


E = TypeVar("E", bound=Entry)


class Line(Generic[E]):
    """The requests with one need and one priority."""

    def __init__(self, need: Constraints, priority: int) -> None:
        self.need, self.priority = need, priority
        self.entries: OrderedDict[E, Share] = OrderedDict()  # the oldest first
        self.by_share: dict[Share, OrderedDict[E, None]] = {}
        # A share is pushed anew when it changes. Only its latest item counts.
        self._heap: list[tuple[float, int, Share]] = []
        self._latest: dict[Share, int] = {}
        self._pushes = itertools.count()

    def add(self, entry: E, share: Share) -> None:
        self.entries[entry] = share
        if share not in self.by_share:
            self.by_share[share] = OrderedDict()
            share.listeners.add(self._push)
            self._push(share)
        self.by_share[share][entry] = None

    def remove(self, entry: E) -> None:
        share = self.entries.pop(entry)
        del self.by_share[share][entry]
        if not self.by_share[share]:
            del self.by_share[share], self._latest[share]
            share.listeners.remove(self._push)

    def least_served(self) -> Share:
        while self._latest.get((top := self._heap[0])[2]) != top[1]:
            heapq.heappop(self._heap)
        return top[2]

    def next_up(self) -> Iterator[E]:
        """Return the requests of the tenant whose turn it is, the oldest first."""
        return iter(self.by_share[self.least_served()])

    def next_overdue(self, neglected_since: float) -> E:
        oldest, share = next(iter(self.entries.items()))
        return oldest if share.admitted_at <= neglected_since else next(self.next_up())

    def standing(self) -> tuple[int, bool, float, int]:
        share = self.least_served()
        return self.priority, not self.need.is_retry, share.served, next(self.next_up()).number

    def _push(self, share: Share) -> None:
        self._latest[share] = number = next(self._pushes)
        heapq.heappush(self._heap, (share.served, number, share))
        if len(self._heap) > 2 * len(self._latest) + 16:
            self._heap = [item for item in self._heap if self._latest.get(item[2]) == item[1]]
            heapq.heapify(self._heap)


class Lines(Generic[E]):
    """All the lines of one queue, and the tenants' shares there."""

    def __init__(self) -> None:
        self._lines: dict[tuple[Constraints, int], Line[E]] = {}
        self._shares: dict[tuple[str, int], Share] = {}
        self._size = 0
        self._arrivals = itertools.count()
        # For each priority: the most that a tenant had been served when it was admitted.
        self._clocks: defaultdict[int, float] = defaultdict(float)
        self._admissions = ADMISSIONS_BETWEEN_OVERDUE
        self._last_admission: Counter[int] = Counter()  # by priority
        self._last_overdue = (0, -math.inf)  # the number of that admission, and its time

    def __len__(self) -> int:
        return self._size

    def is_full_at(self, size: int) -> bool:
        """Suspended streams take no places, or else pre-emption would fill the queue."""
        if self._size < size:
            return False
        return sum(len(line.entries) for line in self if not line.need.is_suspended) >= size

    def __iter__(self) -> Iterator[Line[E]]:
        return iter(self._lines.values())

    def line_of(self, entry: E) -> Line[E] | None:
        line = self._lines.get((entry.need, entry.claim.priority))
        return line if line and entry in line.entries else None

    def add(self, entry: E) -> Line[E]:
        key, share = (entry.need, entry.claim.priority), self._share_of(entry.claim)
        line = self._lines.get(key)
        if not share.listeners:
            share.catch_up(line.least_served().settled if line else self._clocks[key[1]])
        line = line or self._lines.setdefault(key, Line(*key))
        entry.number = next(self._arrivals)
        line.add(entry, share)
        self._size += 1
        return line

    def remove(self, entry: E) -> None:
        if line := self.line_of(entry):
            line.remove(entry)
            self._size -= 1
            if not line.entries:
                del self._lines[line.need, line.priority]

    def in_order(self) -> list[Line[E]]:
        return sorted(self._lines.values(), key=Line.standing)

    def overdue(self, now: float, patience: float) -> list[Line[E]]:
        """Return the lines that may go out of turn now, the most neglected priority first."""
        number, at = self._last_overdue
        # While the engines are full of others' work, there may be no admissions to count.
        if self._admissions < number + ADMISSIONS_BETWEEN_OVERDUE and now < at + patience:
            return []
        lines = [line for line in self._lines.values() if next(iter(line.entries)).due <= now]
        return sorted(lines, key=lambda it: (self._last_admission[it.priority], it.standing()))

    def note_admission(
        self, claim: Claim, prompt_tokens: int, has_waited: bool, now: float
    ) -> None:
        share, priority = self._share_of(claim), claim.priority
        if not (has_waited or share.listeners):
            share.catch_up(self._clocks[priority])
        self._clocks[priority] = max(self._clocks[priority], share.settled)
        share.note_turn(now)
        self._admissions += 1
        self._last_admission[priority] = self._admissions
        claim.charge(share, prompt_tokens)

    def note_overdue_admission(self, now: float) -> None:
        self._last_overdue = self._admissions, now

    def to_turn_away_for(self, claim: Claim) -> E | None:
        """Return the request that gives up its place in a full queue, unless the new one must."""
        lines = [line for line in self._lines.values() if not line.need.is_retry]
        lowest = max((line.priority for line in lines), default=-1)
        if lowest < claim.priority:
            return None
        counts: Counter[Share] = Counter()
        newest: dict[Share, E] = {}
        for line in (line for line in lines if line.priority == lowest):
            for share, entries in line.by_share.items():
                counts[share] += len(entries)
                last = next(reversed(entries))
                newest[share] = max(last, newest.get(share, last), key=lambda one: one.number)
        most = max(counts, key=lambda share: counts[share] / newest[share].claim.weight)
        ours = (counts[self._share_of(claim)] + 1) / claim.weight
        has_more = counts[most] / newest[most].claim.weight > ours
        return newest[most] if lowest > claim.priority or has_more else None

    def _share_of(self, claim: Claim) -> Share:
        key = claim.tenant, claim.priority
        return self._shares.get(key) or self._shares.setdefault(key, Share())
