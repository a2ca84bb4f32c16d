"""The order in which waiting requests are admitted. No I/O.

Requests with the same constraints and priority stand in one line. Without tenants, all requests
are of one tenant and one priority, and the rules are the same.

1. A higher priority goes first.
2. Within a priority, a request that has had its turn before goes first: a retry or a resume.
3. Then it is the turn of the tenant that has had the least work for its weight. The rest of its
   split requests go before its new ones, since it has been charged for them already.
4. The policy chooses among that tenant's oldest few requests. But the oldest goes next once it has
   been passed over too often, or is overdue, which means that it has waited too long.
5. One admission in four goes out of turn to a line with an overdue request. So nothing starves, and
   a backlog of old work cannot take over. That request gets it if its tenant has had no turn for as
   long. Otherwise rules 3 and 4 choose within the line.
6. Such a turn passes a higher priority only if its own is starved: it has a quarter of what runs
   at most, and none of the last three admissions. Nor does it pass a request that has used up half
   of its timeout.

other_queues.py applies the same rules between workers.
"""

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Generic, NamedTuple, TypeVar

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.shares import Share, Shares
from pd_proxy.scheduling.matching import Constraints
from proxy_core.scheduling.load import EndpointLoad
from proxy_core.scheduling.policy import Demand, Policy

_CHOICE = 16
MOST_PASSES = 16
ADMISSIONS_BETWEEN_OVERDUE = 3
_STARVED = 1 / (ADMISSIONS_BETWEEN_OVERDUE + 1)
# A request is overdue once it has waited for this share of its timeout.
_PATIENCE = 0.25
_BY_DUE = attrgetter("due")


@dataclass(eq=False, slots=True)
class Entry:
    """A waiting request."""

    constraints: Constraints
    demand: Demand
    claim: Claim
    number: int = 0  # in the order of arrival
    timeout: float = math.inf
    due: float = math.inf  # from then on it is overdue
    passes: int = 0

    @property
    def patience(self) -> float:
        return _PATIENCE * self.timeout

    @property
    def can_give_way(self) -> bool:
        return not (self.claim.is_committed or self.constraints.is_retry)


E = TypeVar("E", bound=Entry)


class Line(Generic[E]):
    """The requests with the same constraints and priority."""

    def __init__(self, constraints: Constraints, priority: int) -> None:
        self.constraints, self.priority = constraints, priority
        self.entries: OrderedDict[E, Share] = OrderedDict()  # the oldest first
        self.by_share: dict[Share, OrderedDict[E, None]] = {}
        self._by_timeout: dict[float, OrderedDict[E, None]] = {}
        # A share is pushed again when it changes. Only its latest item counts.
        self._heap: list[tuple[float, int, Share]] = []
        self._latest: dict[Share, int] = {}
        self._pushes = itertools.count()

    def add(self, entry: E, share: Share) -> None:
        self.entries[entry] = share
        if share not in self.by_share:
            self.by_share[share] = OrderedDict()
            self.reorder(share)
        self.by_share[share][entry] = None
        self._by_timeout.setdefault(entry.timeout, OrderedDict())[entry] = None

    def remove(self, entry: E) -> None:
        share = self.entries.pop(entry)
        del self.by_share[share][entry]
        if not self.by_share[share]:
            del self.by_share[share], self._latest[share]
        del self._by_timeout[entry.timeout][entry]
        if not self._by_timeout[entry.timeout]:
            del self._by_timeout[entry.timeout]

    def reorder(self, share: Share) -> None:
        if share not in self.by_share:
            return
        self._latest[share] = number = next(self._pushes)
        heapq.heappush(self._heap, (share.served, number, share))
        if len(self._heap) > 2 * len(self._latest) + 16:
            self._heap = [item for item in self._heap if self._latest.get(item[2]) == item[1]]
            heapq.heapify(self._heap)

    def least_served(self) -> Share:
        while self._latest.get((top := self._heap[0])[2]) != top[1]:
            heapq.heappop(self._heap)
        return top[2]

    def next_up(self) -> Iterator[E]:
        """Return the requests of the tenant whose turn it is, the oldest first."""
        return iter(self.by_share[self.least_served()])

    def first_due(self) -> E:
        return min([next(iter(entries)) for entries in self._by_timeout.values()], key=_BY_DUE)

    def is_late(self, now: float) -> bool:
        """Say whether a request has used up half of its timeout."""
        return now >= (first := self.first_due()).due + first.patience

    def standing(self) -> tuple[int, bool, float, bool, int]:
        share, oldest = self.least_served(), next(self.next_up())
        is_retry, is_part = self.constraints.is_retry, self.constraints.is_part
        return self.priority, not is_retry, share.served, not is_part, oldest.number


