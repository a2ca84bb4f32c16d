"""The front door's CPU with tenants, over that of one without, loaded at the same time."""

import asyncio
import json
import sys

from benchmarks.relay import loads
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.shapes import KEY, SHAPES
from benchmarks.relay.subjects import RANKS, Meter, Subject
from benchmarks.relay.tokens import STEP_TIME, STREAMS, TOKENS
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port

_ROUNDS = 4
_OTHER_TENANTS = 100
_WITHOUT, _WITH = "without", "with"


async def report() -> None:
    ratios: dict[str, list[float]] = {"A token": [], "A request": []}
    # Two processes of one program can differ by a few percent, so each round starts new ones.
    for number in range(_ROUNDS):
        async with LocalCluster() as cluster:
            pair = (await _start(cluster))[:: 1 if number % 2 else -1]
            for subject in pair:
                await loads.short_requests(subject, loads.PROMPT_BYTES, clients=8, each=25)
            streams = (loads.whole_streams(s, STREAMS, TOKENS, SHAPES["chat"]) for s in pair)
            first, second = await asyncio.gather(*streams)
            of_requests = await loads.short_requests_beside(
                pair[0], pair[1], loads.PROMPT_BYTES, 8, each=400
            )
        for name, figures in zip(ratios, (first | second, of_requests), strict=True):
            ratios[name].append(figures[_WITH] / figures[_WITHOUT])
    title = (
        "The front door's CPU with tenants, limits, --preempt and --usage-log, over that without"
    )
    print_table(title, ["For", "Ratio"], ([name, spread(one, 2)] for name, one in ratios.items()))


async def _start(cluster: LocalCluster) -> list[Subject]:
    ports = [free_port() for _ in range(1 + RANKS)]
    command = (sys.executable, "-m", "benchmarks.relay.engine", STEP_TIME, *ports)
    await cluster.wait_until(cluster.start("engine", command, ports[-1]))
    prefiller, *ranks = [f"{LOOPBACK}:{port}" for port in ports]
    members = ("--prefill", prefiller, *(f"--decode={rank}" for rank in ranks))

    limits = {"requests-per-minute": 10**9, "tokens-per-minute": 10**12}
    tenants: dict[str, object] = {f"t{n}": {"keys": f"k{n}"} for n in range(_OTHER_TENANTS)}
    tenants["ours"] = {"keys": KEY, **limits}
    path, log = cluster.directory / "lockstep.yaml", cluster.directory / "usage.jsonl"
    path.write_text(json.dumps({"tenants": tenants, "preempt": True, "usage-log": str(log)}))
    doors = {
        _WITHOUT: cluster.pd_proxy(*members, "--api-key", KEY),
        _WITH: cluster.pd_proxy(*members, "--config", path),
    }
    for door in doors.values():
        await cluster.wait_until(door)
    return [Subject(name, door.port, {name: Meter(door)}) for name, door in doors.items()]
