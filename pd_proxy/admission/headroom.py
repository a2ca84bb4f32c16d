"""The decode seats that lower priorities leave free while higher ones keep coming. No I/O.

Otherwise batch work would take the seat of every chat that ends, and lose it again to the next.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

from proxy_core.endpoints.endpoint import Rank
from proxy_core.scheduling.load import EndpointLoad

_MOST_OF_THE_SEATS = 0.05
# A seat is left for each request that has come in this many seconds.
_LATELY = 2.0
_MOST_SEATS = 256


class Headroom:
    """One deployment's."""

    def __init__(self) -> None:
        self._arrivals = defaultdict[int, deque[float]](lambda: deque(maxlen=_MOST_SEATS))

    def note_arrival(self, priority: int, now: float) -> None:
        self._arrivals[priority].append(now)

    def is_all_that_is_left(
        self, endpoints: Sequence[EndpointLoad[Rank]], priority: int, now: float
    ) -> bool:
        """Say whether this priority must leave the free seats of these endpoints alone."""
        wanted = sum([_recent(of, now) for one, of in self._arrivals.items() if one < priority])
        if not wanted or (seats := sum([load.seats for load in endpoints])) == math.inf:
            return False
        free = sum([load.free_seats for load in endpoints])
        return 0 < free <= min(wanted, int(_MOST_OF_THE_SEATS * seats))


def _recent(arrivals: deque[float], now: float) -> int:
    while arrivals and arrivals[0] < now - _LATELY:
        arrivals.popleft()
    return len(arrivals)
