"""The last seconds' traffic, for those who have no Prometheus at hand. No I/O."""

import math
import statistics
from collections import deque
from typing import Any, NamedTuple

WINDOW = 10.0
_MOST_SAMPLES = 2048


class Totals(NamedTuple):
    at: float
    requests: int
    errors: int
    tokens: int
    loop_lag: float


class Sample(NamedTuple):
    at: float
    first_token: float | None
    per_token: float | None
    phases: dict[str, float]


class Recent:
    def __init__(self) -> None:
        self._totals: deque[Totals] = deque()
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def note_totals(self, totals: Totals) -> None:
        self._totals.append(totals)
        while self._totals[0].at < totals.at - WINDOW:
            self._totals.popleft()

    def note(self, sample: Sample) -> None:
        self._samples.append(sample)

    def summary(self, now: Totals) -> dict[str, Any]:
        then = self._totals[0] if self._totals else now
        seconds = max(1.0, now.at - then.at)
        samples = [sample for sample in self._samples if sample.at >= now.at - WINDOW]
        phases = [sample.phases for sample in samples if sample.phases]
        return {
            "requests_per_second": round((now.requests - then.requests) / seconds, 2),
            "errors_per_second": round((now.errors - then.errors) / seconds, 2),
            "tokens_per_second": round((now.tokens - then.tokens) / seconds, 1),
            "first_token_ms": _percentiles([sample.first_token for sample in samples]),
            "per_token_ms": _percentiles([sample.per_token for sample in samples]),
            "phases_ms": _means(phases) if phases else None,
            "loop_lag_ms": _ms(max((totals.loop_lag for totals in self._totals), default=0)),
        }


def _percentiles(values: list[float | None]) -> dict[str, float] | None:
    if not (known := sorted(value for value in values if value is not None)):
        return None
    return {f"p{share}": _ms(known[math.ceil(share * len(known) / 100) - 1]) for share in (50, 99)}


def _means(phases: list[dict[str, float]]) -> dict[str, float]:
    return {name: _ms(statistics.fmean(one[name] for one in phases)) for name in phases[0]}


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
