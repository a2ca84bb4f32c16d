"""What it costs a front door to pass a 100,000-token chat's ids from prefiller to decoder."""

import sys
import time

import uvloop

from benchmarks.relay import loads
from benchmarks.relay.client import request_bytes
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.shapes import SHAPES
from benchmarks.relay.subjects import Meter, Subject
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port

_PROMPT_BYTES, _REQUESTS, _ROUNDS = 400_000, 100, 5
_FLAGS = {"off": ("--tokenize-once-from", 0), "on": ()}


def report() -> None:
    uvloop.run(_report())


async def _report() -> None:
    async with LocalCluster() as cluster:
        prefiller, decoder = free_port(), free_port()
        command = (sys.executable, "-m", "benchmarks.relay.engine", 0.02, prefiller, decoder)
        await cluster.wait_until(cluster.start("engine", command, decoder))
        members = ("--prefill", f"{LOOPBACK}:{prefiller}", "--decode", f"{LOOPBACK}:{decoder}")
        subjects = []
        for name, flags in _FLAGS.items():
            await cluster.wait_until(door := cluster.pd_proxy(*members, *flags))
            subjects.append(Subject(name, door.port, {name: Meter(door)}))
        rounds = [[await _measure(subject) for subject in subjects] for _ in range(_ROUNDS)]
    rows = []
    for at, title in enumerate(("The front door's CPU", "The time of a one-token reply")):
        off, on = ([figures[at] for figures in column] for column in zip(*rounds, strict=True))
        ratios = [one / other for one, other in zip(on, off, strict=True)]
        rows.append([title, spread(off, 1), spread(on, 1), spread(ratios, 2)])
    print_table("Milliseconds for one request", ["", "Without ids", "With ids", "Ratio"], rows)


async def _measure(subject: Subject) -> tuple[float, float]:
    shape = SHAPES["chat"]
    request = request_bytes(_PROMPT_BYTES, 1, shape)
    async with loads.connected(subject, 1) as [client]:
        clock, started = loads.CpuClock(subject), time.perf_counter()
        for _ in range(_REQUESTS):
            await client.stream(request, 1, shape=shape)
        [cpu] = clock.microseconds_per(_REQUESTS).values()
    return cpu / 1000, 1000 * (time.perf_counter() - started) / _REQUESTS
