"""Prometheus histograms that are cheap to add to. The library's own walks its buckets and locks."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString


class Histogram:
    """One series. Only one thread may add to it."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Iterable[float]) -> None:
        self._bounds = [*map(float, bounds), math.inf]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, label_values: Sequence[str]) -> None:
        names, totals = map(floatToGoString, self._bounds), itertools.accumulate(self._counts)
        family.add_metric(label_values, list(zip(names, totals, strict=True)), self._sum)


def as_metric(name: str, meaning: str, label: str, series: Mapping[str, Histogram]) -> Metric:
    """`series` maps each value of the label to its histogram. With no label, there is one."""
    family = HistogramMetricFamily(name, meaning, labels=[label] if label else [])
    for value, histogram in series.items():
        histogram.add_to(family, [value] if label else [])
    return family
