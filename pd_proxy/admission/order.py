"""The order in which waiting requests are admitted. No I/O.

Requests with the same constraints and priority stand in one line. Without tenants, all requests
are of one tenant and one priority, and the rules are the same.

1. A higher priority goes first.
2. Within a priority, a request that has had its turn before goes first: a retry or a resume.
3. Then it is the turn of the tenant that has had the least work for its weight.
4. The policy chooses among that tenant's oldest few requests. But the oldest goes next once it has
   been passed over too often, or is overdue, which means that it has waited too long.
5. One admission in four goes out of turn to a line with an overdue request. So nothing starves, and
   a backlog of old work cannot take over. That request gets it if its tenant has had no turn for as
   long. Otherwise rules 3 and 4 choose within the line.
6. If the queue is full, the lowest priority makes room. Within it, the tenant with the most
   requests for its weight does.
"""

import heapq
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from pd_proxy.admission.shares import Claim, Share, Shares
from pd_proxy.scheduling.matching import Constraints
from proxy_core.scheduling.load import EndpointLoad
from proxy_core.scheduling.policy import Demand, Policy

_CHOICE = 16
MOST_PASSES = 16
ADMISSIONS_BETWEEN_OVERDUE = 3
# A request is overdue once it has waited for this share of --queue-timeout.
_PATIENCE = 0.25


@dataclass(eq=False, slots=True)
class Entry:
    """A waiting request."""

    constraints: Constraints
    demand: Demand
    claim: Claim
    number: int = 0  # in the order of arrival
    due: float = math.inf  # from then on it is overdue
    passes: int = 0


E = TypeVar("E", bound=Entry)


class Line(Generic[E]):
    """The requests with the same constraints and priority."""

    def __init__(self, constraints: Constraints, priority: int) -> None:
        self.constraints, self.priority = constraints, priority
        self.entries: OrderedDict[E, Share] = OrderedDict()  # the oldest first
        self.by_share: dict[Share, OrderedDict[E, None]] = {}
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

    def remove(self, entry: E) -> None:
        share = self.entries.pop(entry)
        del self.by_share[share][entry]
        if not self.by_share[share]:
            del self.by_share[share], self._latest[share]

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

    def standing(self) -> tuple[int, bool, float, int]:
        share, oldest = self.least_served(), next(self.next_up())
        return self.priority, not self.constraints.is_retry, share.served, oldest.number


class Turn(NamedTuple, Generic[E]):
    """A line's chance to have one request admitted."""

    line: Line[E]
    is_overdue: bool = False  # then it is out of turn, by rule 5


class Order(Generic[E]):
    """The requests that wait in one queue, and the tenants' shares there."""

    def __init__(self, timeout: float = 0) -> None:
        self.size = 0
        self.shares = Shares(self._reorder)
        self._lines: dict[tuple[Constraints, int], Line[E]] = {}
        self._waiting: dict[Share, int] = {}  # how many requests of each share
        self._arrivals = itertools.count()
        self._admissions = ADMISSIONS_BETWEEN_OVERDUE
        self._last_admission: dict[int, int] = {}  # its number, by priority
        self._last_overdue = (0, -math.inf)  # the number of that admission, and its time
        self.set_timeout(timeout)

    def set_timeout(self, timeout: float) -> None:
        self._patience = _PATIENCE * timeout

    def __iter__(self) -> Iterator[E]:
        return (entry for line in self._lines.values() for entry in line.entries)

    def lines(self) -> list[Line[E]]:
        """Return them in the order of rules 1 to 3."""
        return sorted(self._lines.values(), key=Line.standing)

    def add(self, entry: E) -> Line[E]:
        claim, key = entry.claim, (entry.constraints, entry.claim.priority)
        line, share = self._lines.get(key), self.shares.of(claim)
        if share not in self._waiting:
            share.catch_up(line.least_served().settled if line else self.shares.level(claim))
        line = line or self._lines.setdefault(key, Line(*key))
        entry.number, entry.due = next(self._arrivals), claim.since + self._patience
        line.add(entry, share)
        self._waiting[share] = self._waiting.get(share, 0) + 1
        self.size += 1
        return line

    def remove(self, entry: E) -> None:
        """Removing it twice is harmless."""
        line = self._lines.get(key := (entry.constraints, entry.claim.priority))
        if not (line and (share := line.entries.get(entry))):
            return
        line.remove(entry)
        self.size -= 1
        self._waiting[share] -= 1
        if not self._waiting[share]:
            del self._waiting[share]
        if not line.entries:
            del self._lines[key]

    def turns(self, now: float) -> list[Turn[E]]:
        """The first of these whose line has room gets the next admission."""
        in_turn = [Turn(line) for line in self.lines()]
        number, at = self._last_overdue
        # While the engines are full of others' work, there may be no admissions to count.
        if self._admissions < number + ADMISSIONS_BETWEEN_OVERDUE and now < at + self._patience:
            return in_turn
        overdue = [Turn(line, True) for line, _ in in_turn if next(iter(line.entries)).due <= now]
        overdue.sort(key=lambda turn: self._last_admission.get(turn.line.priority, 0))
        # A tenant that waits alone has no one to get past but its own retries, which stay first.
        return overdue + in_turn if len(self._waiting) > 1 else in_turn + overdue

    def take(
        self, turn: Turn[E], policy: Policy, endpoints: Sequence[EndpointLoad[Any]], now: float
    ) -> E:
        """Remove the request that gets the room on these endpoints, and count its admission."""
        line = turn.line
        entry, share = next(iter(line.entries.items()))
        if not (turn.is_overdue and share.admitted_at <= now - self._patience):
            entry = _choose(list(itertools.islice(line.next_up(), _CHOICE)), policy, endpoints, now)
        self.note_admission(entry.claim, entry.demand.tokens, now)
        self.remove(entry)
        if turn.is_overdue:
            self._last_overdue = self._admissions, now
        return entry

    def note_admission(self, claim: Claim, prompt_tokens: int, now: float) -> None:
        """Count a request that has been given room, before it is removed if it has waited."""
        share = self.shares.of(claim)
        self.shares.charge(claim, share, prompt_tokens, share not in self._waiting, now)
        self._last_admission[claim.priority] = self._admissions = self._admissions + 1

    def is_full_at(self, size: int) -> bool:
        """Suspended streams take no places, or else pre-emption would fill the queue."""
        lines = (line for line in self._lines.values() if not line.constraints.is_suspended)
        return sum(len(line.entries) for line in lines) >= size

    def to_turn_away_for(self, claim: Claim) -> E | None:
        """Return the request that gives up its place in a full queue, unless the new one must."""
        lines = [line for line in self._lines.values() if not line.constraints.is_retry]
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
        ours = (counts[self.shares.of(claim)] + 1) / claim.weight
        has_more = counts[most] / newest[most].claim.weight > ours
        return newest[most] if lowest > claim.priority or has_more else None

    def _reorder(self, share: Share) -> None:
        if share in self._waiting:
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
