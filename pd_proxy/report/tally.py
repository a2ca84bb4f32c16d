"""Joins the metrics of a door's workers, so that no counter ever goes down. No I/O.

1. Each worker number has one sheet. Only its present worker writes it, and its totals only grow.
2. A replacement carries on from the sheet that it finds.
3. A scrape adds up the latest sheets. So a worker that is slow or dead counts as it last did.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Set

from msgspec import Struct
from prometheus_client.core import Metric

# The names of the family and of the sample, and the labels.
Series = tuple[str, str, tuple[tuple[str, str], ...]]
Values = dict[Series, float]

# Every other gauge is the same at all siblings.
_GAUGES: dict[str, Callable[[list[float]], float]] = {
    "lockstep_requests_in_flight": sum,
    "lockstep_member_requests_in_flight": sum,
    "lockstep_queued_requests": sum,
    "lockstep_queued_prefill_seconds": sum,
    "lockstep_tenant_requests_in_flight": sum,
    "lockstep_tenant_queued_requests": sum,
    "lockstep_oldest_request_seconds": max,
    "lockstep_findings": max,
    "lockstep_door_findings": max,
    "lockstep_reload_failed": max,
    "process_virtual_memory_bytes": sum,
    "process_resident_memory_bytes": sum,
    "process_open_fds": sum,
    "process_max_fds": sum,
    "process_start_time_seconds": min,
}
# Each worker has a copy of the supervisor's count.
_COPIED = "lockstep_usage_log_dropped_lines"
_REPLACEMENTS = "lockstep_worker_replacements", "lockstep_worker_replacements_total", ()
# A series ends when what one of these names has gone.
_SUBJECTS = {"deployment", "member", "tenant", "key"}
_KEPT_FOR = 3600.0


class Sheet(Struct):
    """The metrics of one process, with the totals of those that it has replaced."""

    totals: Values
    gauges: Values


class Tally:
    """Keeps one worker's sheet."""

    def __init__(self, found: Sheet | None, metrics: Sequence[Metric], now: float) -> None:
        """Make it before the first request."""
        self._last = _totals(metrics)
        # What is not 0 yet has come from a ledger, and is already in the sheet that was found.
        before = found.totals if found else {}
        self._totals = before | {
            series: max(value, before.get(series, 0)) for series, value in self._last.items()
        }
        if found:
            self._totals[_REPLACEMENTS] = before.get(_REPLACEMENTS, 0) + 1
        self._needed_at = dict.fromkeys(self._totals, now)

    def sheet(self, metrics: Sequence[Metric], now: float) -> Sheet:
        for series, value in _totals(metrics).items():
            total, last = self._totals.get(series, 0), self._last.get(series, 0)
            # A member that comes back counts from 0 again.
            growth = value - last if value >= last else value
            self._totals[series] = max(total, value) if series[0] == _COPIED else total + growth
            self._last[series] = value
        subjects = _subjects(metrics)
        for series in list(self._totals):
            if _is_about(series, subjects):
                self._needed_at[series] = now
            elif self._needed_at[series] < now - _KEPT_FOR:
                del self._totals[series], self._needed_at[series]
                self._last.pop(series, None)
        return Sheet(dict(self._totals), _gauges(metrics))


def sheet_of(metrics: Sequence[Metric]) -> Sheet:
    """This is for a process that is never replaced."""
    return Sheet(_totals(metrics), _gauges(metrics))


def joined(
    own: Sequence[Metric], live: Sequence[Sheet], every: Sequence[Sheet]
) -> Iterator[Metric]:
    """`own` says which families there are. Only the sheets of live processes give gauges."""
    subjects = _subjects(own)
    parts: dict[str, dict[Series, list[float]]] = {family.name: {} for family in own}
    for values in (*(one.totals for one in every), *(one.gauges for one in live)):
        for series, value in values.items():
            if series[0] in parts and _is_about(series, subjects):
                parts[series[0]].setdefault(series, []).append(value)
    for family in own:
        if family.type == "gauge" and family.name not in _GAUGES:
            yield family
            continue
        join = max if family.name == _COPIED else _GAUGES.get(family.name, sum)
        whole = Metric(family.name, family.documentation, family.type)
        for (_, name, labels), values_of_one in parts[family.name].items():
            whole.add_sample(name, dict(labels), join(values_of_one))
        yield whole


def _totals(metrics: Iterable[Metric]) -> Values:
    return _values(one for one in metrics if one.type != "gauge")


def _gauges(metrics: Iterable[Metric]) -> Values:
    return _values(one for one in metrics if one.name in _GAUGES)


def _values(metrics: Iterable[Metric]) -> Values:
    return {
        (family.name, sample.name, tuple(sample.labels.items())): sample.value
        for family in metrics
        for sample in family.samples
    }


def _subjects(metrics: Iterable[Metric]) -> set[tuple[str, str]]:
    labels = (label for one in metrics for sample in one.samples for label in sample.labels.items())
    return {label for label in labels if label[0] in _SUBJECTS}


def _is_about(series: Series, subjects: Set[tuple[str, str]]) -> bool:
    return all(label in subjects for label in series[2] if label[0] in _SUBJECTS)
