"""Counting the requests that still need a drained member. No I/O.

The count goes by address, and not by endpoint. A reload that changes a member's options, role or
deployment gives it a new endpoint, and leaves its open requests with the old one.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Iterable

from msgspec import Struct

from pd_proxy.admission.queue import Queue
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import StartOver
from registry.address import Address


class Progress(Struct, frozen=True):
    """How far a drain has got, as one worker sees it."""

    is_withdrawn: bool
    requests: int  # its own
    names: list[str]  # under which DP proxies report those
    by_sender: dict[str, int]  # the requests that the drained DP proxies report
    on_ranks: int  # everyone's, on drained ranks of a DP proxy that goes on serving
    in_engines: int = 0  # everyone's, by the gauges, which are read only if a worker is lost


def open_requests(progress: Collection[Progress]) -> int:
    """Count each request once, be it of one of these workers or of any other sender."""
    names, reported = {name for one in progress for name in one.names}, Counter[str]()
    for one in progress:
        reported |= Counter(one.by_sender)
    of_strangers = sum(count for name, count in reported.items() if name not in names)
    counted = sum(one.requests for one in progress) + of_strangers
    on_members = max(counted, *(one.in_engines for one in progress))
    return on_members + max(one.on_ranks for one in progress)


def requests_that_need(addresses: Iterable[Address], states: Iterable[DeploymentState]) -> int:
    """Count this worker's requests, in every deployment."""
    places, count = set(map(_place, addresses)), 0
    for queue in (queue for state in states for queue in state.summed.queues):
        there = {one for one in queue.pool.every_endpoint() if _place(one.address) in places}
        count += sum(one.open_work for one in there) + _waiting_for(there, queue)
    return count


def reported_by(nodes: Iterable[Endpoint]) -> dict[str, int]:
    # An engine that two deployments share has two endpoints, which report the same.
    counts, loads = Counter[str](), {n.address: n.heartbeat.load for n in nodes if n.heartbeat}
    for report in (one for load in loads.values() for one in load.values()):
        counts.update({sender: requests for sender, (requests, _) in report.by_sender.items()})
    return dict(+counts)


def _waiting_for(endpoints: set[Endpoint], queue: Queue) -> int:
    """A suspended stream, or a request from before a reload, can go to one that is drained."""
    count = 0
    for line in queue.order.lines():
        with contextlib.suppress(StartOver):
            if endpoints.intersection(queue.suitable(line.constraints)):
                count += len(line.entries)
    return count


def _place(address: Address) -> tuple[str, int, str]:
    host = "127.0.0.1" if address.host == "localhost" else address.host
    return host, address.port, address.path
