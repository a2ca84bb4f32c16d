"""Counting faults that may come in floods, without flooding the log."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence

from registry import clock

_LOG_INTERVAL = 10.0


class ThrottledCounter:
    """Counts every fault by its kind, and logs each kind at most once in 10 s."""

    def __init__(self, log: logging.Logger, *kinds: str) -> None:
        self.counts = dict.fromkeys(kinds, 0)
        self._log = log
        self.logged_at = dict.fromkeys(kinds, -math.inf)  # at most 10 s before the latest fault

    def add(self, kind: str, message: str) -> None:
        self.counts[kind] += 1
        now = clock.now()
        if now - self.logged_at[kind] >= _LOG_INTERVAL:
            self.logged_at[kind] = now
            self._log.warning("%s (%d so far)", message, self.counts[kind])

    def note_counts(self, counts: Mapping[str, int]) -> None:
        """Another process does the counting and the logging."""
        self.counts.update(counts)


def total(counters: Sequence[ThrottledCounter], kinds: Iterable[str]) -> dict[str, int]:
    return {kind: sum(counter.counts.get(kind, 0) for counter in counters) for kind in kinds}
