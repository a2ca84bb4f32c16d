"""Which requests have the seats of each decode rank, and who gives way first. No I/O.

1. The lowest priority gives way.
2. Within it, the tenant that has the most seats for its weight does.
3. Of its requests, a stream goes before one that has shown nothing, which would lose its output.
   Of the streams, the one with the fewest tokens to compute again goes. Of the rest, the youngest.

An engine that has more requests than seats gives a free seat to one that waits there. So a rank
that has none waiting is preferred. On the others, the youngest that have shown nothing go first,
since they are the ones that wait.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

from pd_proxy.admission.claim import Claim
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
                if unsent and rank.sequences - unsent < rank.seats.when_full:
                    return rank
        return None

    def shortfall(self, occupant: Occupant) -> float:
        """Return how many seats its rank must free before all of its sequences can run."""
        rank = occupant.reservation.rank
        ahead = _sequences(self.ahead_of(occupant)) + rank.sequences - rank.own_sequences
        return ahead + occupant.reservation.sequences - rank.seats.when_full

    def ahead_of(self, occupant: Occupant) -> Iterator[Occupant]:
        others = (one for one in self.on(occupant.reservation.rank) if one is not occupant)
        return (one for one in others if one.has_output or one.sent_at <= occupant.sent_at)

    def first_to_give_way(self, candidates: list[Occupant]) -> Occupant | None:
        if len(candidates) < 2:
            return next(iter(candidates), None)
        seats, sent = Counter[str](), Counter[Rank]()
        for one in self:
            seats[one.claim.tenant] += one.reservation.sequences
            if one.sent_at < math.inf:
                sent[one.reservation.rank] += one.reservation.sequences

        def loss(one: Occupant) -> tuple[int, bool, float, bool, float]:
            claim, rank = one.claim, one.reservation.rank
            return (
                -claim.priority,
                sent[rank] > rank.seats.when_full,
                -seats[claim.tenant] / claim.weight,
                not one.has_output,
                one.reservation.tokens if one.has_output else -one.sent_at,
            )

        return min(candidates, key=loss)

    def last_in_line(self, candidates: list[Occupant]) -> Occupant | None:
        """Return the youngest of these, which share a rank, if it waits inside the engine."""
        silent = (one for one in candidates if not one.has_output)
        youngest = max(silent, key=lambda one: one.sent_at, default=None)
        return youngest if youngest and self.shortfall(youngest) > 0 else None


def _sequences(occupants: Iterable[Occupant]) -> int:
    return sum([one.reservation.sequences for one in occupants])
