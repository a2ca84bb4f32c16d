"""Agents' conversations through real proxies, with engines that charge for misses and transfers.

A simulated engine is too slow for 100,000-token prompts. So the prompts are a twentieth of that
size, and each token costs twenty times what it costs in `lockstep replay` by default.
"""

import asyncio
import random
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import uvloop

from lockstep_cli.local_cluster import LocalCluster, Service
from lockstep_cli.replay.cluster import Cluster, ClusterModel, Traffic
from lockstep_cli.replay.decode import Decoders
from lockstep_cli.replay.prefill import Prefillers
from lockstep_cli.replay.prompts import turns_of
from lockstep_cli.replay.trace import Request

_SCALE = 20
_CACHE_TOKENS = 1_024_000 // _SCALE
_DECODERS = Decoders(2, 4, 4.89e-3, 0.1005e-6 * _SCALE, _CACHE_TOKENS, 10_000 / _SCALE)
_PREFILLERS = Prefillers(2, _CACHE_TOKENS, 50_000 / _SCALE)
_CLUSTER = Cluster(_PREFILLERS, _DECODERS, 2.8e-6 * _SCALE, 1.25e-6 * _SCALE)
_AGENTS, _CONVERSATIONS, _TURNS = 20, 20, 20
_POLICIES = ("barrier", "auto")


class _Times(NamedTuple):
    first_token: float
    turn: float


def report() -> None:
    conversations = _conversations()
    traffic = Traffic(turns_of(conversations, block_tokens=1), _AGENTS)
    print("\nReal processes, with the replay's prediction in brackets.\n")
    print("| Policy | Mean first token, s | Ms per token | Mean turn, s |\n|---|---|---|---|")
    for name in _POLICIES:
        times = uvloop.run(_run(name, conversations))
        model = ClusterModel(_CLUSTER, name).run(traffic, lambda: None)
        first, turn = map(statistics.fmean, zip(*times, strict=True))
        tpot = len(times) * (turn - first) / (model.output_tokens - len(times))
        print(
            f"| `{name}` | {first:.2f} ({statistics.fmean(model.first_tokens):.2f}) "
            f"| {1e3 * tpot:.1f} ({1e3 * model.mean_tpot:.1f}) "
            f"| {turn:.2f} ({statistics.fmean(model.turns):.2f}) |",
            flush=True,
        )


def _conversations() -> list[list[Request]]:
    """The lengths are shaped like those of Claude Code's. Each token is a block of its own."""
    draw, conversations = random.Random(0), []
    for number in range(_CONVERSATIONS):
        start, tokens, requests = number * 10**6, draw.lognormvariate(11.3, 0.5), []
        for turn in range(_TURNS):
            length = round((tokens := tokens + draw.lognormvariate(6.6, 1)) / _SCALE)
            reply = 2 + round(draw.lognormvariate(5, 0.7))
            think_time = draw.lognormvariate(1.2, 0.6) if turn else draw.uniform(0, 20)
            blocks = [range(start, start + length)]
            requests.append(Request(0, length, reply, blocks, think_time=think_time))
        conversations.append(requests)
    return conversations


async def _run(policy: str, conversations: list[list[Request]]) -> list[_Times]:
    async with LocalCluster() as cluster:
        front_door = cluster.pd_proxy(
            *("--decode-policy", policy, "--prefill-policy", "prefix"),
            *("--tokenize-once-from", 8000 // _SCALE),
        )
        both = ("--cache-tokens", _CACHE_TOKENS, "--tokenize-time", _CLUSTER.tokenize_time)
        of_prefillers = ("--step-time", 0, "--compute-time", 1 / _PREFILLERS.tokens_per_second)
        cluster.simulated_prefillers(front_door, _PREFILLERS.count, *both, *of_prefillers)
        of_decoders = (
            *("--step-time", _DECODERS.step_time, "--time-per-token", _DECODERS.time_per_token),
            *("--compute-time", 1 / _DECODERS.tokens_per_second),
            *("--transfer-time", _CLUSTER.transfer_time, *both),
        )
        for _ in range(_DECODERS.groups):
            cluster.simulated_group(
                front_door, 1, _DECODERS.ranks, "--idle-mode", "hold", sim_flags=of_decoders
            )
        all_up = ["up"] * (_DECODERS.groups + _PREFILLERS.count)
        await cluster.wait_for_members(
            front_door, lambda members: [m.state for m in members] == all_up
        )
        left = iter(conversations)
        agents = (_agent(cluster, front_door, left) for _ in range(_AGENTS))
        return [times for agent in await asyncio.gather(*agents) for times in agent]


async def _agent(
    cluster: LocalCluster, front_door: Service, conversations: Iterator[list[Request]]
) -> list[_Times]:
    times = []
    for conversation in conversations:
        for request in conversation:
            await asyncio.sleep(request.think_time)
            times.append(await _turn(cluster, front_door, request))
    return times


async def _turn(cluster: LocalCluster, front_door: Service, request: Request) -> _Times:
    # A word has as many bytes as `_SCALE` tokens would, so the prompt is hashed at its real size.
    text = " ".join(f"{word:0{4 * _SCALE - 1}}" for word in request.blocks[0])
    body = {"prompt": text, "max_tokens": request.output_tokens, "stream": True}
    started = time.perf_counter()
    async with cluster.http.post(f"{front_door.url}/v1/completions", json=body) as response:
        first = await response.content.readany()
        first_token = time.perf_counter() - started
        reply = first + await response.read()
    if reply.count(b'"choices"') != request.output_tokens:
        raise RuntimeError(f"incomplete reply: {reply[-300:]!r}")
    return _Times(first_token, time.perf_counter() - started)
