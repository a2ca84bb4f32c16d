"""Send the same loads through Lockstep, and through vllm-router and SMG if they are installed.

Tables give the median over the rounds, and the range. This needs Linux.
"""

import argparse
import asyncio
import gc
import statistics
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from pathlib import Path

import uvloop

from benchmarks.relay import cpu, loads
from benchmarks.relay.cases import BY_SHAPE, CASES, HEADLINE, ON_SGLANG, TRANSLATED, UNUSUAL
from benchmarks.relay.client import Timings
from benchmarks.relay.report import Rounds, TimedRounds, print_table
from benchmarks.relay.subjects import DIRECT, ROUTER, SMG, STEP_TIME, Stage, Subject, find_router
from lockstep_cli.local_cluster import LocalCluster
from proxy_core.server.process import raise_open_file_limit

STREAMS = 200
TOKENS_PER_SECOND = STREAMS / STEP_TIME
FEW, MANY = 500, 5000
LONG_STREAMS, LONG_TOKENS = 25, 10_000
MB = 10**6


def in_turns(subjects: list[Subject], rounds: int) -> Iterator[Subject]:
    for start in range(rounds):
        for offset in range(len(subjects)):
            yield subjects[(start + offset) % len(subjects)]


async def latency(rounds: int) -> None:
    unloaded, loaded = TimedRounds(), TimedRounds()
    async with LocalCluster() as cluster:
        stage = await Stage.start(cluster)
        subjects = [stage.no_proxy, *await stage.every_subject()]
        for subject in subjects:
            await loads.one_at_a_time(subject, loads.PROMPT_BYTES, 1, 20, Timings())
        for subject in in_turns(subjects, rounds * 4):
            await loads.one_at_a_time(
                subject, loads.PROMPT_BYTES, 4, 10, unloaded.new(subject.name)
            )
        for subject in in_turns(subjects, rounds):
            async with loads.open_streams(subject, STREAMS):
                await loads.staggered(subject, 8, 12, each=10, timings=loaded.new(subject.name))
            await loads.until_at_rest(subject)
    for title, seen in (("unloaded", unloaded), (f"beside {STREAMS} running streams", loaded)):
        print_table(
            f"Added time, {title} (ms, p50 / p99, less those with no proxy)",
            ["Path", "To first token", "Its p50 by round", "Between tokens", "Engine to client"],
            (
                [
                    name,
                    seen.added(name, DIRECT, lambda timings: timings.first_token),
                    seen.added_first_token_by_round(name, DIRECT),
                    seen.added(name, DIRECT, lambda timings: timings.between_tokens),
                    seen.added(name, DIRECT, lambda timings: timings.engine_to_client),
                ]
                for name in seen.rounds
                if name != DIRECT
            ),
        )


async def streams(rounds: int) -> None:
    few, many, memory = Rounds(), Rounds(), dict[str, float]()
    async with LocalCluster() as small, LocalCluster() as large:
        # More streams get slower steps, so that the total rate of tokens stays the same.
        at_few = await (await Stage.start(small, FEW / TOKENS_PER_SECOND)).every_subject()
        at_many = await (await Stage.start(large, MANY / TOKENS_PER_SECOND)).every_subject()
        for light, heavy in zip(at_few, at_many, strict=True):
            before = {name: meter.memory() for name, meter in heavy.meters.items()}
            async with (
                loads.open_streams(heavy, MANY) as crowd,
                loads.open_streams(light, FEW) as group,
            ):
                for _ in range(rounds):
                    of_few, of_many = await asyncio.gather(
                        loads.steady_cpu(light, group, seconds=4),
                        loads.steady_cpu(heavy, crowd, seconds=4),
                    )
                    few.add(of_few)
                    many.add(of_many)
                for name, meter in heavy.meters.items():
                    memory[name] = (meter.memory() - before[name]) / MANY / 1000
            await loads.until_at_rest(heavy)
    print_table(
        f"Open streams, at {TOKENS_PER_SECOND:,.0f} tokens a second in all; none failed",
        ["Program", "KB per stream", f"µs per token at {FEW}", f"At {MANY:,}", "Ratio"],
        (
            [name, f"{size:.1f}", few.cell(name), many.cell(name), many.ratio(name, few)]
            for name, size in memory.items()
        ),
    )


