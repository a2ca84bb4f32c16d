"""Compare the routing policies on a trace of your traffic, in a model of the engines."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from lockstep_cli.arguments import Add, adder
from lockstep_cli.replay import arrivals, plot, prefill, trace
from lockstep_cli.replay.decode import DecodeModel, Decoders
from lockstep_cli.replay.report import Report
from pd_proxy.scheduling.line import PATIENCE
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES
from pd_proxy.settings import QUEUE_TIMEOUT
from proxy_core.config.help import introduce
from proxy_core.config.values import amount, count, positive_number, share
from proxy_core.errors import StartupError
from proxy_core.scheduling.simple import RoundRobin

_INTRODUCTION = """\
Compare the routing policies on a trace of your traffic. The requests run in a
model of the engines, so no engine is needed and every figure is simulated.

Example:
  lockstep replay trace.jsonl --groups 4 --ranks 8 --rate 32"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "TRACE [FLAGS]", _INTRODUCTION)
    parser.add_argument(
        "trace",
        type=Path,
        metavar="TRACE",
        help="file with one request per row, in Mooncake's JSON lines or Azure's CSV format",
    )
    _add_decoder_flags(adder(parser.add_argument_group("Describe the decoders")))
    _add_prefiller_flags(adder(parser.add_argument_group("Describe the prefillers")))
    _add_traffic_flags(adder(parser.add_argument_group("Change the traffic")))
    output = parser.add_argument_group("Choose the output")
    output.add_argument("--json", action="store_true", help="print JSON instead of tables")
    output.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="also draw the results in a .png, .svg or .pdf file. This needs matplotlib",
    )


def _add_decoder_flags(add: Add) -> None:
    add("--groups", count, "4", "N", "number of DP groups that decode")
    add("--ranks", count, "8", "N", "number of ranks in each DP group")
    add(
        "--step-ms", positive_number, "4.89", "MS", "milliseconds that a step takes with no context"
    )
    add(
        "--token-us",
        share,
        "0.1005",
        "US",
        "microseconds added to a step for each token of context on the group's most loaded rank",
    )
    add("--kv-capacity", count, None, "TOKENS", "tokens that fit on one rank (default: no limit)")
    add(
        "--max-per-rank",
        amount,
        "0",
        "N",
        "maximum number of requests on one rank at once; 0 means no limit",
    )


def _add_prefiller_flags(add: Add) -> None:
    add("--prefillers", count, "8", "N", "number of prefillers")
    add("--cache-blocks", amount, "2000", "N", "number of blocks in each prefiller's prefix cache")
    add(
        "--block-tokens",
        count,
        "512",
        "TOKENS",
        "number of tokens in a block, which is what one of the trace's hash_ids stands for",
    )
    add(
        "--prefill-speed",
        positive_number,
        "50000",
        "TOKENS",
        "uncached tokens that one prefiller computes per second",
    )


def _add_traffic_flags(add: Add) -> None:
    add(
        "--rate",
        positive_number,
        None,
        "RATE",
        "ignore the trace's timestamps, and send this many requests per second at random times",
    )
    add("--seed", amount, "0", "N", "random seed for --rate")
    add("--repeat", count, "1", "N", "how many times to run through the trace")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        plot.check(arguments.plot)
    rows = trace.read(arguments.trace, needs_times=arguments.rate is None)
    if arguments.rate is None and len(rows) > 1 and rows[0].arrival == rows[-1].arrival:
        raise StartupError(f"all requests in {arguments.trace} have the same time: give --rate")
    _check_block_size(rows, arguments.block_tokens)
    requests = arrivals.schedule(rows, arguments.repeat, arguments.rate, arguments.seed)
    decoders = Decoders(
        arguments.groups,
        arguments.ranks,
        arguments.step_ms / 1e3,
        arguments.token_us / 1e6,
        arguments.kv_capacity or math.inf,
        arguments.max_per_rank,
    )
    prefillers = prefill.Prefillers(
        arguments.prefillers,
        arguments.cache_blocks,
        arguments.block_tokens,
        arguments.prefill_speed,
    )
    report = Report(requests, decoders, prefillers)
    _simulate(report)
    if arguments.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        report.print_tables()
    if arguments.plot:
        plot.draw(report, arguments.plot)


def _check_block_size(rows: list[trace.Request], block_tokens: int) -> None:
    """Warn if most prompts have too many or too few hash_ids for blocks of this size."""
    hashed = [row for row in rows if row.blocks]
    odd = [row for row in hashed if abs(row.prompt_tokens / block_tokens - len(row.blocks)) > 1]
    if len(odd) > len(hashed) / 2:
        likely = sum(row.prompt_tokens for row in odd) / sum(len(row.blocks) for row in odd)
        print(
            f"lockstep: warning: one of these hash_ids stands for about {likely:.0f} tokens, "
            f"and not {block_tokens}: set --block-tokens",
            file=sys.stderr,
        )


def _simulate(report: Report) -> None:
    requests, prefillers = report.requests, report.prefillers
    for name, policy in DECODE_POLICIES.items():
        with _progress(f"decode, {name}", len(requests)) as advance:
            model = DecodeModel(report.decoders, policy(), PATIENCE * QUEUE_TIMEOUT)
            report.decode[name] = model.run(requests, advance)
    if not any(request.blocks for request in requests):
        return
    for name, policy in PREFILL_POLICIES.items():
        with _progress(f"prefill, {name}", len(requests)) as advance:
            report.prefill[name] = prefill.run(requests, prefillers, policy(), advance)
    # For comparison: the hit rate if all the prefillers' caches were one.
    blocks = prefillers.count * prefillers.cache_blocks
    pooled = dataclasses.replace(prefillers, count=1, cache_blocks=blocks)
    report.pooled_hit_rate = prefill.run(requests, pooled, RoundRobin(), lambda: None).hit_rate


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Show progress on stderr. Yields a function to call after each of the `total` requests."""
    console = Console(stderr=True)
    if not console.is_terminal:
        print(f"simulating {title}", file=sys.stderr, flush=True)
        yield lambda: None
        return
    with Progress(console=console, transient=True) as progress:
        task = progress.add_task(title, total=total)
        yield lambda: progress.advance(task)
