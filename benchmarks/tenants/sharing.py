"""Two tenants of different weights on one full cluster, through real processes."""

import asyncio
import json
import random
import sys
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.relay.report import print_table
from engine_sim import language
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port

_ENGINES, _SEATS = 4, 12
_WARM_UP, _SECONDS = 12, 40
_TENANTS = {"a": {"keys": "a", "weight": 4}, "b": {"keys": "b"}}
# The least and the most tokens of each tenant's prompts, and of its replies.
_SIZES = {"a": ((20, 1000), (20, 150)), "b": ((50, 500), (20, 60))}
# Each tenant has enough open requests to fill the cluster alone.
_OPEN_REQUESTS = 3 * _ENGINES * _SEATS // 2
# Each ends in a port.
_PREFILLER = ("--ranks", 0, "--time-per-token", 2e-5, "--prefill-port")
_DECODER = ("--prefillers", 0, "--ranks", 1, "--max-num-seqs", _SEATS, "--rank-port")


@dataclass
class _Load:
    """Sends streams, checks each whole reply, and counts the work."""

    cluster: LocalCluster
    door: Service
    draw: random.Random = field(default_factory=lambda: random.Random(0))
    work: Counter[str] = field(default_factory=Counter)

    async def keep_streaming(self, tenant: str) -> None:
        await asyncio.sleep(self.draw.uniform(0, _WARM_UP / 2))
        while True:
            await self._stream(tenant)

    async def _stream(self, tenant: str) -> None:
        size, limit = (self.draw.randint(*bounds) for bounds in _SIZES[tenant])
        prompt = " ".join(f"w{self.draw.randrange(10**6)}" for _ in range(size))
        body = {"prompt": prompt, "max_tokens": limit, "stream": True}
        url, key, text = f"{self.door.url}/v1/completions", {"x-api-key": tenant}, ""
        async with self.cluster.http.post(url, json=body, headers=key) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    text += json.loads(line[6:])["choices"][0]["text"]
        if text != language.detokenize(language.continuation(language.tokenize(prompt), limit)):
            raise RuntimeError(f"a wrong reply, with status {response.status}: {text[-200:]!r}")
        self.work[tenant] += size + 2 * limit


async def _ratio_of_work(limit: dict[str, int]) -> float:
    async with LocalCluster() as cluster:
        ports = [free_port() for _ in range(2 + _ENGINES)]
        for number, port in enumerate(ports):
            role = _PREFILLER if number < 2 else _DECODER
            command = (sys.executable, "-m", "lockstep_cli", "sim", "--stock", *role, port)
            cluster.start("simulator", command)
        addresses = [f"{LOOPBACK}:{port}" for port in ports]
        config = {"prefill": addresses[:2], "decode": addresses[2:], "queue-timeout": 120}
        path = cluster.directory / "lockstep.yaml"
        path.write_text(json.dumps({"tenants": _TENANTS, **config, **limit}))
        load = _Load(cluster, cluster.pd_proxy("--config", path, "--decode-policy=least-requests"))
        await cluster.wait_for_members(load.door, lambda all_: {m.state for m in all_} == {"up"})
        async with asyncio.TaskGroup() as group:
            workers = [*_TENANTS] * _OPEN_REQUESTS
            tasks = [group.create_task(load.keep_streaming(tenant)) for tenant in workers]
            await asyncio.sleep(_WARM_UP)
            before = load.work.copy()
            await asyncio.sleep(_SECONDS)
            done = load.work - before
            for task in tasks:
                task.cancel()
        load.door.process.kill()
    return done["a"] / done["b"]


async def weights() -> None:
    cases = {"`--max-per-rank`": {"max-per-rank": _SEATS}, "By the gauges alone": {}}
    rows = [[name, f"{await _ratio_of_work(limit):.2f}"] for name, limit in cases.items()]
    print_table("Two tenants with weights of 4 and 1", ["Case", "Ratio of work done"], rows)
