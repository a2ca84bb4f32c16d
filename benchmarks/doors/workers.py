"""The CPU of four workers and their supervisor, over that of one process with the same load."""

import argparse
import asyncio
import json
import statistics
from collections import defaultdict
from pathlib import Path

from benchmarks.relay.cases import HEADLINE, Case
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.requests import KEY
from benchmarks.relay.side_by_side import Load, Side
from benchmarks.relay.subjects import STRAIGHT, Stage, Subject
from lockstep_cli.local_cluster import LocalCluster

WORKERS = 4
_ALONE, _TOGETHER, _BASELINE = "one process", f"{WORKERS} workers", "baseline"
_SETUPS = {"plain": "Default flags", "tenants": "Tenants with limits, and `--usage-log`"}
_LIMITS = {"requests-per-minute": 10**9, "tokens-per-minute": 10**12, "max-concurrent": 10**4}
_OTHER_TENANTS = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for `workers`")
    group.add_argument("--cases", nargs="+", choices=HEADLINE, default=list(HEADLINE))
    group.add_argument("--setups", nargs="+", choices=_SETUPS, default=list(_SETUPS))
    group.add_argument("--rounds", type=int, default=3)
    group.add_argument(
        "--baseline", type=Path, help="another checkout, whose one process is compared with ours"
    )


async def report(flags: argparse.Namespace) -> None:
    compared = [(_TOGETHER, _ALONE), *([(_ALONE, _BASELINE)] if flags.baseline else [])]
    rows = []
    for setup in flags.setups:
        cases = [HEADLINE[name] for name in flags.cases]
        for case, costs in (await _measure(setup, cases, flags.rounds, flags.baseline)).items():
            ratios = ([a / b for a, b in zip(costs[x], costs[y], strict=True)] for x, y in compared)
            alone = f"{statistics.median(costs[_ALONE]):,.0f}"
            rows.append([_SETUPS[setup], case.title, *(spread(one, 2) for one in ratios), alone])
    head = ["With", "Request", *(f"{x} / {y}" for x, y in compared), f"{_ALONE}, µs"]
    print_table("The front door's CPU for a request, summed over its processes", head, rows)


async def _measure(
    setup: str, cases: list[Case], rounds: int, baseline: Path | None
) -> dict[Case, dict[str, list[float]]]:
    costs = {case: defaultdict[str, list[float]](list) for case in cases}
    for routing in dict.fromkeys(case.routing for case in cases):
        of_routing = [case for case in cases if case.routing is routing]
        async with LocalCluster() as cluster:
            stage = await Stage.start(cluster)
            doors = await _start(stage, setup, of_routing[0], baseline)
            for case in of_routing:
                load = Load([Side(door, case) for door in doors.values()])
                async with load.warmed_up():
                    for _ in range(rounds):
                        for name, figures in zip(doors, await load.round(), strict=True):
                            costs[case][name].append(figures[STRAIGHT])
    return dict(costs)


async def _start(stage: Stage, setup: str, case: Case, baseline: Path | None) -> dict[str, Subject]:
    directory = stage.cluster.directory
    tenants: dict[str, object] = {f"t{n}": {"keys": f"k{n}"} for n in range(_OTHER_TENANTS)}
    tenants["ours"] = {"keys": KEY, **_LIMITS}
    (config := directory / "lockstep.yaml").write_text(json.dumps({"tenants": tenants}))

    async def start(name: str) -> Subject:
        flags: list[object] = ["--workers", WORKERS] if name == _TOGETHER else []
        if setup == "tenants":
            flags += ["--config", config, "--usage-log", directory / f"{name}.jsonl"]
        source = baseline if name == _BASELINE else None
        return await stage.front_door(*flags, over_link=False, routing=case.routing, source=source)

    names = [_ALONE, _TOGETHER, *([_BASELINE] if baseline else [])]
    return dict(zip(names, await asyncio.gather(*map(start, names)), strict=True))
