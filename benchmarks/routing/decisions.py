"""The time of one routing decision among 1,024 ranks, for an agent's prompt of 400 KB."""

import asyncio
import json
import random
import statistics
import time
from collections import deque
from pathlib import Path

import pd_proxy
from pd_proxy.admission.claim import Claim
from pd_proxy.admission.queue import Queue
from pd_proxy.scheduling.matching import Constraints, Matching
from pd_proxy.scheduling.placement import Placer
from pd_proxy.scheduling.policies import POLICIES, new_policy
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.api import MESSAGES
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Policy
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.vllm.family import VLLM
from registry.address import Address

_RANKS, _PREFILLERS = 1024, 32
_SHAPES = (8, 1)  # ranks behind each address
_CONVERSATIONS, _OPEN_REQUESTS, _DECISIONS = 3000, 2048, 3000
_SYSTEM_BYTES, _TURN_BYTES, _TURNS = 20_000, 3930, range(80, 101)
# Streams' tokens are added to their ranks' loads four times a second. At 500 requests a second,
# that is once in this many decisions.
_DECISIONS_IN_A_TICK = 125
_ANNOTATION = ',"cache_control":{"type":"ephemeral"}'


def report() -> None:
    shapes = " | ".join(f"{_RANKS // size:,} nodes of {size}" for size in _SHAPES)
    print(f"Microseconds, median / mean.\n\n| Policy | {shapes} |\n|---|{'---|' * len(_SHAPES)}")
    for name, is_annotated in [*((name, False) for name in POLICIES), ("auto", True)]:
        cells = [asyncio.run(_decide(name, size, _Prompts(is_annotated))) for size in _SHAPES]
        label = f"`{name}`, with `cache_control`" if is_annotated else f"`{name}`"
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


class _Prompts:
    """Conversations with tool calls, which share a system prompt. Their text is our own source."""

    def __init__(self, is_annotated: bool) -> None:
        files = sorted(Path(pd_proxy.__file__).parent.rglob("*.py"))
        source = "".join(file.read_text() for file in files) * 2
        self._is_annotated, self._draw = is_annotated, random.Random(0)
        self._system = json.dumps(source[-_SYSTEM_BYTES:])
        self._turns = [_turn(source[at * _TURN_BYTES :][:_TURN_BYTES]) for at in range(_TURNS.stop)]

    def next(self) -> Prompt:
        draw, control = self._draw, _ANNOTATION if self._is_annotated else ""
        stamp = f'{{"type":"text","text":"x-anthropic-billing-header: cch={draw.random()};"}},'
        system = f'[{stamp if control else ""}{{"type":"text","text":{self._system}{control}}}]'
        first = f'{{"role":"user","content":"Task {draw.randrange(_CONVERSATIONS)}"}}'
        turns = ",".join([first, *self._turns[: draw.choice(_TURNS)]]).removesuffix("}]}")
        body = f'{{"model":"model","system":{system},"messages":[{turns}{control}}}]}}]}}'
        return Prompt(MESSAGES, RequestBody.parse(body.encode()))


def _turn(text: str) -> str:
    call = {"type": "tool_use", "id": "toolu_01", "name": "Read", "input": {"path": "app.py"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_01", "content": text[200:]}
    messages = [
        {"role": "assistant", "content": [{"type": "text", "text": text[:200]}, call]},
        {"role": "user", "content": [result]},
    ]
    return json.dumps(messages, separators=(",", ":"))[1:-1]


async def _decide(name: str, node_size: int, prompts: _Prompts) -> str:
    """Time all that lies between a parsed body and its reserved rank, as an attempt does it."""
    timings, caches, rates, anywhere = Timings(), PrefixIndex(), TokenRates(), Constraints("model")
    decoders = _queue(new_policy(name, timings, caches), _RANKS // node_size, node_size)
    # Only `auto` looks at the prefillers, so the other policies are timed without their hashes.
    of_prefillers = "prefix" if decoders.policy.weighs_local_prefill else "round-robin"
    prefillers = _queue(new_policy(of_prefillers, timings, PrefixIndex()), _PREFILLERS, 1)
    placer, times = Placer(prefillers, decoders, timings, caches), []
    running: deque[Reservation[Rank]] = deque()
    for number in range(_OPEN_REQUESTS + _DECISIONS):
        for reservation in () if number % _DECISIONS_IN_A_TICK else running:
            reservation.grow(10)
        prompt, started = prompts.next(), time.perf_counter()
        tokens = rates.tokens(prompt)
        placement = placer.place(prompt, tokens, anywhere, True, started)
        reservation = await decoders.reserve(anywhere, placement.demand, Claim(since=started))
        is_local = bool(placement.why_prefill_locally(reservation.rank, anywhere, started))
        times.append(time.perf_counter() - started)
        running.append(reservation)
        if not is_local:
            (await prefillers.reserve(anywhere, placement.demand, Claim(since=started))).release()
        placement.note_decode_sent(reservation.rank, tokens, is_local, started)
        placement.note_output(reservation.rank, None)
        if len(running) > _OPEN_REQUESTS:
            running.popleft().release()
    times = times[_OPEN_REQUESTS:]
    return f"{1e6 * statistics.median(times):.0f} / {1e6 * statistics.mean(times):.0f}"


def _queue(policy: Policy, nodes: int, node_size: int) -> Queue:
    pool = Pool("role", policy, family=VLLM)
    for port in range(1, nodes + 1):
        endpoint = pool.add(EndpointSpec(Address("host", port), node_size), named=True)
        endpoint.note_models([{"id": "model"}])
        endpoint.lifecycle.probe_passed()
    return Queue(pool, Matching(pool, pool))
