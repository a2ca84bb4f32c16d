"""Two tenants on one full cluster of simulated engines, through real processes."""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from benchmarks.relay.report import percentile, print_table
from engine_sim import language
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port
from proxy_core.status import PdStatus

_ENGINES, _SEATS, _STEP_TIME = 4, 12, 0.02
_SLOTS = _ENGINES * _SEATS
# The least and the most tokens of a prompt, and of a reply.
_Shape = tuple[tuple[int, int], tuple[int, int]]
_CHAT: _Shape = (50, 500), (20, 60)
_BATCH: _Shape = (200, 2000), (300, 700)
_SHORT: _Shape = (20, 1000), (20, 150)
_CHATS_PER_SECOND = 0.1 * _SLOTS / (sum(_CHAT[1]) / 2 * _STEP_TIME)
_WARM_UP, _SECONDS = 12, 40
# A prefiller computes 50,000 tokens a second, so a suspension has its price. Each ends in a port.
_PREFILLER = ("--ranks", 0, "--time-per-token", 2e-5, "--prefill-port")
_DECODER = ("--prefillers", 0, "--ranks", 1, "--max-num-seqs", _SEATS, "--rank-port")
_EXACT = {"max-per-rank": _SEATS}


@dataclass
class _Load:
    """Sends streams, checks each whole reply, and counts what arrives."""

    cluster: LocalCluster
    door: Service
    draw: random.Random = field(default_factory=lambda: random.Random(0))
    tokens: int = 0
    checked: Counter[str] = field(default_factory=Counter)
    work: Counter[str] = field(default_factory=Counter)

    async def stream(self, tenant: str, shape: _Shape) -> float:
        """Return the seconds to the first token. Raises if the reply is wrong."""
        size, limit = (self.draw.randint(*bounds) for bounds in shape)
        prompt = " ".join(f"w{self.draw.randrange(10**6)}" for _ in range(size))
        body = {"prompt": prompt, "max_tokens": limit, "stream": True}
        url, key = f"{self.door.url}/v1/completions", {"x-api-key": tenant}
        started, first, text = time.perf_counter(), 0.0, ""
        async with self.cluster.http.post(url, json=body, headers=key) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
                    first, self.tokens = first or time.perf_counter(), self.tokens + 1
        if text != language.detokenize(language.continuation(language.tokenize(prompt), limit)):
            raise RuntimeError(f"a wrong reply, with status {response.status}: {text[-200:]!r}")
        self.checked[tenant] += 1
        self.work[tenant] += size + 2 * limit
        return first - started

    async def keep_streaming(self, tenant: str, shape: _Shape) -> None:
        await asyncio.sleep(self.draw.uniform(0, _WARM_UP / 2))
        while True:
            await self.stream(tenant, shape)


@contextlib.asynccontextmanager
async def _running(config: dict[str, object], *workers: tuple[str, _Shape]) -> AsyncIterator[_Load]:
    async with LocalCluster() as cluster:
        ports = [free_port() for _ in range(2 + _ENGINES)]
        for number, port in enumerate(ports):
            role = _PREFILLER if number < 2 else _DECODER
            command = (sys.executable, "-m", "lockstep_cli", "sim", "--stock", *role, port)
            cluster.start("simulator", (*command, "--step-time", _STEP_TIME))
        addresses = [f"{LOOPBACK}:{port}" for port in ports]
        members = {"prefill": addresses[:2], "decode": addresses[2:], "queue-timeout": 120}
        (path := cluster.directory / "lockstep.yaml").write_text(json.dumps(members | config))
        load = _Load(cluster, cluster.pd_proxy("--config", path, "--decode-policy=least-requests"))
        await cluster.wait_for_members(load.door, lambda all_: {m.state for m in all_} == {"up"})
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(load.keep_streaming(*worker)) for worker in workers]
            await asyncio.sleep(_WARM_UP if workers else 0)
            yield load
            for task in tasks:
                task.cancel()
        load.door.process.kill()


async def _chat_beside(
    config: dict[str, object], batch_streams: int, delay: float = 0
) -> tuple[list[float], float, str]:
    tenants = {
        "chat": {"keys": "chat", "priority": "high"},
        "batch": {"keys": "batch", "priority": "low"},
    }
    async with _running(
        {"tenants": tenants} | config, *[("batch", _BATCH)] * batch_streams
    ) as load:
        await asyncio.sleep(delay)
        arrivals, sent, before = random.Random(1), [], load.tokens
        end = time.monotonic() + _SECONDS
        while time.monotonic() < end:
            sent.append(asyncio.create_task(load.stream("chat", _CHAT)))
            await asyncio.sleep(arrivals.expovariate(_CHATS_PER_SECOND))
        rate = (load.tokens - before) / _SECONDS
        waits = [1000 * seconds for seconds in await asyncio.gather(*sent)]
        recovery = (await load.cluster.status(load.door, PdStatus)).recovery
        return waits, rate, f"{load.checked['batch']} / {recovery.suspensions}"


async def chats() -> None:
    cases: dict[str, tuple[dict[str, object], int, float]] = {
        "An empty cluster": ({}, 0, 0),
        "`--max-per-rank`": ({**_EXACT}, 2 * _SLOTS, 0),
        "`--max-per-rank --preempt`": (_EXACT | {"preempt": True}, 2 * _SLOTS, 0),
        "`--preempt`, while the limit is being learnt": ({"preempt": True}, 2 * _SLOTS, 0),
        "`--preempt`, from 40 s later": ({"preempt": True}, 2 * _SLOTS, _SECONDS),
    }
    results = {name: await _chat_beside(*case) for name, case in cases.items()}
    empty, without = list(results.values())[:2]
    print_table(
        f"{_CHATS_PER_SECOND:.0f} chats a second, {2 * _SLOTS} batch streams, {_SLOTS} slots",
        [
            "Case",
            "Chats' first token, p50 / p99 (ms)",
            "p99 over empty",
            "Tokens over no pre-emption",
            "Batch replies checked / suspensions",
        ],
        (
            [
                name,
                f"{percentile(waits, 50):.0f} / {percentile(waits, 99):.0f}",
                f"{percentile(waits, 99) / percentile(empty[0], 99):.2f}",
                f"{rate / without[1]:.2f}",
                counts,
            ]
            for name, (waits, rate, counts) in results.items()
        ),
    )


async def weights() -> None:
    rows = []
    tenants = {"a": {"keys": "a", "weight": 4}, "b": {"keys": "b"}}
    # Each tenant has enough open requests to fill the cluster alone, and theirs are of other sizes.
    workers = [("a", _SHORT), ("b", _CHAT)] * (_SLOTS + _SLOTS // 2)
    for name, limit in (("`--max-per-rank`", _EXACT), ("By the gauges alone", {})):
        async with _running({"tenants": tenants, **limit}, *workers) as load:
            before = load.work.copy()
            await asyncio.sleep(_SECONDS)
            done = load.work - before
        rows.append([name, f"{done['a'] / done['b']:.2f}"])
    print_table("Two tenants with weights of 4 and 1", ["Case", "Ratio of work done"], rows)
