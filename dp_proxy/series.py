"""The metrics that only a DP proxy has."""

from collections.abc import Iterable, Iterator

from prometheus_client.core import Metric

from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.observe.series import counter, gauge, imbalance, label_of
from proxy_core.status import DpStatus


def of_status(status: DpStatus) -> Iterator[Metric]:
    step_sync = status.step_sync
    meaning = "Requests sent to empty ranks only to make them step, including those of hold mode"
    yield counter("idle_requests", meaning, step_sync.idle_requests)
    yield counter("idle_failures", "Idle requests that failed", step_sync.idle_failures)
    meaning = "1 while a step of the DP group has waited too long for a rank, otherwise 0"
    yield gauge("group_stuck", meaning, step_sync.stuck)
    yield gauge("paused", "1 while an operator has paused the ranks, otherwise 0", status.paused)
    # Steps are counted by address, so the ranks that share a port also share a series.
    steps = {
        (label_of(rank.address), kind): count or 0
        for rank in status.members
        for kind, count in (("busy", rank.busy_steps), ("idle", rank.idle_steps))
    }
    meaning = "Steps that the rank has announced: busy if it had real work, otherwise idle"
    yield counter("rank_steps", meaning, steps, ["rank", "kind"])


def of_ranks(group_name: str, endpoints: Iterable[Endpoint]) -> Iterator[Metric]:
    serving = [endpoint for endpoint in endpoints if endpoint.lifecycle.can_serve]
    tokens = [rank.tokens for endpoint in serving for rank in endpoint.ranks]
    yield imbalance({("", group_name or "node"): tokens})
