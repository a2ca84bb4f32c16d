"""A replay's results, as tables and as JSON."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from lockstep_cli.operate.text import counted
from lockstep_cli.replay.cluster import Cluster, Traffic
from lockstep_cli.replay.outcome import Outcome, percentile
from lockstep_cli.replay.prefill import PrefillOutcome
from lockstep_cli.replay.sizing import Search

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
    "mean_first_token_s": ("Mean first token, s", ".2f"),
    "p99_first_token_s": ("p99", ".2f"),
    "mean_turn_s": ("Mean turn, s", ".1f"),
    "kv_moved_share": ("KV moved", ".0%"),
    "local_prefill_share": ("Local", ".0%"),
}


@dataclass
class Report:
    """The inputs of a replay and each policy's outcome, which it shows as tables or JSON."""

    traffic: Traffic
    cluster: Cluster
    # A replay fills in the first three of these, or `sessions`, or `search`.
    decode: dict[str, Outcome] = field(default_factory=dict)
    prefill: dict[str, PrefillOutcome] = field(default_factory=dict)
    pooled_hit_rate: float | None = None
    sessions: dict[str, Outcome] = field(default_factory=dict)
    search: Search | None = None

    def as_json(self) -> dict[str, Any]:
        traffic = self.traffic
        fields: dict[str, Any] = {"simulated": True, "requests": traffic.requests}
        if traffic.agents:
            fields |= {"agents": traffic.agents, "conversations": len(traffic.conversations)}
        else:
            fields["seconds"] = traffic.conversations[0][-1].request.arrival
        fields["front_doors"] = self.cluster.front_doors
        if self.search:
            return fields | {"sizing": _sizing_json(self.search)}
        if self.sessions:
            return fields | {"sessions": self._session_figures()}
        return fields | {
            "decode": self._decode_figures(),
            "prefill": self._prefill_figures(),
            "pooled_hit_rate": self.pooled_hit_rate,
        }

    def print_tables(self) -> None:
        decoders, prefillers, traffic = self.cluster.decoders, self.cluster.prefillers, self.traffic
        console = Console(highlight=False, markup=False)
        if traffic.agents:
            count = len(traffic.conversations)
            sent = f"{counted(count, 'conversation')}, {min(count, traffic.agents):,} at once"
        else:
            sent = f"{traffic.conversations[0][-1].request.arrival:,.1f} s"
        if self.cluster.front_doors > 1:
            sent += f", through {self.cluster.front_doors} front doors"
        console.print(
            "These figures are simulated: no engine ran.\n"
            f"{traffic.requests:,} requests in {sent}.\n"
        )
        if self.search:
            _print_sizing(console, self.search)
            return
        of_decoders = (
            f"Decode: {decoders.groups} x {decoders.ranks} ranks.\nA step costs "
            f"{decoders.step_time * 1e3:g} ms + {decoders.time_per_token * 1e6:g} us per token "
            "on the heaviest rank."
        )
        of_prefillers = (
            f"Prefill: {prefillers.count} x {prefillers.cache_tokens:,} tokens of cache."
        )
        if self.sessions:
            console.print(
                f"{of_prefillers}\n{of_decoders}", _table("Policy", self._session_figures())
            )
            return
        console.print(of_decoders, _table("--decode-policy", self._decode_figures()))
        if self.pooled_hit_rate is None:
            console.print("The trace has no hash_ids, so prefill policies are not compared.")
            return
        console.print(
            f"{of_prefillers}\n"
            f"One pooled cache would hit {self.pooled_hit_rate:.1%} of prompt tokens.",
            _table("--prefill-policy", self._prefill_figures()),
        )

    def _session_figures(self) -> _Figures:
        return {
            name: {
                "mean_first_token_s": statistics.fmean(outcome.first_tokens),
                "p99_first_token_s": percentile(outcome.first_tokens, 99),
                "mean_tpot_ms": 1e3 * outcome.mean_tpot,
                "mean_turn_s": statistics.fmean(outcome.turns),
                "hit_rate": outcome.hit_rate,
                "kv_moved_share": outcome.moved_tokens / max(1, outcome.prompt_tokens),
                "local_prefill_share": outcome.local_prefills / len(outcome.turns),
            }
            for name, outcome in self.sessions.items()
        }

    def _decode_figures(self) -> _Figures:
        return {
            name: {
                "mean_tpot_ms": 1e3 * outcome.mean_tpot,
                "p99_tpot_ms": 1e3 * percentile(outcome.tpots, 99),
                "barrier_idle_share": outcome.idle_share,
                "p99_wait_s": percentile(outcome.waits, 99),
            }
            for name, outcome in self.decode.items()
        }

    def _prefill_figures(self) -> _Figures:
        return {
            name: {
                "hit_rate": outcome.hit_rate,
                "most_work": outcome.most_work,
                "p99_prefill_s": percentile(outcome.times, 99),
            }
            for name, outcome in self.prefill.items()
        }


def _sizing_json(search: Search) -> dict[str, Any]:
    tried = [
        size._asdict()
        | {"first_token_s": times.first_token, "tpot_ms": 1e3 * times.tpot}
        | {"meets_targets": search.meets(size)}
        for size, times in sorted(search.tried.items())
    ]
    fewest = search.fewest._asdict() if search.fewest else None
    percent = search.targets.percentile
    return {"policy": search.policy, "percentile": percent, "fewest": fewest, "tried": tried}


def _print_sizing(console: Console, search: Search) -> None:
    which = f"p{search.targets.percentile:g}" if search.targets.percentile else "Mean"
    headings = f"{which} first token, s", f"{which} ms per token", "Meets the targets"
    table = Table("Prefillers", f"Groups of {search.ranks}", *headings, box=box.SIMPLE)
    for size, times in sorted(search.tried.items()):
        figures = f"{times.first_token:.2f}", f"{1e3 * times.tpot:.1f}"
        table.add_row(*map(str, size), *figures, "yes" if search.meets(size) else "no")
    console.print(f"The sizes that were tried, with {search.policy}:", table)
    if best := search.fewest:
        console.print(f"The fewest engines: --prefillers {best.prefillers} --groups {best.groups}")


def _table(flag: str, figures: _Figures) -> Table:
    table, keys = Table(box=box.SIMPLE, collapse_padding=True), list(next(iter(figures.values())))
    table.add_column(flag, no_wrap=True)
    for key in keys:
        table.add_column(_COLUMNS[key][0], justify="right")
    for name, row in figures.items():
        table.add_row(name, *(format(row[key], _COLUMNS[key][1]) for key in keys))
    return table
