"""The CPU that a request costs four workers and their supervisor, over what it costs one process.

A process with less to do wakes up for less work at a time, and so spends more on each request. So
there are three comparisons, in each of which all sides are loaded at the same time:

- One process has the same load as the four workers together.
- Four processes that share nothing have that load, a quarter each.
- Each worker has the load of the one process, which is what workers are for.
"""

import argparse
import asyncio
import dataclasses
import json
import statistics
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.relay.cases import HEADLINE, Case
from benchmarks.relay.loads import CpuClock
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.requests import KEY
from benchmarks.relay.side_by_side import Load, Side
from benchmarks.relay.subjects import STRAIGHT, Routing, Stage, Subject
from lockstep_cli.local_cluster import LocalCluster

WORKERS = 4
_SETUPS = {"plain": "Default flags", "tenants": "Tenants with limits, and `--usage-log`"}
_LIMITS = {"requests-per-minute": 10**9, "tokens-per-minute": 10**12, "max-concurrent": 10**4}
_OTHER_TENANTS = 20
_SAME_LOAD = "Workers / one process with their load"
_APART = "Workers / four separate processes"
_EACH_LOADED = "Workers, each with its load / one process"
_BASELINE, _MICROSECONDS = "One process / baseline", "One process, µs"


class _Doors(NamedTuple):
    alone: Subject
    with_workers: Subject
    apart: list[Subject]
    baseline: Subject | None


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for `workers`")
    group.add_argument("--cases", nargs="+", choices=HEADLINE, default=list(HEADLINE))
    group.add_argument("--setups", nargs="+", choices=_SETUPS, default=list(_SETUPS))
    group.add_argument("--rounds", type=int, default=3)
    group.add_argument(
        "--baseline", type=Path, help="another checkout, whose one process is compared with ours"
    )


async def report(flags: argparse.Namespace) -> None:
    ratios = [_SAME_LOAD, _APART, _EACH_LOADED, *([_BASELINE] if flags.baseline else [])]
    cases, rows = [HEADLINE[name] for name in flags.cases], []
    for setup in flags.setups:
        for routing in dict.fromkeys(case.routing for case in cases):
            async with LocalCluster() as cluster:
                doors = await _start(await Stage.start(cluster), setup, routing, flags.baseline)
                for case in (one for one in cases if one.routing is routing):
                    found = await _compare(doors, case, flags.rounds)
                    cells = [spread(found[name], 2) for name in ratios]
                    alone = f"{statistics.median(found[_MICROSECONDS]):,.0f}"
                    rows.append([_SETUPS[setup], case.title, *cells, alone])
    title = f"The CPU for a request, summed over {WORKERS} workers and their supervisor"
    print_table(title, ["With", "Request", *ratios, _MICROSECONDS], rows)


async def _compare(doors: _Doors, case: Case, rounds: int) -> dict[str, list[float]]:
    alone, with_workers, apart, baseline = doors
    found = defaultdict[str, list[float]](list)
    quarter = dataclasses.replace(case, at_once=case.at_once // WORKERS)
    whole = [alone, with_workers, *([baseline] if baseline else [])]
    for costs in await _measure(quarter, [[*whole, one] for one in apart], rounds):
        found[_MICROSECONDS].append(costs[alone])
        found[_SAME_LOAD].append(costs[with_workers] / costs[alone])
        found[_APART].append(costs[with_workers] / statistics.mean(costs[one] for one in apart))
        if baseline:
            found[_BASELINE].append(costs[alone] / costs[baseline])
    groups = [[alone, with_workers], *[[with_workers]] * (WORKERS - 1)]
    for costs in await _measure(case, groups, rounds):
        found[_EACH_LOADED].append(costs[with_workers] / costs[alone])
    return found


async def _measure(
    case: Case, groups: Sequence[Sequence[Subject]], rounds: int
) -> list[dict[Subject, float]]:
    """Send the case's load to each group at once. Return each round's microseconds a request."""
    loads = [Load([Side(subject, case) for subject in group]) for group in groups]
    subjects, costs = [subject for group in groups for subject in group], []
    async with AsyncExitStack() as stack:
        # One after another, so that each load's connections are spread over all the workers.
        for load in loads:
            await stack.enter_async_context(load.warmed_up())
        for _ in range(rounds):
            clocks = {subject: CpuClock(subject) for subject in subjects}
            await asyncio.gather(*(load.round() for load in loads))
            sent = {one: subjects.count(one) * case.at_once * case.each for one in clocks}
            costs.append({one: clocks[one].microseconds_per(sent[one])[STRAIGHT] for one in clocks})
    return costs


async def _start(stage: Stage, setup: str, routing: Routing, baseline: Path | None) -> _Doors:
    directory, flags = stage.cluster.directory, list[object]()
    if setup == "tenants":
        tenants: dict[str, object] = {f"t{n}": {"keys": f"k{n}"} for n in range(_OTHER_TENANTS)}
        tenants["ours"] = {"keys": KEY, **_LIMITS}
        (config := directory / "lockstep.yaml").write_text(json.dumps({"tenants": tenants}))
        flags = ["--config", config, "--usage-log", directory / "usage.jsonl"]

    async def start(*more: object, source: Path | None = None) -> Subject:
        return await stage.front_door(
            *flags, *more, over_link=False, routing=routing, source=source
        )

    with_workers, alone, *apart = await asyncio.gather(
        start("--workers", WORKERS), *(start() for _ in range(1 + WORKERS))
    )
    return _Doors(alone, with_workers, apart, await start(source=baseline) if baseline else None)
