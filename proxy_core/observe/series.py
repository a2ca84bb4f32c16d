"""Metrics that are computed at each scrape, so a member's series disappear when it leaves."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.status import MemberStatus, Status

# A single value, or a mapping from each tuple of label values to the value of that series.
Values = float | Mapping[Any, float]

DEFAULT_DEPLOYMENT = "default"
_MEMBER_LABELS = ("deployment", "role", "member")


class OnScrape(Collector):
    """A Prometheus collector that calls a function for its metrics at each scrape."""

    def __init__(self, read: Callable[[], Iterable[Metric]]) -> None:
        self._read = read

    def collect(self) -> Iterable[Metric]:
        return self._read()


def gauge(name: str, meaning: str, values: Values, labels: Sequence[str] = ()) -> Metric:
    return _filled(GaugeMetricFamily(f"lockstep_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Values, labels: Sequence[str] = ()) -> Metric:
    return _filled(CounterMetricFamily(f"lockstep_{name}", meaning, labels=labels), values)


def label_of(name: str) -> str:
    """Return the label for a name or an address in /status. Labels leave out the scheme."""
    return name.removeprefix("https://")


def deployment_label(name: str) -> str:
    """The deployment `default` has no label, so a proxy without a config file has none at all."""
    return "" if name == DEFAULT_DEPLOYMENT else name


def of_any_proxy(
    status: Status, output_tokens: int, endpoints: Iterable[Endpoint]
) -> Iterator[Metric]:
    """Return the metrics that both proxies have. The last two arguments give what /status lacks."""
    yield gauge("serving", "1 if the proxy can serve requests, otherwise 0", status.serving)
    yield gauge("requests_in_flight", "Requests that are open at this proxy", status.in_flight)
    yield counter("output_tokens", "Output tokens that the proxy has relayed", output_tokens)
    uses = {(key.tenant, key.label): key.requests for key in status.keys}
    meaning = "Requests that have come with one of the clients' keys"
    yield counter("key_requests", meaning, uses, ["tenant", "key"])
    yield from _of_members(status.members)
    yield from _of_timings(endpoints)


def imbalance(groups: Mapping[tuple[str, str], Sequence[int]]) -> Metric:
    """`groups` has the context tokens on each rank, by the deployment's label and the DP group."""
    ratios = {}
    for labels, tokens in groups.items():
        ratios[labels] = max(tokens) * len(tokens) / sum(tokens) if sum(tokens) else 1
    meaning = "Context tokens on the DP group's busiest rank, divided by the mean of its ranks"
    return gauge("imbalance_ratio", meaning, ratios, ["deployment", "group"])


def _of_members(members: list[MemberStatus]) -> Iterator[Metric]:
    by_labels = {
        (deployment_label(member.deployment or ""), member.role, label_of(member.name)): member
        for member in members
    }

    def each(read: Callable[[MemberStatus], float]) -> Values:
        return {labels: read(member) for labels, member in by_labels.items()}

    states = {(*labels, member.state): 1 for labels, member in by_labels.items()}
    meaning = "1 for the state that the member is in"
    yield gauge("member_state", meaning, states, (*_MEMBER_LABELS, "state"))
    meaning = "1 if the member can be given requests, otherwise 0"
    yield gauge("member_up", meaning, each(lambda m: m.is_up), _MEMBER_LABELS)
    meaning = "Requests from this proxy that are open on the member"
    yield gauge("member_requests_in_flight", meaning, each(lambda m: m.in_flight), _MEMBER_LABELS)
    meaning = "The member's load, as the context tokens of its open requests"
    yield gauge("member_context_tokens", meaning, each(lambda m: m.tokens), _MEMBER_LABELS)
    meaning = "Requests that this proxy has sent to the member"
    yield counter("member_requests", meaning, each(lambda m: m.requests), _MEMBER_LABELS)


def _of_timings(endpoints: Iterable[Endpoint]) -> Iterator[Metric]:
    timings = {
        (deployment_label(endpoint.deployment), endpoint.role, member.name): member.timing
        for endpoint in endpoints
        for member in endpoint.members
    }
    seconds = {labels: timing.seconds for labels, timing in timings.items()}
    meaning = "Time that the member took for the work counted in lockstep_member_timed_units_total"
    yield counter("member_timed_seconds", meaning, seconds, _MEMBER_LABELS)
    units = {labels: timing.units for labels, timing in timings.items()}
    meaning = "Work that was timed: prompts for a prefiller, and streamed tokens for a decoder"
    yield counter("member_timed_units", meaning, units, _MEMBER_LABELS)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for labels, value in values.items() if isinstance(values, Mapping) else [((), values)]:
        family.add_metric(labels, float(value))
        # To Prometheus, an empty label is no label.
        if family.samples[-1].labels.get("deployment") == "":
            del family.samples[-1].labels["deployment"]
    return family
