"""The decode seats that lower priorities leave for higher ones. No I/O.

1. They leave some free while higher ones keep coming. Otherwise batch work would take the seat of
   every chat that ends, and lose it again to the next.
2. Those of their requests that could not give way always leave some to other requests.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from pd_proxy.admission.said import Wanted
from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.load import EndpointLoad, Reservation

_MOST_OF_THE_SEATS = 0.05
# A seat is left for each request that has come in this many seconds.
_LATELY = 2.0
_MOST_SEATS = 256
# With fewer seats than this, one is too large a part to leave idle.
_FEWEST_SEATS = 4


class Headroom:
    """One deployment's."""

    def __init__(self) -> None:
        self._arrivals = defaultdict[int, deque[float]](lambda: deque(maxlen=_MOST_SEATS))
        self._kept: list[Reservation[Rank]] = []  # by requests that could not give way
        self._heard: dict[str, Wanted] = {}  # by worker

    def note_kept(self, reservation: Reservation[Rank]) -> None:
        self._kept = [reservation, *(one for one in self._kept if one.is_open)]

    def has_room_to_keep(self, endpoints: Sequence[EndpointLoad[Rank]]) -> bool:
        """Say whether one more request that could not give way may have a seat."""
        if not _FEWEST_SEATS <= (seats := sum([load.seats for load in endpoints])) < math.inf:
            return True
        loads = set(endpoints)
        kept = [one for one in self._kept if one.is_open and one.rank.endpoint_load in loads]
        there = sum([one.sequences for one in kept])
        if theirs := [one for said in self._heard.values() for one in said.kept.items()]:
            names = {rank.shared_name for load in endpoints for rank in load.ranks}
            there += sum([sequences for name, sequences in theirs if name in names])
        return there < seats - max(1, int(_MOST_OF_THE_SEATS * seats))

    def note_arrival(self, priority: int, now: float) -> None:
        self._arrivals[priority].append(now)

    def is_all_that_is_left(
        self, endpoints: Sequence[EndpointLoad[Rank]], priority: int, now: float
    ) -> bool:
        """Say whether this priority must leave the free seats of these endpoints alone."""
        wanted = sum([_recent(of, now) for one, of in self._arrivals.items() if one < priority])
        for said in self._heard.values():
            wanted += sum([count for one, count in said.arrivals.items() if one < priority])
        if not wanted or (seats := sum([load.seats for load in endpoints])) == math.inf:
            return False
        free = sum([load.free_seats for load in endpoints])
        return 0 < free <= min(wanted, int(_MOST_OF_THE_SEATS * seats))

    def say(self, now: float) -> Wanted:
        arrivals = {one: count for one, of in self._arrivals.items() if (count := _recent(of, now))}
        kept = Counter[str]()
        for reservation in self._kept:
            if reservation.is_open:
                kept[reservation.rank.shared_name] += reservation.sequences
        return Wanted(arrivals, dict(kept))

    def hear(self, worker: str, said: Wanted) -> None:
        self._heard.pop(worker, None)
        if said.arrivals or said.kept:
            self._heard[worker] = said


def _recent(arrivals: deque[float], now: float) -> int:
    while arrivals and arrivals[0] < now - _LATELY:
        arrivals.popleft()
    return len(arrivals)
