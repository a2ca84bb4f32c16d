"""Which requests have the seats of each decode rank, and who gives way first. No I/O.

1. The lowest priority gives way.
2. Within it, the tenant that has the most seats for its weight does.
3. Of its requests, a stream goes before one that has shown nothing, which would lose its output.
   Of the streams, the one with the fewest tokens to compute again goes. Of the rest, the youngest.

An engine that has more requests than seats gives a free seat to one that waits there. So a rank
that has none waiting is preferred. On the others, the youngest that have shown nothing go first,
since they are the ones that wait.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.said import Cost, Loss, Occupied
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.scheduling.load import Reservation


class Occupant(Protocol):
    """An attempt that has a decode slot."""

    claim: Claim
    model: str
    reservation: Reservation[Rank]
    sent_at: float  # of its decode leg; infinite until then
    has_output: bool

    def is_stalled(self, now: float) -> bool:
        """Say whether its client has stopped reading, and it could give way."""

    def may_give_way(self, now: float) -> bool:
        """Say whether it is worth asking. This must be cheap."""

    async def give_way(self, why: str, is_still_wanted: Callable[[], bool]) -> bool:
        """Give up the slot if nothing would be lost for good, and if that is still wanted."""


class Seating:
    """One deployment's occupants."""

    def __init__(self) -> None:
        self._by_rank: defaultdict[Rank, dict[Occupant, None]] = defaultdict(dict)
        self._by_priority = Counter[int]()
        self._heard: dict[str, Occupied] = {}  # by worker

    def __iter__(self) -> Iterator[Occupant]:
        return (one for occupants in self._by_rank.values() for one in occupants)

    def add(self, occupant: Occupant) -> None:
        self._by_rank[occupant.reservation.rank][occupant] = None
        self._by_priority[occupant.claim.priority] += 1

    def remove(self, occupant: Occupant) -> None:
        """Removing it twice is harmless."""
        if occupant not in self.on(rank := occupant.reservation.rank):
            return
        self._by_priority[occupant.claim.priority] -= 1
        del self._by_rank[rank][occupant]
        if not self._by_rank[rank]:
            del self._by_rank[rank]

    def has_lower(self, priority: int) -> bool:
        """At another worker, any request may be of a lower priority."""
        if self._heard and priority < Priority.LOW:
            return True
        return any(count and theirs > priority for theirs, count in self._by_priority.items())

    def on(self, rank: Rank) -> Collection[Occupant]:
        return self._by_rank.get(rank, ())

    def at(self, endpoints: Iterable[Endpoint]) -> Iterator[Occupant]:
        return (one for endpoint in endpoints for rank in endpoint.ranks for one in self.on(rank))

    def free_seat(self, endpoints: Iterable[Endpoint], priority: int) -> Rank | None:
        """Return a rank with a seat that is empty until a lower priority has been prefilled."""
        for rank in (rank for endpoint in endpoints for rank in endpoint.load.find_roomy()):
            if rank.seats.has_been_full:
                lower = (one for one in self.on(rank) if one.claim.priority > priority)
                unsent = _sequences(one for one in lower if one.sent_at == math.inf)
                unsent += self._unsent_elsewhere(rank, priority)
                if unsent and rank.sequences - unsent < rank.seats.when_full:
                    return rank
        return None

    def sent_by_others(self, rank: Rank) -> int:
        """Return how many of the sequences that its engine has are not this worker's."""
        return max(0, rank.sequences - rank.own_sequences - self._unsent_elsewhere(rank))

    def running_for_others(self, rank: Rank) -> int:
        """Return how many of those have shown output, and so have a seat whenever they came."""
        silent = sum([said.silent.get(rank.shared_name, 0) for said in self._heard.values()])
        return max(0, self.sent_by_others(rank) - silent)

    def _unsent_elsewhere(self, rank: Rank, below: int = -1) -> int:
        rows = [row for said in self._heard.values() for row in said.unsent]
        name = rank.shared_name
        return sum([count for on, priority, count in rows if on == name and priority > below])

    def shortfall(self, occupant: Occupant, of_others: float = math.inf) -> float:
        """Return how many seats its rank must free before all of its sequences can run.

        At most `of_others` of the sequences ahead of it are not this worker's.
        """
        rank = occupant.reservation.rank
        ahead = _sequences(self.ahead_of(occupant)) + min(of_others, self.sent_by_others(rank))
        return ahead + occupant.reservation.sequences - rank.seats.when_full

    def ahead_of(self, occupant: Occupant) -> Iterator[Occupant]:
        others = (one for one in self.on(occupant.reservation.rank) if one is not occupant)
        return (one for one in others if one.has_output or one.sent_at <= occupant.sent_at)

    def first_to_give_way(self, candidates: list[Occupant], now: float) -> Occupant | None:
        if len(candidates) < 2:
            return next(iter(candidates), None)
        return min(candidates, key=self.losses(now))

    def losses(self, now: float) -> Callable[[Occupant], Loss]:
        """Return a function that says what an occupant would lose, as things stand."""
        seats = sum([Counter(said.seats) for said in self._heard.values()], self._own_seats())
        is_overfull = functools.cache(self.is_overfull)

        def loss(one: Occupant) -> Loss:
            return Loss(
                Cost.STALLED if one.is_stalled(now) else Cost.WORK,
                -one.claim.priority,
                is_overfull(one.reservation.rank),
                -seats[one.claim.tenant] / one.claim.weight,
                not one.has_output,
                one.reservation.tokens if one.has_output else now - one.sent_at,
            )

        return loss

    def is_overfull(self, rank: Rank) -> bool:
        """Say whether its engine has more sequences than seats."""
        sent = _sequences(one for one in self.on(rank) if one.sent_at < math.inf)
        return sent + (self.sent_by_others(rank) if self._heard else 0) > rank.seats.when_full

    def _own_seats(self) -> Counter[str]:
        seats = Counter[str]()
        for one in self:
            seats[one.claim.tenant] += one.reservation.sequences
        return seats

    def last_in_line(self, candidates: list[Occupant]) -> Occupant | None:
        """Return the youngest of these, which share a rank, if it waits inside the engine."""
        silent = (one for one in candidates if not one.has_output)
        youngest = max(silent, key=lambda one: one.sent_at, default=None)
        return youngest if youngest and self.shortfall(youngest) > 0 else None

    def say(self) -> Occupied:
        unsent, silent = Counter[tuple[str, int]](), Counter[str]()
        for one in [one for one in self if not one.has_output]:
            name, sequences = one.reservation.rank.shared_name, one.reservation.sequences
            if one.sent_at == math.inf:
                unsent[name, one.claim.priority] += sequences
            else:
                silent[name] += sequences
        rows = [(*key, count) for key, count in unsent.items()]
        return Occupied(dict(self._own_seats()), rows, dict(silent))

    def hear(self, worker: str, said: Occupied) -> None:
        self._heard.pop(worker, None)
        if said.seats:
            self._heard[worker] = said


def _sequences(occupants: Iterable[Occupant]) -> int:
    return sum([one.reservation.sequences for one in occupants])
