"""Metrics that are read off the proxy's state at each scrape, and so leave with their members."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.lifecycle import State

# One value, or one for each tuple of the labels' values.
Values = float | Mapping[Any, float]


class OnScrape(Collector):
    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


def gauge(name: str, meaning: str, values: Values, labels: Sequence[str] = ()) -> Metric:
    return _filled(GaugeMetricFamily(f"lockstep_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Values, labels: Sequence[str] = ()) -> Metric:
    return _filled(CounterMetricFamily(f"lockstep_{name}", meaning, labels=labels), values)


def of_members(endpoints: Iterable[Endpoint]) -> Iterator[Metric]:
    members = {(e.role, member.name): (e, member) for e in endpoints for member in e.members}
    labels = ("role", "member")
    states = {(*key, e.lifecycle.state.value): 1 for key, (e, _) in members.items()}
    yield gauge("member_state", "1 for the state that it is in", states, (*labels, "state"))
    for kind, name, meaning, value in (
        (gauge, "up", "Whether it gets work", lambda e, m: e.lifecycle.state is State.UP),
        (gauge, "requests_in_flight", "Our open requests on it", lambda e, m: m.in_flight),
        (
            gauge,
            "context_tokens",
            "Tokens on its books",
            lambda e, m: sum(r.tokens for r in e.ranks_of(m)),
        ),
        (counter, "requests", "Requests sent to it", lambda e, m: m.requests),
        (counter, "timed_seconds", "Time spent on the timed units", lambda e, m: m.timing.seconds),
        (
            counter,
            "timed_units",
            "Prompts prefilled, or tokens streamed",
            lambda e, m: m.timing.units,
        ),
    ):
        yield kind(f"member_{name}", meaning, {k: value(*m) for k, m in members.items()}, labels)


def imbalance(groups: Mapping[str, Sequence[int]]) -> Metric:
    """By each group's name, the tokens on its ranks."""
    ratios = {}
    for name, tokens in groups.items():
        ratios[name,] = max(tokens) * len(tokens) / sum(tokens) if sum(tokens) else 1
    meaning = "Context tokens on the heaviest rank, over the mean"
    return gauge("imbalance_ratio", meaning, ratios, ["group"])


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(labels, float(value))
    return family
