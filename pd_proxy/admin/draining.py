"""Counting the requests that still need a drained member. No I/O.

The count goes by address, and not by endpoint. A reload that changes a member's options, role or
deployment gives it a new endpoint, and leaves its open requests with the old one.
"""

import contextlib
from collections.abc import Iterable

from pd_proxy.admission.queue import Queue
from pd_proxy.fleet.state import DeploymentState
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import StartOver
from registry.address import Address


def requests_that_need(nodes: set[Endpoint], states: Iterable[DeploymentState]) -> int:
    """Count our requests in every deployment, and those that DP proxies report of other doors."""
    places = {_place(node.address) for node in nodes}
    # An engine that two deployments share has two endpoints, which report the same.
    of_others = {
        node.address: sum(rank.requests - rank.own_requests for rank in node.ranks)
        for node in sorted(nodes, key=lambda node: node.heartbeat is not None)
    }
    count = sum(of_others.values())
    for queue in (queue for state in states for queue in state.summed.queues):
        there = {one for one in queue.pool.every_endpoint() if _place(one.address) in places}
        count += sum(one.open_work for one in there) + _waiting_for(there, queue)
    return count


def _waiting_for(endpoints: set[Endpoint], queue: Queue) -> int:
    """A suspended stream, or a request from before a reload, can go to one that is drained."""
    count = 0
    for line in queue.order.lines():
        with contextlib.suppress(StartOver):
            if endpoints.intersection(queue.suitable(line.constraints)):
                count += len(line.entries)
    return count


def _place(address: Address) -> tuple[str, int]:
    return "127.0.0.1" if address.host == "localhost" else address.host, address.port
