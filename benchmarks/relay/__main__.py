"""Send the same loads through Lockstep, and through vllm-router and nginx if installed.

The programs take turns within each round, in an order that rotates. Tables give the median over
the rounds, and the range. This needs Linux.
"""

import argparse
import asyncio
import functools
import gc
import statistics
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator

import uvloop

from benchmarks.relay import loads
from benchmarks.relay.client import Timings
from benchmarks.relay.report import Rounds, TimedRounds, print_table
from benchmarks.relay.shapes import SHAPES
from benchmarks.relay.subjects import DIRECT, Subject, find_peer, start_all, take_reference
from benchmarks.relay.tokens import STEP_TIME, STREAMS, tokens
from lockstep_cli.local_cluster import LocalCluster
from proxy_core.server.process import raise_open_file_limit

TOKENS_PER_SECOND = STREAMS / STEP_TIME
LONG_STREAMS, LONG_TOKENS = 25, 30_000
MB = 10**6


def in_turns(subjects: list[Subject], rounds: int) -> Iterator[Subject]:
    for start in range(rounds):
        for offset in range(len(subjects)):
            yield subjects[(start + offset) % len(subjects)]


async def latency(rounds: int) -> None:
    unloaded, loaded = TimedRounds(), TimedRounds()
    async with LocalCluster() as cluster:
        subjects = await start_all(cluster, STEP_TIME)
        for subject in subjects:
            await loads.short_requests(subject, loads.PROMPT_BYTES, clients=1, each=20)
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


async def requests(rounds: int) -> None:
    sizes = {size: (Rounds(), Rounds()) for size in (4_000, 130_000)}
    async with LocalCluster() as cluster:
        subjects = (await start_all(cluster, STEP_TIME))[1:]
        for subject in subjects:
            await loads.short_requests(subject, loads.PROMPT_BYTES, clients=8, each=10)
        reference = take_reference(subjects)
        for subject in in_turns(subjects, rounds):
            for size, (cpu, ratios) in sizes.items():
                figures = await loads.short_requests_beside(subject, reference, size, 8, each=150)
                cpu.add(figures)
                ratios.add({n: us / figures[reference.name] for n, us in figures.items()})
                await loads.until_at_rest(subject)
    (small, small_ratios), (large, large_ratios) = sizes.values()
    print_table(
        f"CPU per one-token request, 8 at a time; {reference.name} is loaded at the same time",
        ["Program", "4 KB, µs", "Ratio", "130 KB, µs", "Ratio"],
        (
            [
                n,
                small.cell(n, 0),
                small_ratios.cell(n, 2),
                large.cell(n, 0),
                large_ratios.cell(n, 2),
            ]
            for n in sorted(small.values)
        ),
    )


async def streams(rounds: int) -> None:
    few, many, memory = Rounds(), Rounds(), dict[str, float]()
    async with LocalCluster() as small, LocalCluster() as large:
        # More streams get slower steps, so that the total rate of tokens stays the same.
        at_500 = (await start_all(small, 500 / TOKENS_PER_SECOND))[1:]
        at_5000 = (await start_all(large, 5000 / TOKENS_PER_SECOND))[1:]
        for pair in zip(in_turns(at_500, rounds), in_turns(at_5000, rounds), strict=True):
            for subject, count, cpu in zip(pair, (500, 5000), (few, many), strict=True):
                before = {name: meter.memory() for name, meter in subject.meters.items()}
                async with loads.open_streams(subject, count) as clients:
                    cpu.add(await loads.steady_cpu(subject, clients, seconds=4))
                    for name, meter in subject.meters.items() if cpu is many else ():
                        # Only the first round shows the rise, because later ones reuse the memory.
                        memory.setdefault(name, (meter.memory() - before[name]) / count / 1000)
                await loads.until_at_rest(subject)
    print_table(
        f"Open streams, at {TOKENS_PER_SECOND:,.0f} tokens a second in all; none failed",
        ["Program", "KB per stream", "µs per token at 500", "At 5,000", "Ratio"],
        (
            [name, f"{size:.1f}", few.cell(name), many.cell(name), many.ratio(name, few)]
            for name, size in memory.items()
        ),
    )


async def long_replies(rounds: int) -> None:
    rise: dict[str, float] = {}
    async with LocalCluster() as cluster:
        subject = (await start_all(cluster, LONG_STREAMS / TOKENS_PER_SECOND / 2))[1]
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
    took, held_up = {2 * MB: Rounds(), 20 * MB: Rounds()}, Rounds()
    peaks = defaultdict[str, list[float]](list)
    async with LocalCluster() as cluster:
        subjects = (await start_all(cluster, STEP_TIME))[1:]
        for subject in subjects:
            await loads.short_requests(subject, loads.PROMPT_BYTES, clients=1, each=20)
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
            held_up.add({subject.name: max(bystanders.engine_to_client)})
    small, large = took.values()
    print_table(
        "Large prompts: time to first token, and the longest delay to other streams (ms)",
        ["Path", "2 MB", "20 MB", "Ratio", "Longest delay"],
        (
            [n, small.cell(n, 0), large.cell(n, 0), large.ratio(n, small), held_up.cell(n, 0)]
            for n in small.values
        ),
    )
    print_table(
        "Large prompts: rise in peak memory (MB)",
        ["Program", "2 MB", "20 MB", "Ratio"],
        ([n, f"{low:.1f}", f"{high:.1f}", f"{high / low:.1f}"] for n, (low, high) in peaks.items()),
    )


def main() -> None:
    parts: dict[str, Callable[..., Coroutine[None, None, None]]] = {
        part.__name__: part for part in (tokens, latency, requests, streams, long_replies, bodies)
    }
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, help="the default is 1 for tokens, and otherwise 3")
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help="the streams for tokens"
    )
    arguments = parser.parse_args()
    parts["tokens"] = functools.partial(tokens, shapes=[SHAPES[name] for name in arguments.shapes])
    for peer in ("vllm-router", "nginx"):
        print(f"{peer}: {find_peer(peer) or 'not installed, so left out'}")
    raise_open_file_limit()
    gc.disable()  # a collection in this process would be measured as the subject's delay
    for name in arguments.only:
        uvloop.run(parts[name](arguments.rounds or (1 if name == "tokens" else 3)))
        gc.collect()


if __name__ == "__main__":
    main()
