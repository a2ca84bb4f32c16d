"""The front door's CPU with tenants, over that of one without, loaded at the same time."""

import asyncio
import json

from benchmarks.relay.cases import HEADLINE
from benchmarks.relay.report import print_table, spread
from benchmarks.relay.requests import KEY
from benchmarks.relay.side_by_side import Load, Side
from benchmarks.relay.subjects import STRAIGHT, Stage, Subject
from lockstep_cli.local_cluster import LocalCluster

_ROUNDS = 4
_CASES = HEADLINE["short"], HEADLINE["chat"]
_OTHER_TENANTS = 100
_LIMITS = {"requests-per-minute": 10**9, "tokens-per-minute": 10**12}


async def report() -> None:
    setups = {"Tenants": False, "Tenants with rate limits, `--preempt` and `--usage-log`": True}
    rows = [[name, *await _ratios(has_everything)] for name, has_everything in setups.items()]
    title = "The front door's CPU, over that of one with only --api-key"
    print_table(title, ["With", *(case.title for case in _CASES)], rows)


async def _ratios(has_everything: bool) -> list[str]:
    ratios = {case: list[float]() for case in _CASES}
    # Two processes of one program can differ by a few percent, so each round starts new ones.
    for _ in range(_ROUNDS):
        async with LocalCluster() as cluster:
            pair = await _start(await Stage.start(cluster), has_everything)
            for case in _CASES:
                load = Load([Side(subject, case) for subject in pair])
                async with load.warmed_up():
                    without, with_tenants = await load.round()
                ratios[case].append(with_tenants[STRAIGHT] / without[STRAIGHT])
    return [spread(ratios[case], 2) for case in _CASES]


async def _start(stage: Stage, has_everything: bool) -> tuple[Subject, Subject]:
    tenants: dict[str, object] = {f"t{n}": {"keys": f"k{n}"} for n in range(_OTHER_TENANTS)}
    tenants["ours"] = {"keys": KEY, **(_LIMITS if has_everything else {})}
    path, log = (stage.cluster.directory / name for name in ("lockstep.yaml", "usage.jsonl"))
    path.write_text(json.dumps({"tenants": tenants}))
    more = ("--preempt", "--usage-log", log) if has_everything else ()
    return await asyncio.gather(
        stage.front_door("--api-key", KEY, over_link=False),
        stage.front_door("--config", path, *more, over_link=False),
    )
