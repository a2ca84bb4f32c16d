"""How much longer a request takes alone in its group than in a group where every rank is busy.

Real DP proxies run in front of simulated ranks whose barrier really blocks. The two cases take
turns, so that a noisy machine slows both.
"""

import asyncio
import statistics
import time
from typing import NamedTuple

from lockstep_cli.local_cluster import LocalCluster, Service
from proxy_core.status import DpStatus

HEAD = (
    "| Mode | Ranks | Busy group, ms per step | Alone | Ratio | Idle requests per step |\n"
    "|---|---|---|---|---|---|"
)


class Case(NamedTuple):
    """An --idle-mode and a shape of group to measure."""

    mode: str
    nodes: int
    ranks_each: int


async def measure(case: Case, tokens: int, rounds: int) -> str:
    lone, busy, idles = [], [], 0
    async with LocalCluster() as cluster:
        # Nodes meet through a PD proxy. Requests go straight to a node.
        pd_proxy = cluster.pd_proxy() if case.nodes > 1 else None
        nodes = cluster.simulated_group(
            pd_proxy, case.nodes, case.ranks_each, "--idle-mode", case.mode
        )
        for node in nodes:
            await cluster.wait_until(node)
        for number in range(rounds):
            # Round-robin gives each rank one request. We keep the quickest, because its time
            # includes no wait for the others to start.
            requests = (_timed_request(cluster, node, tokens) for node in nodes * case.ranks_each)
            busy.append(min(await asyncio.gather(*requests)))
            before = await _idle_requests_at_rest(cluster, nodes)
            lone.append(await _timed_request(cluster, nodes[number % len(nodes)], tokens))
            idles += await _idle_requests_at_rest(cluster, nodes) - before
    ratios = [alone / full for alone, full in zip(lone, busy, strict=True)]
    ranks = f"{case.nodes} nodes of {case.ranks_each}" if case.nodes > 1 else case.ranks_each
    busy_step, lone_step = (1000 * statistics.median(times) / tokens for times in (busy, lone))
    return (
        f"| `{case.mode}` | {ranks} | {busy_step:.2f} | {lone_step:.2f} "
        f"| {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f}) "
        f"| {idles / rounds / tokens:.2f} |"
    )


async def _timed_request(cluster: LocalCluster, node: Service, tokens: int) -> float:
    started = time.perf_counter()
    body = {"prompt": "benchmark", "max_tokens": tokens, "stream": True}
    async with cluster.http.post(f"{node.url}/v1/completions", json=body) as response:
        reply = await response.read()
    if reply.count(b'"choices"') != tokens:
        raise RuntimeError(f"incomplete reply: {reply[-300:]!r}")
    return time.perf_counter() - started


async def _idle_requests_at_rest(cluster: LocalCluster, nodes: list[Service]) -> int:
    last = -1
    while True:
        statuses = [await cluster.status(node, DpStatus) for node in nodes]
        if (sent := sum(status.step_sync.idle_requests for status in statuses)) == last:
            return sent
        last = sent
        await asyncio.sleep(0.3)
