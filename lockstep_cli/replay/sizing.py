"""Searching for the fewest engines that meet a first-token time and a per-token time.

The search takes it that more engines are never slower. That holds only roughly, so a size that it
has not tried may be a little smaller.
"""

import bisect
import statistics
from collections.abc import Callable
from typing import NamedTuple

from lockstep_cli.replay.outcome import Outcome, percentile

_MOST_DOUBLINGS = 7
# If twice the engines are not this much closer to the targets, more of them will not get there.
_LEAST_GAIN = 0.98


class Size(NamedTuple):
    prefillers: int
    groups: int


class Times(NamedTuple):
    first_token: float
    tpot: float


class Targets(NamedTuple):
    first_token: float
    tpot: float
    percentile: float | None  # or else the mean counts

    def times_of(self, outcome: Outcome) -> Times:
        if not (percent := self.percentile):
            return Times(statistics.fmean(outcome.first_tokens), outcome.mean_tpot)
        return Times(percentile(outcome.first_tokens, percent), percentile(outcome.tpots, percent))


class Search:
    """A prefiller and a decode rank each count as one engine."""

    def __init__(
        self, targets: Targets, policy: str, ranks: int, play: Callable[[Size], Outcome]
    ) -> None:
        self.targets, self.policy, self.ranks = targets, policy, ranks
        self.tried: dict[Size, Times] = {}
        self._play = play

    @property
    def fewest(self) -> Size | None:
        return min(filter(self.meets, self.tried), key=self._engines, default=None)

    def meets(self, size: Size) -> bool:
        return self._excess(size) <= 1

    def run(self, start: Size) -> None:
        size = self._large_enough(start)
        while size:
            prefillers, groups = self._shrunk(size)
            # A group can stand in for prefillers, since it has caches too, and the other way round.
            trades = (
                Size(prefillers + self.ranks - 1, groups - 1),
                Size(prefillers - self.ranks - 1, groups + 1),
            )
            size = next((one for one in trades if min(one) > 0 and self.meets(one)), None)

    def _large_enough(self, size: Size) -> Size | None:
        for _ in range(_MOST_DOUBLINGS):
            if self.meets(size):
                return size
            smaller, size = size, Size(2 * size.prefillers, 2 * size.groups)
            if self._excess(size) > max(1, _LEAST_GAIN * self._excess(smaller)):
                return None
        return size if self.meets(size) else None

    def _shrunk(self, size: Size) -> Size:
        groups = _least(size.groups, lambda count: self.meets(Size(size.prefillers, count)))
        return Size(_least(size.prefillers, lambda count: self.meets(Size(count, groups))), groups)

    def _excess(self, size: Size) -> float:
        """Return the worse of the two times, as a ratio to its target."""
        if size not in self.tried:
            self.tried[size] = self.targets.times_of(self._play(size))
        times, targets = self.tried[size], self.targets
        return max(times.first_token / targets.first_token, times.tpot / targets.tpot)

    def _engines(self, size: Size) -> int:
        return size.prefillers + size.groups * self.ranks


def _least(enough: int, is_enough: Callable[[int], bool]) -> int:
    return 1 + bisect.bisect_left(range(1, enough), True, key=is_enough)
