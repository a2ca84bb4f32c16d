"""Drawing a replay's results. matplotlib is optional."""

import importlib.util
from pathlib import Path

from lockstep_cli.replay.report import Report, p99
from proxy_core.errors import StartupError, describe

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

    panels = 2 if report.prefill else 1
    figure = Figure(figsize=(5.5 * panels, 4), layout="constrained")
    figure.suptitle(f"Simulated: {len(report.requests):,} requests")
    axes = figure.add_subplot(1, panels, 1)
    for name, outcome in report.decode.items():
        times = outcome.tpots[:: len(outcome.tpots) // _POINTS + 1]
        shares = [100 * (number + 1) / len(times) for number in range(len(times))]
        label = f"{name}: mean {1e3 * outcome.mean_tpot:.1f}, p99 {1e3 * p99(outcome.tpots):.1f}"
        axes.plot([1e3 * time for time in times], shares, label=label)
    axes.set(title="Decode", xlabel="ms per output token", ylabel="% of requests at least as fast")
    axes.legend(loc="lower right")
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
