"""Turning samples into Markdown tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence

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
        """Taken round by round, so that both sides saw the same machine."""
        pairs = zip(self.values[name], other.values[name], strict=True)
        return spread([ours / theirs for ours, theirs in pairs], 2)


def spread(values: Sequence[float], digits: int) -> str:
    middle, low, high = statistics.median(values), min(values), max(values)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def percentile(values: Sequence[float], rank: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[rank - 1]


def added(values: Sequence[float], baseline: Sequence[float]) -> str:
    return " / ".join(f"{percentile(values, p) - percentile(baseline, p):.2f}" for p in (50, 99))


def print_table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [head, ["---"] * len(head), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)
