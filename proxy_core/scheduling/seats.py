"""Learning from an engine's gauges how many requests a rank runs at once. No I/O.

No metric gives that number, and it changes with the requests' lengths. So we raise a limit in
growing steps while it is reached and nothing waits in the engine, and lower it to those that run
when some wait. A try that fails leaves a request waiting in the engine, ahead of any that we let in
later. So the more often we find the same limit, the longer we wait before the next try.
"""

import math
import random
from typing import NamedTuple

_FIRST_LIMIT = 16
_NEARLY_REACHED = 0.9
# How many readings at the limit come before a try, once the rank has been full.
_SHORTEST_REST, _LONGEST_REST = 2, 24


class Reading(NamedTuple):
    """What a rank's gauges have said of its requests."""

    number: int = 0
    waiting: int = 0
    running: int = 0


class Seats:
    """One rank's limit. It is infinite for an engine that has no gauges."""

    __slots__ = ("_readings_at_limit", "_rest", "_step", "limit", "reading", "when_full")

    def __init__(self) -> None:
        self.limit = math.inf
        self.when_full = math.inf  # the requests that it ran when it was last seen to be full
        self.reading = Reading()
        self._step, self._rest, self._readings_at_limit = _FIRST_LIMIT, _SHORTEST_REST, 0

    @property
    def has_been_full(self) -> bool:
        """Until it has, the limit is only how far we have tried."""
        return self.when_full < math.inf

    def note_reading(self, reading: Reading, requests: int) -> None:
        """`requests` is how many the rank has by our count."""
        last, self.reading = self.reading, reading
        if reading.number == last.number:
            return
        # A single request may just have arrived.
        if reading.waiting > 1 or (reading.waiting and last.waiting):
            # The gauges count sequences, and our count includes requests that are still in prefill.
            self._note_full(max(1, min(requests - reading.waiting, reading.running or requests)))
        elif self.limit == math.inf:
            self.limit = requests + _FIRST_LIMIT
        elif requests < _NEARLY_REACHED * self.limit:
            self._readings_at_limit = 0
        elif not reading.waiting:
            # One reading is not enough: a burst may not have reached the engine yet.
            self._readings_at_limit += 1
            if self._readings_at_limit >= self._rest:
                self._raise()

    def _note_full(self, running: int) -> None:
        if running != self.when_full:
            self._rest = _SHORTEST_REST
        elif self.limit > running:
            self._rest = min(4 * self._rest, _LONGEST_REST)
        self.limit = self.when_full = running
        # Ranks that filled up together should not all try together.
        self._step, self._readings_at_limit = 1, -random.randint(0, self._rest)

    def _raise(self) -> None:
        self.limit += self._step
        self._step = min(2 * self._step, int(self.limit))
