"""The time of one routing decision among 1,024 ranks, for an agent's prompt of 400 KB."""

import asyncio
import json
import random
import statistics
import time
from collections import deque
from pathlib import Path

import pd_proxy
from pd_proxy.admission.queue import Queue
from pd_proxy.admission.shares import Claim
from pd_proxy.scheduling.auto import Auto, prefiller_seconds
from pd_proxy.scheduling.hashing import hashed_demand
from pd_proxy.scheduling.matching import Constraints, Matching
from pd_proxy.scheduling.policies import POLICIES, new_policy
from pd_proxy.scheduling.timings import Timings
from proxy_core.api import MESSAGES
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.http.body import RequestBody
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.token_rates import TokenRates
from registry.address import Address

_RANKS, _PREFILLERS = 1024, 32
_SHAPES = (8, 1)  # ranks behind each address
_CONVERSATIONS, _OPEN_REQUESTS, _DECISIONS = 3000, 2048, 3000
_SYSTEM_BYTES, _TURN_BYTES, _TURNS = 20_000, 3930, range(80, 101)
# Streams' tokens are added to their ranks' loads four times a second. At 500 requests a second,
# that is once in this many decisions.
_DECISIONS_IN_A_TICK = 125
_MARK = ',"cache_control":{"type":"ephemeral"}'


def report() -> None:
    shapes = " | ".join(f"{_RANKS // size:,} nodes of {size}" for size in _SHAPES)
    print(f"Microseconds, median / mean.\n\n| Policy | {shapes} |\n|---|{'---|' * len(_SHAPES)}")
    for name, has_marks in [*((name, False) for name in POLICIES), ("auto", True)]:
        cells = [asyncio.run(_decide(name, size, _Prompts(has_marks))) for size in _SHAPES]
        print(f"| `{name}`{', with cache marks' * has_marks} | {' | '.join(cells)} |", flush=True)


class _Prompts:
    """Conversations with tool calls, which share a system prompt. Their text is our own source."""

    def __init__(self, has_marks: bool) -> None:
        files = sorted(Path(pd_proxy.__file__).parent.rglob("*.py"))
        source = "".join(file.read_text() for file in files) * 2
        self._has_marks, self._draw = has_marks, random.Random(0)
        self._system = json.dumps(source[-_SYSTEM_BYTES:])
        self._turns = [_turn(source[at * _TURN_BYTES :][:_TURN_BYTES]) for at in range(_TURNS.stop)]

    def next(self) -> Prompt:
        draw, mark = self._draw, _MARK * self._has_marks
        stamp = f'{{"type":"text","text":"x-anthropic-billing-header: cch={draw.random()};"}},'
        system = f'[{stamp * self._has_marks}{{"type":"text","text":{self._system}{mark}}}]'
        first = f'{{"role":"user","content":"Task {draw.randrange(_CONVERSATIONS)}"}}'
        turns = ",".join([first, *self._turns[: draw.choice(_TURNS)]]).removesuffix("}]}")
        body = f'{{"model":"model","system":{system},"messages":[{turns}{mark}}}]}}]}}'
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
    timings, rates, need = Timings(), TokenRates(), Constraints("model")
    pool = _pool("decode", name, timings, _RANKS // node_size, node_size)
    prefillers = _pool("prefill", "prefix", timings, _PREFILLERS, 1)
    queue, policy, times = Queue(pool, Matching(pool, pool)), pool.policy, []
    running: deque[Reservation[Rank]] = deque()
    for number in range(_OPEN_REQUESTS + _DECISIONS):
        for reservation in () if number % _DECISIONS_IN_A_TICK else running:
            reservation.grow(10)
        prompt, started = prompts.next(), time.perf_counter()
        tokens = rates.tokens(prompt)
        demand = hashed_demand(prompt, tokens) if policy.reads_prefixes else Demand(tokens)
        if isinstance(policy, Auto):
            loads = [endpoint.load for endpoint in prefillers.eligible(need.model)]
            seconds = prefiller_seconds(timings, prefillers.policy, loads, demand)
            demand = demand._replace(prefiller_seconds=seconds, may_prefill_locally=True)
        running.append(reservation := await queue.reserve(need, demand, Claim()))
        is_local = isinstance(policy, Auto) and policy.prefills_locally(reservation.rank, demand)
        times.append(time.perf_counter() - started)
        if isinstance(policy, Auto):
            if not is_local:
                prefillers.reserve(loads, demand).release()
            policy.observe(reservation.rank, demand, is_local).note_output(None)
        if len(running) > _OPEN_REQUESTS:
            running.popleft().release()
    times = times[_OPEN_REQUESTS:]
    return f"{1e6 * statistics.median(times):.0f} / {1e6 * statistics.mean(times):.0f}"


def _pool(role: str, policy: str, timings: Timings, nodes: int, node_size: int) -> Pool:
    pool = Pool(role, new_policy(policy, timings))
    for port in range(1, nodes + 1):
        endpoint = pool.add(EndpointSpec(Address(role, port), node_size), named=True)
        endpoint.note_models([{"id": "model"}])
        endpoint.lifecycle.probe_passed()
    return pool
