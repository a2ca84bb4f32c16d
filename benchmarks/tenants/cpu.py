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
_LIMITS = {"requests-per-minute": 10**9, "tokens-per-minute": 10**12}


async def report() -> None:
    cases = {"Tenants": False, "Tenants with rate limits, `--preempt` and `--usage-log`": True}
    rows = [[name, *await _ratios(has_everything)] for name, has_everything in cases.items()]
    title = "The front door's CPU, over that of one with only --api-key"
    print_table(title, ["With", "A token", "A request"], rows)


async def _ratios(has_everything: bool) -> list[str]:
    tokens: list[float] = []
    requests: list[float] = []
    # Two processes of one program can differ by a few percent, so each round starts new ones.
    for number in range(_ROUNDS):
        async with LocalCluster() as cluster:
            pair = (await _start(cluster, has_everything))[:: 1 if number % 2 else -1]
            for subject in pair:
                await loads.short_requests(subject, loads.PROMPT_BYTES, clients=8, each=25)
            streams = (loads.whole_streams(s, STREAMS, TOKENS, SHAPES["chat"]) for s in pair)
            first, second = await asyncio.gather(*streams)
            of_requests = await loads.short_requests_beside(
                pair[0], pair[1], loads.PROMPT_BYTES, 8, each=400
            )
        for ratios, figures in ((tokens, first | second), (requests, of_requests)):
            ratios.append(figures[_WITH] / figures[_WITHOUT])
    return [spread(tokens, 2), spread(requests, 2)]


async def _start(cluster: LocalCluster, has_everything: bool) -> list[Subject]:
    ports = [free_port() for _ in range(1 + RANKS)]
    command = (sys.executable, "-m", "benchmarks.relay.engine", STEP_TIME, *ports)
    await cluster.wait_until(cluster.start("engine", command, ports[-1]))
    prefiller, *ranks = [f"{LOOPBACK}:{port}" for port in ports]
    members = ("--prefill", prefiller, *(f"--decode={rank}" for rank in ranks))

    tenants: dict[str, object] = {f"t{n}": {"keys": f"k{n}"} for n in range(_OTHER_TENANTS)}
    tenants["ours"] = {"keys": KEY, **(_LIMITS if has_everything else {})}
    path, log = cluster.directory / "lockstep.yaml", cluster.directory / "usage.jsonl"
    path.write_text(json.dumps({"tenants": tenants}))
    more = ("--preempt", "--usage-log", log) if has_everything else ()
    doors = {
        _WITHOUT: cluster.pd_proxy(*members, "--api-key", KEY),
        _WITH: cluster.pd_proxy(*members, "--config", path, *more),
    }
    for door in doors.values():
        await cluster.wait_until(door)
    return [Subject(name, door.port, {name: Meter(door)}) for name, door in doors.items()]