class Turn(NamedTuple, Generic[E]):
    """A line's chance to have one request admitted."""

    line: Line[E]
    is_overdue: bool = False  # then it is out of turn, by rule 5
    is_neglected: bool = False  # the overdue request's tenant has had no turn for as long
    is_starved: bool = False  # these two are by rule 6
    passes_higher: bool = False


class Order(Generic[E]):
    """The requests that wait in one queue, and the tenants' shares there."""

    def __init__(self, timeout: float = 0) -> None:
        self.size = 0
        self.shares = Shares(self._reorder)
        self._lines: dict[tuple[Constraints, int], Line[E]] = {}
        self.arrivals = 0  # the number of the latest that we know of, at any worker
        self.admissions = [0] * len(Priority)  # these two count only this worker's
        self.overdue_turns = 0
        self._elsewhere: Collection[tuple[int, bool]] = ()
        self._admissions = ADMISSIONS_BETWEEN_OVERDUE
        self._last_admission: dict[int, int] = {}  # its number, by priority
        self._last_overdue = (0, -math.inf)  # the number of that admission, and its time
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        self._timeout = timeout

    def timeout_of(self, claim: Claim) -> float:
        return claim.timeout or self._timeout

    def __iter__(self) -> Iterator[E]:
        return (entry for line in self._lines.values() for entry in line.entries)

    def lines(self) -> list[Line[E]]:
        """Return them in the order of rules 1 to 3."""
        return sorted(self._lines.values(), key=Line.standing)

    def add(self, entry: E) -> Line[E]:
        claim, key = entry.claim, (entry.constraints, entry.claim.priority)
        line, share = self._lines.get(key), self.shares.of(claim)
        self.shares.begin_wait(share, line.least_served() if line else None)
        line = line or self._lines.setdefault(key, Line(*key))
        self.arrivals += 1
        entry.number, entry.timeout = self.arrivals, self.timeout_of(claim)
        entry.due = claim.since + entry.patience
        line.add(entry, share)
        self.size += 1
        return line

    def remove(self, entry: E) -> None:
        """Removing it twice is harmless."""
        line = self._lines.get(key := (entry.constraints, entry.claim.priority))
        if not (line and (share := line.entries.get(entry))):
            return
        line.remove(entry)
        self.size -= 1
        self.shares.end_wait(share)
        if not line.entries:
            del self._lines[key]

    def oldest_beside(self, entry: E) -> E:
        """Return the oldest request of its tenant in its line, which may be itself."""
        line = self._lines[entry.constraints, entry.claim.priority]
        return next(iter(line.by_share[line.entries[entry]]))

    def turns(self, now: float) -> list[Turn[E]]:
        """The first of these whose line has room gets the next admission."""
        lines = self.lines()
        in_turn = [Turn(line) for line in lines]
        overdue = [self._overdue(line, lines, now) for line in lines if self._is_overdue(line, now)]
        if not overdue:
            return in_turn
        overdue.sort(key=lambda turn: self._last_admission.get(turn.line.priority, 0))
        # A tenant that waits alone has no one to get past but its own retries, which stay first.
        if not self.shares.are_several_waiting:
            return in_turn + overdue

        def place(turn: Turn[E]) -> tuple[float, bool]:
            return -math.inf if turn.passes_higher else turn.line.priority, not turn.is_overdue

        return sorted(overdue + in_turn, key=place)

    def take(
        self, turn: Turn[E], policy: Policy, endpoints: Sequence[EndpointLoad[Any]], now: float
    ) -> E:
        """Remove the request that gets the room on these endpoints, and count its admission."""
        line = turn.line
        entry = line.first_due()
        if not turn.is_neglected:
            entry = _choose(list(itertools.islice(line.next_up(), _CHOICE)), policy, endpoints, now)
        self.admit(line, entry, now, passes_others=turn.is_neglected and bool(self._elsewhere))
        if turn.is_overdue:
            self.overdue_turns += 1
            self._last_overdue = self._admissions, now
        return entry

    def admit(self, line: Line[E], entry: E, now: float, passes_others: bool = False) -> None:
        is_in_turn = line.entries[entry] is line.least_served() and not line.constraints.is_retry
        self.note_admission(entry.claim, entry.demand, now, is_in_turn and not passes_others)
        self.remove(entry)

    def note_admission(
        self, claim: Claim, demand: Demand, now: float, is_in_turn: bool = True
    ) -> None:
        """Count a request that has been given room, before it is removed if it has waited."""
        self.shares.charge(claim, demand, is_in_turn, now)
        self._last_admission[claim.priority] = self._admissions = self._admissions + 1
        self.admissions[claim.priority] += 1

    def note_admissions_elsewhere(self, by_priority: list[int], had_overdue_turn: bool) -> None:
        for priority, count in enumerate(by_priority):
            if count:
                self._last_admission[priority] = self._admissions = self._admissions + count
        if had_overdue_turn:
            # The time stays, so that each worker's overdue requests get a turn in the end.
            self._last_overdue = self._admissions, self._last_overdue[1]

    def note_waiting_elsewhere(self, lines: Collection[tuple[int, bool]], arrivals: int) -> None:
        """`lines` has the priority of each, and whether it is late."""
        self._elsewhere, self.arrivals = lines, max(self.arrivals, arrivals)

    def _overdue(self, line: Line[E], lines: list[Line[E]], now: float) -> Turn[E]:
        first, is_starved = line.first_due(), self.shares.is_starved(line.priority, _STARVED)
        is_neglected = line.entries[first].admitted_at <= now - first.patience
        passes_higher = is_starved and self._may_pass_higher(line, lines, now)
        return Turn(line, True, is_neglected, is_starved, passes_higher)

    def _is_overdue(self, line: Line[E], now: float) -> bool:
        """Say whether rule 5 gives the line a turn now."""
        (number, at), first = self._last_overdue, line.first_due()
        # While the engines are full of others' work, there may be no admissions to count.
        is_time = now >= at + first.patience
        return first.due <= now and (
            is_time or self._admissions >= number + ADMISSIONS_BETWEEN_OVERDUE
        )

    def _may_pass_higher(self, line: Line[E], lines: list[Line[E]], now: float) -> bool:
        last = max(self._last_admission.get(line.priority, 0), self._last_overdue[0])
        if self._admissions < last + ADMISSIONS_BETWEEN_OVERDUE:
            return False
        are_late = [one.is_late(now) for one in lines if one.priority < line.priority]
        are_late += [is_late for priority, is_late in self._elsewhere if priority < line.priority]
        return bool(are_late) and not any(are_late)

    def _reorder(self, share: Share) -> None:
        for line in self._lines.values():
            line.reorder(share)


def _choose(
    oldest: list[E], policy: Policy, endpoints: Sequence[EndpointLoad[Any]], now: float
) -> E:
    if len(oldest) == 1 or oldest[0].passes >= MOST_PASSES or oldest[0].due <= now:
        return oldest[0]
    position = policy.admit(endpoints, [entry.demand for entry in oldest])
    for entry in oldest[:position]:
        entry.passes += 1
    return oldest[position]