async def long_replies(rounds: int) -> None:
    rise: dict[str, float] = {}
    async with LocalCluster() as cluster:
        stage = await Stage.start(cluster, LONG_STREAMS / TOKENS_PER_SECOND / 2)
        subject = await stage.front_door(over_link=True)
        async with loads.open_streams(subject, LONG_STREAMS) as clients:
            await asyncio.sleep(1)
            before = {name: meter.memory() for name, meter in subject.meters.items()}
            wanted = min(client.tokens for client in clients) + LONG_TOKENS
            while min(client.tokens for client in clients) < wanted:
                await asyncio.sleep(0.1)
            for name, meter in subject.meters.items():
                rise[name] = (meter.memory() - before[name]) / LONG_STREAMS / 1000
    print_table(
        f"Rise in memory over {LONG_TOKENS:,} tokens, in {LONG_STREAMS} streams; one sample",
        ["Program", "KB per stream"],
        ([name, f"{size:.0f}"] for name, size in rise.items()),
    )


async def bodies(rounds: int) -> None:
    took, delays = {2 * MB: Rounds(), 20 * MB: Rounds()}, Rounds()
    peaks = defaultdict[str, list[float]](list)
    async with LocalCluster() as cluster:
        subjects = await (await Stage.start(cluster)).every_subject()
        for subject in subjects:
            await loads.one_at_a_time(subject, loads.PROMPT_BYTES, 1, 20, Timings())
        meters = {name: meter for subject in subjects for name, meter in subject.meters.items()}
        at_rest = {name: meter.peak_memory() for name, meter in meters.items()}
        for size, figures in took.items():
            for subject in in_turns(subjects, rounds):
                await loads.one_at_a_time(subject, size, 1, 5, timings := Timings())
                figures.add({subject.name: statistics.median(timings.first_token)})
            for name, meter in meters.items():
                peaks[name].append((meter.peak_memory() - at_rest[name]) / MB)
        for subject in in_turns(subjects, rounds):
            async with loads.open_streams(subject, 8, bystanders := Timings()):
                await loads.one_at_a_time(subject, 20 * MB, 1, 3, Timings())
                await asyncio.sleep(2 * STEP_TIME)
            delays.add({subject.name: max(bystanders.engine_to_client)})
    small, large = took.values()
    print_table(
        "Large prompts: time to first token, and the longest delay to other streams (ms)",
        ["Path", "2 MB", "20 MB", "Ratio", "Longest delay"],
        (
            [n, small.cell(n, 0), large.cell(n, 0), large.ratio(n, small), delays.cell(n, 0)]
            for n in small.values
        ),
    )
    print_table(
        "Large prompts: rise in peak memory (MB)",
        ["Program", "2 MB", "20 MB", "Ratio"],
        ([n, f"{low:.1f}", f"{high:.1f}", f"{high / low:.1f}"] for n, (low, high) in peaks.items()),
    )


# Each of these parts has a title, its cases, and the rounds that it runs by default.
_CPU_PARTS = {
    "headline": ("CPU for a whole request", HEADLINE, 3),
    "unusual": ("CPU for less usual requests", UNUSUAL, 1),
    "translated": ("CPU for streams that run as chats", TRANSLATED, 3),
    "shapes": ("CPU for each shape of stream", BY_SHAPE, 1),
    "sglang": ("CPU with SGLang's engines", ON_SGLANG, 3),
}
_OTHER_PARTS = {part.__name__: part for part in (latency, streams, long_replies, bodies)}


def _parts(arguments: argparse.Namespace) -> Iterator[Coroutine[None, None, None]]:
    for name in arguments.only:
        if name in _CPU_PARTS:
            title, cases, rounds = _CPU_PARTS[name]
            if chosen := [cases[one] for one in arguments.case or cases if one in cases]:
                rounds = arguments.rounds or rounds
                yield cpu.report(title, chosen, arguments.path, rounds, arguments.baseline)
        elif not arguments.case:
            yield _OTHER_PARTS[name](arguments.rounds or 2)


def main() -> None:
    parts = [*_CPU_PARTS, *_OTHER_PARTS]
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, help="each part has its own default, from 1 to 3")
    of_cpu = parser.add_argument_group(f"for {', '.join(_CPU_PARTS)}")
    of_cpu.add_argument(
        "--case", nargs="+", choices=CASES, metavar="CASE", help=f"run only: {', '.join(CASES)}"
    )
    of_cpu.add_argument("--path", nargs="+", choices=cpu.PATHS, default=list(cpu.PATHS))
    of_cpu.add_argument(
        "--baseline", type=Path, metavar="DIR", help="also load the proxies of this checkout"
    )
    arguments = parser.parse_args()
    # Python would otherwise fall back on the installed proxies, and compare them with themselves.
    if arguments.baseline and not (arguments.baseline / "pd_proxy").is_dir():
        parser.error(f"{arguments.baseline} is not a checkout of Lockstep")
    for router in (ROUTER, SMG):
        print(f"{router}: {find_router(router) or 'not installed, so left out'}")
    raise_open_file_limit()
    gc.disable()  # a collection in this process would be measured as the subject's delay
    for part in _parts(arguments):
        uvloop.run(part)
        gc.collect()


if __name__ == "__main__":
    main()
