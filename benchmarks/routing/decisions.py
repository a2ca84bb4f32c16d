"""The time of one routing decision among 1,024 ranks, and of hashing a prompt."""

import asyncio
import json
import random
import statistics
import time
from collections import deque

from pd_proxy.scheduling.matching import Matching, Need
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from pd_proxy.scheduling.prefixes import prompt_hashes
from pd_proxy.scheduling.queue import Queue
from pd_proxy.scheduling.shares import Claim
from proxy_core.api import CHAT
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand, Policy
from registry.address import Address

_RANKS = 1024
_SHAPES = (16, 8, 1)  # ranks behind each address
_OPEN_REQUESTS = 4096
_DECISIONS = 3000
# Streams' tokens are added to their ranks' loads four times a second. At 500 requests a second,
# that is once in this many decisions.
_DECISIONS_IN_A_TICK = 125


def report() -> None:
    shapes = " | ".join(f"{_RANKS // size:,} nodes of {size}" for size in _SHAPES)
    print(f"Microseconds, median / mean.\n\n| Policy | {shapes} |\n|---|{'---|' * len(_SHAPES)}")
    demands = _demands()
    for name, policy in (DECODE_POLICIES | PREFILL_POLICIES).items():
        cells = [asyncio.run(_decide(policy(), size, demands)) for size in _SHAPES]
        print(f"| `{name}` | {' | '.join(cells)} |")
    prompt, times = _prompt("words " * (130_000 // 6)), []
    for _ in range(_DECISIONS):
        started = time.perf_counter()
        prompt_hashes(prompt)
        times.append(time.perf_counter() - started)
    print(f"\nHashing a 130 KB prompt: {_summary(times)}")


async def _decide(policy: Policy, node_size: int, demands: list[Demand]) -> str:
    """Time everything that a request waits for: filtering, picking and reserving a rank."""
    pool = Pool("decode", policy)
    for port in range(1, _RANKS // node_size + 1):
        pool.add(
            EndpointSpec(Address("node", port), node_size), named=True
        ).lifecycle.probe_passed()
    queue, times = Queue(pool, Matching(pool, pool)), []
    running: deque[Reservation[Rank]] = deque()
    for number, demand in enumerate(demands):
        if number % _DECISIONS_IN_A_TICK == 0 and not policy.reads_prefixes:
            for reservation in running:
                reservation.grow(10)
        started = time.perf_counter()
        running.append(await queue.reserve(Need("model"), demand, Claim()))
        times.append(time.perf_counter() - started)
        if len(running) > _OPEN_REQUESTS:
            running.popleft().release()
    return _summary(times[_OPEN_REQUESTS:])


def _demands() -> list[Demand]:
    """Build conversations of about 16 KB that share a system prompt. Each recurs a few times."""
    draw, demands = random.Random(0), []
    for _ in range(_OPEN_REQUESTS + _DECISIONS):
        turns = f"{draw.randrange(2000):8}" * min(20_000, round(draw.lognormvariate(7, 1)))
        prompt = _prompt("system " * 300 + turns)
        demands.append(Demand(prompt.size // 4, prompt_hashes(prompt), prompt.size))
    return demands


def _prompt(text: str) -> Prompt:
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    return Prompt(CHAT, RequestBody.parse(body.encode()))


def _summary(times: list[float]) -> str:
    return f"{1e6 * statistics.median(times):.0f} / {1e6 * statistics.mean(times):.0f}"
