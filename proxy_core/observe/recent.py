"""Recent rates and latencies, so that /status and the live page need no Prometheus. No I/O."""

import math
import statistics
from collections import deque
from typing import NamedTuple

import msgspec

from proxy_core.status import PastFigures, Percentiles, Phases, Recent

WINDOW = 10.0
_MOST_SAMPLES, _MOST_OF_A_TENANT = 2048, 512
# Two minutes, which is what the page's charts show.
_HISTORY_INTERVAL, _HISTORY_LENGTH = 2.0, 60


class Totals(NamedTuple):
    """The proxy's counters at one moment, and the event loop's lag at that moment."""

    at: float
    requests: int
    errors: int
    tokens: int
    loop_lag: float


class Sample(msgspec.Struct, frozen=True, gc=False):
    """The latencies of one finished stream, in seconds."""

    at: float
    first_token: float
    per_token: float | None
    phases: dict[str, float]


class RecentWindow:
    """Keeps the totals and samples of the last 10 s, and summarises them for /status."""

    def __init__(self) -> None:
        self._totals: deque[Totals] = deque()
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def note_totals(self, totals: Totals) -> None:
        self._totals.append(totals)
        while self._totals[0].at < totals.at - WINDOW:
            self._totals.popleft()

    def note(self, sample: Sample) -> None:
        self._samples.append(sample)

    def summary(self, now: Totals) -> Recent:
        then = self._totals[0] if self._totals else now
        seconds = max(1.0, now.at - then.at)
        samples = [sample for sample in self._samples if sample.at >= now.at - WINDOW]
        phases = [sample.phases for sample in samples if sample.phases]
        return Recent(
            requests_per_second=round((now.requests - then.requests) / seconds, 2),
            errors_per_second=round((now.errors - then.errors) / seconds, 2),
            tokens_per_second=round((now.tokens - then.tokens) / seconds, 1),
            first_token_ms=_percentiles([sample.first_token for sample in samples]),
            per_token_ms=_percentiles([sample.per_token for sample in samples]),
            phases_ms=_means(phases) if phases else None,
            loop_lag_ms=_ms(max((totals.loop_lag for totals in self._totals), default=0)),
        )


class FirstTokens:
    """One tenant's latest times to first token. A busier tenant cannot push them out."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_OF_A_TENANT)

    def note(self, at: float, seconds: float) -> None:
        self._samples.append((at, seconds))

    def percentiles(self, now: float) -> Percentiles | None:
        return _percentiles([seconds for at, seconds in self._samples if at >= now - WINDOW])


class ChartData:
    """Keeps a window's summary every two seconds, for a page that has only just been opened."""

    def __init__(self, window: RecentWindow) -> None:
        self._window = window
        self._kept: deque[tuple[float, Recent]] = deque(maxlen=_HISTORY_LENGTH)

    def note(self, now: Totals) -> None:
        if not self._kept or now.at - self._kept[-1][0] >= _HISTORY_INTERVAL:
            self._kept.append((now.at, self._window.summary(now)))

    def figures(self, now: float) -> list[PastFigures]:
        return [
            PastFigures(
                seconds_ago=round(now - at, 1),
                requests_per_second=then.requests_per_second,
                tokens_per_second=then.tokens_per_second,
                first_token_ms=then.first_token_ms,
                per_token_ms=then.per_token_ms,
            )
            for at, then in self._kept
        ]


def _percentiles(values: list[float | None]) -> Percentiles | None:
    if not (known := sorted(value for value in values if value is not None)):
        return None
    p50, p99 = (_ms(known[math.ceil(share * len(known) / 100) - 1]) for share in (50, 99))
    return Percentiles(p50, p99)


def _means(phases: list[dict[str, float]]) -> Phases:
    names = "queue", "prefill", "hand_off"
    return Phases(**{name: _ms(statistics.fmean(one[name] for one in phases)) for name in names})


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
