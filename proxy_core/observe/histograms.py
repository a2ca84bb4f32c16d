"""Histograms that every request adds to. No I/O.

The library's own takes a lock and walks the buckets, which costs a request several percent of its
CPU. These belong to the event loop, so they need no lock.
"""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class Times:
    """One series, in seconds."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [*map(float, bounds), math.inf]
        self._counts = [0] * len(self._bounds)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, seconds)] += 1
        self.sum += seconds

    def buckets(self) -> list[tuple[str, float]]:
        bounds = map(floatToGoString, self._bounds)
        return list(zip(bounds, itertools.accumulate(self._counts), strict=True))


def histogram(name: str, meaning: str, series: Mapping[str, Times], label: str = "") -> Metric:
    """`series` has each one under its value of the label, if there is a label."""
    labels = [label] if label else []
    family = HistogramMetricFamily(f"lockstep_{name}_seconds", meaning, labels=labels)
    for value, times in series.items():
        family.add_metric([value] if label else [], times.buckets(), times.sum)
    return family
