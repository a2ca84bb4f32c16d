"""Learning from an engine's gauges how many sequences a rank runs at once. No I/O.

No metric gives that number, and it changes with the requests' lengths. So we raise a limit in
growing steps while it is reached and nothing waits in the engine, and lower it to those that run
when some wait. A try that fails leaves a request waiting in the engine, ahead of any that we let in
later. So the more often we find the same limit, the longer we wait before the next try.

A reading is a moment old, and a request that waits may be about to run. So we believe that a rank
runs fewer than it did before only when requests have waited in it for a while.

Several workers each read the gauges, and all go by the latest estimate that any of them has made.
"""

import math
import random
from typing import NamedTuple

_FIRST_LIMIT = 16
_NEARLY_REACHED = 0.9
# How many readings at the limit come before a try, once the rank has been full.
_SHORTEST_REST, _LONGEST_REST = 2, 24
# Requests that are still in prefill show nothing of the room, so we give them this long to arrive.
_TIME_TO_ARRIVE = 1.5
_A_MOMENT, _A_WHILE = 0.35, 1.5


class Reading(NamedTuple):
    """What a rank's gauges have said of its sequences."""

    number: int = 0
    waiting: int = 0
    running: int = 0


class Estimate(NamedTuple):
    """What one worker has made of a reading. Of two, the greater counts."""

    number: int  # one more than that of the estimate before
    limit: float
    when_full: float
    was_seen_full: bool
    step: int
    rest: int


class Seats:
    """One rank's limit. It is infinite for an engine that has no gauges."""

    def __init__(self) -> None:
        self.limit = math.inf
        self.when_full = math.inf  # how many it runs when it is full
        self.was_seen_full = False  # otherwise `when_full` is at most a guess
        self.reading = Reading()
        self._step, self._rest, self._readings_at_limit = _FIRST_LIMIT, _SHORTEST_REST, 0
        self._raised_at = self._read_at = self._lately_from = -math.inf
        self._most = self._most_lately = 1  # that it has run; lately is since `_lately_from`
        self.own_estimate: Estimate | None = None  # unless another worker has made a later one
        self._latest: Estimate | None = None

    @property
    def has_been_full(self) -> bool:
        """Until it has, or is expected to be, the limit is only how far we have tried."""
        return self.when_full < math.inf

    def needs_reading(self, sequences: int) -> bool:
        """Say whether a reading could change the limit now, or would be the first."""
        is_settled = self.limit == self.when_full and self._rest > _SHORTEST_REST
        is_settled &= not self.reading.waiting
        is_reached = sequences >= _NEARLY_REACHED * self.limit
        return not self.reading.number or (is_reached and not is_settled)

    def expect(self, seats: int) -> None:
        """Start from what is known of ranks like it."""
        self.limit = self.when_full = max(seats, self.reading.running)
        self._step, self._readings_at_limit = 1, 0

    def adopt(self, estimate: Estimate, now: float) -> bool:
        """Go by another worker's estimate if it is the latest, and return whether it is."""
        if self._latest and estimate <= self._latest:
            return False
        self._latest, self.own_estimate, self._raised_at = estimate, None, now
        _, self.limit, self.when_full, self.was_seen_full, self._step, self._rest = estimate
        self._readings_at_limit = -random.randint(0, self._rest) if self.was_seen_full else 0
        if self.was_seen_full:
            self._most = int(self.when_full)
        return True

    def note_reading(self, reading: Reading, sequences: int, now: float) -> None:
        """`sequences` is how many the rank has by our count."""
        last, self.reading = self.reading, reading
        if reading.number == last.number:
            return
        before = self.limit, self.when_full, self.was_seen_full
        self._learn(reading, last, sequences, now)
        after = self.limit, self.when_full, self.was_seen_full
        # The first limit is only a guess.
        if after != before and (before[0] < math.inf or self.was_seen_full):
            number = self._latest.number + 1 if self._latest else 1
            self._latest = self.own_estimate = Estimate(number, *after, self._step, self._rest)

    def _learn(self, reading: Reading, last: Reading, sequences: int, now: float) -> None:
        # Our count includes requests that are still in prefill, and not those of other clients.
        running = sequences - reading.waiting
        if reading.running or not reading.waiting:
            running = min(running, reading.running)
        keeps_waiting = bool(reading.waiting and last.waiting)
        has_waited_a_while = self._note_running(running, keeps_waiting, now)
        # Requests also wait for a step or two when they arrive, and quick readings catch that.
        is_quick, self._read_at = now < self._read_at + _A_MOMENT, now
        stands_still = keeps_waiting and reading.running == last.running >= self._most
        if has_waited_a_while or stands_still or (reading.waiting > 1 and not is_quick):
            self._note_full(self._most)
            return
        if running > self.when_full:
            self.when_full, self.limit = running, max(self.limit, running)
            self._rest = _SHORTEST_REST
        if self.limit == math.inf:
            self.limit = sequences + _FIRST_LIMIT
        elif sequences < _NEARLY_REACHED * self.limit:
            self._readings_at_limit = 0
        elif not reading.waiting:
            # One reading is not enough: a burst may not have reached the engine yet.
            self._readings_at_limit += 1
            have_arrived = reading.running >= _NEARLY_REACHED * self.limit
            is_time = have_arrived or now >= self._raised_at + _TIME_TO_ARRIVE
            if is_time and self._readings_at_limit >= self._rest:
                self._raise(now)

    def _note_running(self, running: int, keeps_waiting: bool, now: float) -> bool:
        """Return whether requests have now waited for a while without a break."""
        self._most, self._most_lately = max(self._most, running), max(self._most_lately, running)
        has_waited_a_while = keeps_waiting and now >= self._lately_from + _A_WHILE
        if has_waited_a_while:
            self._most = self._most_lately
        if has_waited_a_while or not keeps_waiting:
            self._most_lately, self._lately_from = max(1, running), now
        return has_waited_a_while

    def _note_full(self, running: int) -> None:
        if running != self.when_full:
            self._rest = _SHORTEST_REST
        elif self.limit > running:
            self._rest = min(4 * self._rest, _LONGEST_REST)
        self.limit = self.when_full = running
        self.was_seen_full = True
        # Ranks that filled up together should not all try together.
        self._step, self._readings_at_limit = 1, -random.randint(0, self._rest)

    def _raise(self, now: float) -> None:
        self.limit += self._step
        self._step, self._raised_at = min(2 * self._step, int(self.limit)), now
