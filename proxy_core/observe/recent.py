"""Recent rates and latencies, so that /status and the live page need no Prometheus. No I/O."""

import bisect
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from proxy_core.status import PastFigures, Percentiles, Phases, Recent

WINDOW = 10.0
_MOST_SAMPLES, _MOST_OF_A_TENANT = 2048, 512
# Two minutes, which is what the page's charts show.
_HISTORY_INTERVAL, _HISTORY_LENGTH = 2.0, 60
# More latencies than this are rounded to so many bits, which moves each by 1.6% at most.
_MOST_EXACT, _BITS = 128, 6
_PHASES = "queue", "prefill", "hand_off"

# How many streams had each latency, in tenths of a millisecond. Unlike percentiles, these add up.
Spread = dict[int, int]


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


class Figures(msgspec.Struct, array_like=True):
    """One process's last 10 s, in a form that can be added to another's."""

    requests: float  # these three are per second
    errors: float
    tokens: float
    first_token: Spread
    per_token: Spread
    with_phases: int  # the number of streams over which the next has been summed
    phases: dict[str, float]
    loop_lag: float


# Each entry has its age in seconds. The oldest is first.
Past = list[tuple[float, Figures]]


class RecentWindow:
    """Keeps the totals and samples of the last 10 s."""

    def __init__(self) -> None:
        self._totals: deque[Totals] = deque()
        self._samples: deque[Sample] = deque(maxlen=_MOST_SAMPLES)

    def note_totals(self, totals: Totals) -> None:
        self._totals.append(totals)
        while self._totals[0].at < totals.at - WINDOW:
            self._totals.popleft()

    def note(self, sample: Sample) -> None:
        self._samples.append(sample)

    def figures(self, now: Totals) -> Figures:
        then = self._totals[0] if self._totals else now
        seconds = max(1.0, now.at - then.at)
        samples = [sample for sample in self._samples if sample.at >= now.at - WINDOW]
        weight = _weight(now.at - samples[0].at) if len(samples) == _MOST_SAMPLES else 1
        phases = [sample.phases for sample in samples if sample.phases]
        return Figures(
            requests=(now.requests - then.requests) / seconds,
            errors=(now.errors - then.errors) / seconds,
            tokens=(now.tokens - then.tokens) / seconds,
            first_token=_spread([sample.first_token for sample in samples], weight),
            per_token=_spread([sample.per_token for sample in samples], weight),
            with_phases=len(phases) * weight,
            phases={name: weight * sum(one[name] for one in phases) for name in _PHASES},
            loop_lag=max((totals.loop_lag for totals in self._totals), default=0),
        )


class FirstTokens:
    """One tenant's latest times to first token. A busier tenant cannot push them out."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, float]] = deque(maxlen=_MOST_OF_A_TENANT)

    def note(self, at: float, seconds: float) -> None:
        self._samples.append((at, seconds))

    def spread(self, now: float) -> Spread:
        times = [seconds for at, seconds in self._samples if at >= now - WINDOW]
        is_cut = len(times) == _MOST_OF_A_TENANT
        return _spread(times, _weight(now - self._samples[0][0]) if is_cut else 1)


class ChartData:
    """Keeps a window's figures every two seconds, for a page that has only just been opened."""

    def __init__(self, window: RecentWindow) -> None:
        self._window = window
        self._kept: deque[tuple[float, Figures]] = deque(maxlen=_HISTORY_LENGTH)

    def note(self, now: Totals) -> None:
        if not self._kept or now.at - self._kept[-1][0] >= _HISTORY_INTERVAL:
            self._kept.append((now.at, self._window.figures(now)))

    def past(self, now: float) -> Past:
        return [(now - at, then) for at, then in self._kept]


def summary(figures: Sequence[Figures]) -> Recent:
    """Add up the figures of any number of processes."""
    phases = None
    if count := sum(one.with_phases for one in figures):
        means = {name: sum(one.phases[name] for one in figures) / count for name in _PHASES}
        phases = Phases(**{name: _ms(seconds) for name, seconds in means.items()})
    return Recent(
        requests_per_second=round(sum(one.requests for one in figures), 2),
        errors_per_second=round(sum(one.errors for one in figures), 2),
        tokens_per_second=round(sum(one.tokens for one in figures), 1),
        first_token_ms=percentiles(one.first_token for one in figures),
        per_token_ms=percentiles(one.per_token for one in figures),
        phases_ms=phases,
        loop_lag_ms=_ms(max((one.loop_lag for one in figures), default=0)),
    )


def history(pasts: Sequence[Past]) -> list[PastFigures]:
    """Add up the pasts of one process or more, at the moments of the longest."""
    entries = []
    for age, _ in max(pasts, key=len):
        nearest = (min(past, key=lambda it: abs(it[0] - age)) for past in pasts if past)
        then = summary([one for its_age, one in nearest if abs(its_age - age) <= _HISTORY_INTERVAL])
        rates = then.requests_per_second, then.tokens_per_second
        entries.append(PastFigures(round(age, 1), *rates, then.first_token_ms, then.per_token_ms))
    return entries


def percentiles(spreads: Iterable[Spread]) -> Percentiles | None:
    counts = Counter[int]()
    for spread in spreads:
        counts.update(spread)
    if not (values := sorted(counts)):
        return None
    up_to = list(itertools.accumulate(counts[value] for value in values))
    ranks = (math.ceil(share * up_to[-1] / 100) for share in (50, 99))
    return Percentiles(*(values[bisect.bisect_left(up_to, rank)] / 10 for rank in ranks))


def _weight(seconds_covered: float) -> int:
    """Once a busy process has dropped the window's older samples, the others stand for them."""
    return round(WINDOW / max(seconds_covered, 0.01))


def _spread(times: Iterable[float | None], weight: int) -> Spread:
    values = [round(10_000 * seconds) for seconds in times if seconds is not None]
    counts = Counter(map(_rounded, values) if len(values) > _MOST_EXACT else values)
    return {value: count * weight for value, count in counts.items()}


def _rounded(value: int) -> int:
    step = 1 << max(0, value.bit_length() - _BITS)
    return (value + step // 2) // step * step


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 1)
