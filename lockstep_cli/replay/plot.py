"""Drawing a replay's results. matplotlib is optional."""

import importlib.util
import statistics
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep_cli.replay.outcome import percentile
from lockstep_cli.replay.report import Report
from proxy_core.errors import StartupError, describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FORMATS = (".png", ".svg", ".pdf")
_POINTS = 500


def check(path: Path) -> None:
    """Fail now if the plot cannot be drawn, rather than at the end of a long replay."""
    if not importlib.util.find_spec("matplotlib"):
        raise StartupError("--plot needs matplotlib: pip install matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise StartupError(f"--plot: {path} does not end in {' or '.join(_FORMATS)}")
    if not path.parent.is_dir():
        raise StartupError(f"--plot: there is no directory {path.parent}")


def draw(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    panels = 2 if report.prefill or report.sessions else 1
    figure = Figure(figsize=(5.5 * panels, 4), layout="constrained")
    figure.suptitle(f"Simulated: {report.traffic.requests:,} requests")
    axes = figure.add_subplot(1, panels, 1)
    for name, outcome in (report.decode or report.sessions).items():
        _curve(axes, name, [1e3 * one for one in outcome.tpots], 1e3 * outcome.mean_tpot)
    axes.set(title="Decode", xlabel="ms per output token")
    if report.sessions:
        axes = figure.add_subplot(1, panels, 2)
        for name, outcome in report.sessions.items():
            _curve(axes, name, outcome.first_tokens, statistics.fmean(outcome.first_tokens))
        axes.set(title="First token", xlabel="seconds", xscale="log")
    if report.pooled_hit_rate is not None:
        axes = figure.add_subplot(1, panels, 2)
        rates = [100 * outcome.hit_rate for outcome in report.prefill.values()]
        axes.bar_label(
            axes.bar(list(report.prefill), rates), fmt="%.1f", label_type="center", color="white"
        )
        axes.axhline(100 * report.pooled_hit_rate, color="gray", ls="--", label="one pooled cache")
        axes.set(title="Prefill", ylabel="% of prompt tokens cached")
        axes.margins(y=0.2)
        axes.legend(loc="upper left")
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise StartupError(f"cannot write {path}: {describe(error)}") from None


def _curve(axes: "Axes", name: str, values: list[float], mean: float) -> None:
    points = sorted(values)[:: len(values) // _POINTS + 1]
    shares = [100 * (number + 1) / len(points) for number in range(len(points))]
    axes.plot(points, shares, label=f"{name}: mean {mean:.3g}, p99 {percentile(values, 99):.3g}")
    axes.set(ylabel="% of requests at least as fast")
    axes.legend(loc="lower right")
