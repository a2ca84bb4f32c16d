"""Counting faults that may come in floods, without flooding the log."""

import logging
import math
from collections.abc import Iterable, Sequence

from registry import clock

_LOG_INTERVAL = 10.0


class ThrottledCounter:
    """Counts every fault by its kind, and logs each kind at most once in 10 s."""

    def __init__(self, log: logging.Logger, *kinds: str) -> None:
        self.counts = dict.fromkeys(kinds, 0)
        self._log = log
        self._logged_at = dict.fromkeys(kinds, -math.inf)

    def add(self, kind: str, message: str) -> None:
        self.counts[kind] += 1
        now = clock.now()
        if now - self._logged_at[kind] >= _LOG_INTERVAL:
            self._logged_at[kind] = now
            self._log.warning("%s (%d so far)", message, self.counts[kind])


def total(counters: Sequence[ThrottledCounter], kinds: Iterable[str]) -> dict[str, int]:
    return {kind: sum(counter.counts.get(kind, 0) for counter in counters) for kind in kinds}
