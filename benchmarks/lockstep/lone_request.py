"""How much longer a lone request takes with step sync than on ranks that take dummy steps.

Real DP proxies run in front of simulated ranks whose barrier really blocks. Each way of stepping
has its own group, and the groups take turns, so that a noisy machine slows them all.
"""

import asyncio
import contextlib
import statistics
import time
from typing import NamedTuple

from benchmarks.lockstep.flood import flooding
from lockstep_cli.local_cluster import LocalCluster, Service

RANKS = 16
HEAD = (
    "| Step | Nodes | DP proxy | Dummy steps, ms | Announcing only | `token` | `hold` |\n"
    "|---|---|---|---|---|---|---|"
)
# Each is an --idle-mode and the simulator's flags. The first is the baseline, and steps as stock
# vLLM does. The second also announces its steps, which shows what that alone costs.
_WAYS = [
    ("off", ("--dummy-steps", "--notifies-per-step", 0)),
    ("off", ("--dummy-steps",)),
    ("token", ()),
    ("hold", ()),
]
# After a request, ranks may take this many dummy steps.
_TRAILING_STEPS = 16


class Case(NamedTuple):
    """The time of a step, and the number of nodes that the ranks are spread over."""

    step_ms: int
    nodes: int


async def measure(case: Case, tokens: int, rounds: int) -> str:
    """Return two rows of the table: one with the DP proxy left in peace, and one with a flood."""
    rows = []
    async with LocalCluster() as cluster:
        # Nodes meet through a PD proxy. Requests go straight to a node.
        pd_proxy = cluster.pd_proxy() if case.nodes > 1 else None
        shape, step = (case.nodes, RANKS // case.nodes), ("--step-time", case.step_ms / 1000)
        groups = [
            cluster.simulated_group(pd_proxy, *shape, "--idle-mode", mode, sim_flags=step + flags)
            for mode, flags in _WAYS
        ]
        for group in groups:
            for node in group:
                await cluster.wait_until(node)
            await _ms_per_step(cluster, group[0], tokens=3)
        for is_flooded in (False, True):
            times: list[list[float]] = [[] for _ in groups]
            for number in range(rounds):
                for group, own_times in zip(groups, times, strict=True):
                    node = group[number % case.nodes]
                    await asyncio.sleep(_TRAILING_STEPS * case.step_ms / 1000)
                    async with flooding(cluster, node) if is_flooded else contextlib.nullcontext():
                        own_times.append(await _ms_per_step(cluster, node, tokens))
            rows.append(_row(case, is_flooded, times))
    return "\n".join(rows)


async def _ms_per_step(cluster: LocalCluster, node: Service, tokens: int) -> float:
    started = time.perf_counter()
    body = {"prompt": "benchmark", "max_tokens": tokens, "stream": True}
    async with cluster.http.post(f"{node.url}/v1/completions", json=body) as response:
        reply = await response.read()
    if reply.count(b'"choices"') != tokens:
        raise RuntimeError(f"incomplete reply: {reply[-300:]!r}")
    return 1000 * (time.perf_counter() - started) / tokens


def _row(case: Case, is_flooded: bool, times: list[list[float]]) -> str:
    baseline, *others = times
    cells = [f"{case.step_ms} ms", str(case.nodes), "flooded" if is_flooded else "quiet"]
    cells.append(f"{statistics.median(baseline):.2f}")
    for own_times in others:
        ratios = [own / base for own, base in zip(own_times, baseline, strict=True)]
        cells.append(f"{statistics.median(ratios):.3f}x ({min(ratios):.2f} to {max(ratios):.2f})")
    return f"| {' | '.join(cells)} |"
