"""The decode policies in real proxies, compared with what `lockstep replay` predicts for them.

The ranks are simulated: they meet at a barrier, and a step takes longer with more context.
"""

import asyncio
import random
import time

import uvloop

from lockstep_cli.local_cluster import LocalCluster, Service
from lockstep_cli.replay import arrivals
from lockstep_cli.replay.cluster import Cluster, ClusterModel, Traffic
from lockstep_cli.replay.decode import Decoders
from lockstep_cli.replay.outcome import percentile
from lockstep_cli.replay.prefill import Prefillers
from lockstep_cli.replay.prompts import turns_of
from lockstep_cli.replay.trace import Request

_POLICIES = ("round-robin", "least-requests", "least-tokens", "barrier")
_CLUSTER = Decoders(4, 4, step_time=0.02, time_per_token=1e-5, cache_tokens=0, tokens_per_second=1)
_MODEL = Cluster(Prefillers(1, 0, 1), _CLUSTER, 0, 0)
_RATE = 12
_LONGEST_PROMPT = 7000


def report(count: int) -> None:
    draw = random.Random(0)
    trace = [
        Request(0, min(_LONGEST_PROMPT, round(draw.lognormvariate(6, 1.1))), draw.randint(20, 200))
        for _ in range(count)
    ]
    requests = arrivals.schedule(trace, repeat=1, rate=_RATE, seed=0)
    print("\nMilliseconds per output token, mean / p99.\n")
    print("| Policy | Real processes | Replay |\n|---|---|---|")
    traffic = Traffic(turns_of([requests], block_tokens=1))
    for name in _POLICIES:
        spans = uvloop.run(_run(name, requests))
        gaps = [request.output_tokens - 1 for request in requests]
        tail = percentile([span / gap for span, gap in zip(spans, gaps, strict=True)], 99)
        model = ClusterModel(_MODEL, name, decode_only=True).run(traffic, lambda: None)
        print(
            f"| `{name}` | {1e3 * sum(spans) / sum(gaps):.1f} / {1e3 * tail:.1f} "
            f"| {1e3 * model.mean_tpot:.1f} / {1e3 * percentile(model.tpots, 99):.1f} |"
        )


async def _run(policy: str, requests: list[Request]) -> list[float]:
    async with LocalCluster() as cluster:
        front_door = cluster.pd_proxy("--decode-policy", policy)
        cluster.simulated_prefillers(front_door, 1)
        cost = ("--step-time", _CLUSTER.step_time, "--time-per-token", _CLUSTER.time_per_token)
        for _ in range(_CLUSTER.groups):
            cluster.simulated_group(
                front_door, 1, _CLUSTER.ranks, "--idle-mode", "hold", sim_flags=cost
            )
        all_up = ["up"] * (_CLUSTER.groups + 1)
        await cluster.wait_for_members(
            front_door, lambda members: [m.state for m in members] == all_up
        )
        return await asyncio.gather(*(_stream(cluster, front_door, one) for one in requests))


async def _stream(cluster: LocalCluster, front_door: Service, request: Request) -> float:
    """Send the request at its arrival time. Return the seconds from its first token to its last."""
    await asyncio.sleep(request.arrival)
    tokens = request.output_tokens
    body = {"prompt": " word" * request.prompt_tokens, "max_tokens": tokens, "stream": True}
    async with cluster.http.post(f"{front_door.url}/v1/completions", json=body) as response:
        first = await response.content.readany()
        started = time.perf_counter()
        reply = first + await response.read()
    if reply.count(b'"choices"') != tokens:
        raise RuntimeError(f"incomplete reply: {reply[-300:]!r}")
    return time.perf_counter() - started
