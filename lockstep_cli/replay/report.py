"""A replay's results, as tables and as JSON."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lockstep_cli.replay.decode import DecodeOutcome, Decoders
from lockstep_cli.replay.prefill import Prefillers, PrefillOutcome
from lockstep_cli.replay.trace import Request

_Figures = dict[str, dict[str, float]]
# The column heading and number format that the tables use for each key of the JSON.
_COLUMNS = {
    "mean_tpot_ms": ("Mean ms per token", ".1f"),
    "p99_tpot_ms": ("p99", ".1f"),
    "barrier_idle_share": ("Idle at barrier", ".0%"),
    "p99_wait_s": ("p99 wait, s", ".2f"),
    "hit_rate": ("Hit rate", ".1%"),
    "most_work": ("Most work over mean", ".2f"),
    "p99_prefill_s": ("p99 time, s", ".2f"),
}


@dataclass
class Report:
    """The inputs of a replay and each policy's outcome, which it shows as tables or JSON."""

    requests: Sequence[Request]
    decoders: Decoders
    prefillers: Prefillers
    decode: dict[str, DecodeOutcome] = field(default_factory=dict)
    prefill: dict[str, PrefillOutcome] = field(default_factory=dict)
    pooled_hit_rate: float | None = None

    def as_json(self) -> dict[str, Any]:
        return {
            "simulated": True,
            "requests": len(self.requests),
            "seconds": self.requests[-1].arrival,
            "decode": self._decode_figures(),
            "prefill": self._prefill_figures(),
            "pooled_hit_rate": self.pooled_hit_rate,
        }

    def print_tables(self) -> None:
        decoders, prefillers = self.decoders, self.prefillers
        console = Console(highlight=False, markup=False)
        console.print(
            "These figures are simulated: no engine ran.\n"
            f"{len(self.requests):,} requests in {self.requests[-1].arrival:,.1f} s.\n\n"
            f"Decode: {decoders.groups} x {decoders.ranks} ranks.\nA step costs "
            f"{decoders.step_time * 1e3:g} ms + {decoders.time_per_token * 1e6:g} us per token "
            "on the heaviest rank.",
            _table("--decode-policy", self._decode_figures()),
        )
        if self.pooled_hit_rate is None:
            console.print("The trace has no hash_ids, so prefill policies are not compared.")
            return
        console.print(
            f"Prefill: {prefillers.count} x {prefillers.cache_blocks:,} blocks of cache.\n"
            f"One pooled cache would hit {self.pooled_hit_rate:.1%} of prompt tokens.",
            _table("--prefill-policy", self._prefill_figures()),
        )

    def _decode_figures(self) -> _Figures:
        return {
            name: {
                "mean_tpot_ms": 1e3 * outcome.mean_tpot,
                "p99_tpot_ms": 1e3 * p99(outcome.tpots),
                "barrier_idle_share": outcome.idle_share,
                "p99_wait_s": p99(outcome.waits),
            }
            for name, outcome in self.decode.items()
        }

    def _prefill_figures(self) -> _Figures:
        return {
            name: {
                "hit_rate": outcome.hit_rate,
                "most_work": outcome.most_work,
                "p99_prefill_s": p99(outcome.times),
            }
            for name, outcome in self.prefill.items()
        }


def p99(rising: Sequence[float]) -> float:
    """The 99th percentile of values that are already sorted."""
    return rising[math.ceil(0.99 * len(rising)) - 1]


def _table(flag: str, figures: _Figures) -> Table:
    table, keys = Table(flag, box=box.SIMPLE), list(next(iter(figures.values())))
    for key in keys:
        table.add_column(_COLUMNS[key][0], justify="right")
    for name, row in figures.items():
        table.add_row(name, *(format(row[key], _COLUMNS[key][1]) for key in keys))
    return table
