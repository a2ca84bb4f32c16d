"""Learning from an engine's gauges how many requests a rank runs at once. No I/O.

No metric gives that number, and it changes with the requests' lengths. So we raise a limit in
growing steps while it is reached and nothing waits in the engine, and lower it by those that wait.
"""

import math

_FIRST_LIMIT = 16
_NEARLY_REACHED = 0.9


class Seats:
    """One rank's limit. It is infinite for an engine that has no gauges."""

    __slots__ = ("_step", "_was_reached", "has_been_full", "limit", "reading")

    def __init__(self) -> None:
        self.limit = math.inf
        self.has_been_full = False  # until then, the limit is only how far we have tried
        self.reading = (0, 0)  # the number of the latest, and how many requests waited in it
        self._step = _FIRST_LIMIT
        self._was_reached = False

    def note_reading(self, number: int, waiting: int, requests: int) -> None:
        """`requests` is how many the rank has by our count."""
        (last, waited), self.reading = self.reading, (number, waiting)
        if number == last:
            return
        # The requests of a burst may not have reached the engine when it is first read.
        was_reached, self._was_reached = self._was_reached, requests >= _NEARLY_REACHED * self.limit
        # A single request may just have arrived.
        if waiting > 1 or (waiting and waited):
            self.limit, self._step, self.has_been_full = max(1, requests - waiting), 1, True
        elif self.limit == math.inf:
            self.limit = requests + _FIRST_LIMIT
        elif was_reached and self._was_reached and not waiting:
            self.limit += self._step
            self._step = min(2 * self._step, int(self.limit))
