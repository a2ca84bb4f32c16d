"""How much longer a request takes alone in its group than in a group where every rank is busy.

A real DP proxy runs in front of simulated ranks whose barrier really blocks. The two cases take
turns, so that a noisy machine slows both.
"""

import argparse
import asyncio
import statistics
import time

import uvloop

from lockstep_cli.local_cluster import LocalCluster, Service


async def timed_request(cluster: LocalCluster, node: Service, tokens: int) -> float:
    started = time.perf_counter()
    body = {"prompt": "benchmark", "max_tokens": tokens, "stream": True}
    async with cluster.http.post(f"{node.url}/v1/completions", json=body) as response:
        reply = await response.read()
    if reply.count(b'"choices"') != tokens:
        raise RuntimeError(f"incomplete reply: {reply[-300:]!r}")
    return time.perf_counter() - started


async def idle_requests(cluster: LocalCluster, node: Service) -> int:
    return int((await cluster.get(node, "/status"))["step_sync"]["idle_requests"])


async def measure(ranks: int, tokens: int, rounds: int) -> None:
    lone, busy, idles = [], [], 0
    async with LocalCluster() as cluster:
        node = cluster.simulated_node(None, ranks)
        await cluster.wait_until(node)
        for _ in range(rounds):
            # Round-robin gives each rank one. The quickest did not wait for the others to start.
            requests = (timed_request(cluster, node, tokens) for _ in range(ranks))
            busy.append(min(await asyncio.gather(*requests)))
            before = await idle_requests(cluster, node)
            lone.append(await timed_request(cluster, node, tokens))
            idles += await idle_requests(cluster, node) - before
    ratios = [alone / full for alone, full in zip(lone, busy, strict=True)]
    print(
        f"| {ranks} | {statistics.median(busy):.3f} s | {statistics.median(lone):.3f} s "
        f"| {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f}) "
        f"| {idles / rounds / tokens:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16])
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"Simulated ranks, 20 ms steps, {arguments.tokens} tokens; medians (and range).\n")
    print("| Ranks | Busy group | Alone | Ratio | Idle requests per step |\n|---|---|---|---|---|")
    for ranks in arguments.ranks:
        uvloop.run(measure(ranks, arguments.tokens, arguments.rounds))


if __name__ == "__main__":
    main()
