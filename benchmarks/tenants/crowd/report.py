"""Running the crowd's cases and the empty cluster, and printing their figures."""

import argparse
import dataclasses
import itertools
from pathlib import Path

from benchmarks.relay.report import print_table
from benchmarks.tenants.crowd import mix
from benchmarks.tenants.crowd.figures import Figure, Figures, first_token_ms
from benchmarks.tenants.crowd.run import DECODERS, EXTRAS, SEATS, Setup, run

_POLICIES = "priority", "fcfs"
_EMPTY = "empty"
_FAULTS_SHOWN = 10
_EMPTY_WARM_UP = 20  # chats


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the crowd").add_argument
    add("--seconds", type=float, default=60, help="how long each case's load lasts")
    policies = "the engines' --scheduling-policy, with a case for each"
    add("--policy", nargs="+", choices=_POLICIES, default=_POLICIES, help=policies)
    add("--token-budget", type=int, default=2048, help="the engines' --max-num-batched-tokens")
    doors = "how many share a store; chats go to them in turn, and all other work to the first"
    add("--front-doors", type=int, default=1, metavar="N", help=doors)
    add("--without", nargs="+", choices=(*EXTRAS, _EMPTY), default=(), help="what to leave out")
    add("--slowest", type=int, default=0, metavar="N", help="list each case's N slowest chats")
    add("--keep-logs", type=Path, metavar="DIR", help="keep every log, in a folder for each case")


async def report(flags: argparse.Namespace) -> None:
    # At the end all the other clients leave at once, and no chat should be timed beside that.
    chats = mix.arrivals(mix.CHAT, mix.CHATS_PER_SECOND, flags.seconds - 1)
    cases = {}
    for policy in flags.policy:
        logs = flags.keep_logs and flags.keep_logs / policy
        without = frozenset(flags.without)
        setup = Setup(
            flags.seconds, chats, policy, flags.token_budget, flags.front_doors, without, logs
        )
        cases[policy] = Figures(await run(setup))
    counted = {chat.number for case in cases.values() for chat in case.counted_chats}
    empty = [] if _EMPTY in flags.without else await _on_an_empty_cluster(setup, sorted(counted))
    rows: dict[tuple[str, str], list[str]] = {}
    for case in cases.values():
        for figure in case.all(empty):
            rows.setdefault((figure.name, figure.target), []).append(_cell(figure))
    print_table(
        f"{mix.CHATS_PER_SECOND} chats a second in a crowd, on {DECODERS} x {SEATS} seats",
        ["Figure", "Target", *(f"Engines with `{policy}`" for policy in cases)],
        ([*key, *cells] for key, cells in rows.items()),
    )
    for policy, case in cases.items():
        for lines in (case.faults(), case.untrue_usage()):
            for line in itertools.islice(lines, _FAULTS_SHOWN):
                print(f"{policy}: {line}")
        if flags.slowest:
            print_table(
                f"The slowest chats with `{policy}`, in ms from when they were sent",
                ["Request", "Sent", "Second", "At a prefiller", "At a decoder", "First token"],
                itertools.islice(case.slowest_chats(), flags.slowest),
            )


async def _on_an_empty_cluster(loaded: Setup, numbers: list[int]) -> list[float]:
    """Send these chats again, each as long after the one before as it was in the crowd."""
    gaps = {-number: 1 / mix.CHATS_PER_SECOND for number in range(1, 1 + _EMPTY_WARM_UP)}
    gaps |= {number: loaded.chats[number] - loaded.chats[number - 1] for number in numbers}
    chats = dict(zip(gaps, itertools.accumulate(gaps.values()), strict=True))
    setup = dataclasses.replace(
        loaded,
        seconds=max(chats.values()),
        chats=chats,
        without=frozenset(EXTRAS),
        logs=loaded.logs and loaded.logs.with_name(_EMPTY),
    )
    tries = (await run(setup)).tries
    if failed := [one for one in tries if one.detail or not one.first_token]:
        raise RuntimeError(f"a chat failed on the empty cluster: {failed[0]}")
    return [first_token_ms(one) for one in tries if one.number >= 0]


def _cell(figure: Figure) -> str:
    verdict = ": met" if figure.is_met else ": MISSED"
    return figure.value + (verdict if figure.target else "")
