"""Turning samples into Markdown tables."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from benchmarks.relay.client import Timings
from benchmarks.relay.loads import PerProgram


class Rounds:
    """One figure per program and round."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, figures: PerProgram) -> None:
        for name, value in figures.items():
            self.values[name].append(value)

    def cell(self, name: str, digits: int = 1) -> str:
        return spread(self.values[name], digits)

    def ratio(self, name: str, other: "Rounds") -> str:
        """Divide round by round, so that both figures come from the same machine conditions."""
        pairs = zip(self.values[name], other.values[name], strict=True)
        return spread([ours / theirs for ours, theirs in pairs], 2)


class TimedRounds:
    """One set of timings per subject and round."""

    def __init__(self) -> None:
        self.rounds: dict[str, list[Timings]] = defaultdict(list)

    def new(self, name: str) -> Timings:
        self.rounds[name].append(timings := Timings())
        return timings

    def added(self, name: str, baseline: str, pick: Callable[[Timings], list[float]]) -> str:
        """The p50 and p99 over all rounds, minus the baseline's p50 and p99."""
        ours, base = ([ms for t in self.rounds[n] for ms in pick(t)] for n in (name, baseline))
        return " / ".join(f"{percentile(ours, p) - percentile(base, p):.1f}" for p in (50, 99))

    def added_first_token_by_round(self, name: str, baseline: str) -> str:
        added = [
            statistics.median(ours.first_token) - statistics.median(base.first_token)
            for ours, base in zip(self.rounds[name], self.rounds[baseline], strict=True)
        ]
        return f"{min(added):.1f} to {max(added):.1f}"


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    if len(values) == 1:
        return f"{middle:.{digits}f}"
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


def print_table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [head, ["---"] * len(head), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
