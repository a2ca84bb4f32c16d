"""When a periodic probe is due. No I/O.

Processes that share their probes are on one machine, and so have one clock. Each probes at whole
multiples of a period, so that all ask at the same moment, and none needs an old answer.
"""

from typing import NamedTuple

# A process that is late by more than this does not take the answer that its siblings have had.
LONGEST_SHARED = 0.25
_TIMER_ERROR = 0.005


class Rhythm(NamedTuple):
    is_shared: bool

    def delay(self, period: float, now: float) -> float:
        return until_multiple(period, now) if self.is_shared else period

    def has_struck(self, period: float, since: float, now: float) -> bool:
        """Say whether the siblings are due for something that they do once in the period."""
        before, after = ((moment + _TIMER_ERROR) // period for moment in (since, now))
        return self.is_shared and before != after


def until_multiple(period: float, now: float) -> float:
    """Return the delay until the first multiple that is at least half a period away."""
    return 1.5 * period - (now + period / 2) % period


def recently(period: float, now: float) -> float:
    """Return the earliest time at which a sibling may have begun the probe that is due now."""
    return now - min(LONGEST_SHARED, period / 2)
