"""The flags of `lockstep replay`."""

import argparse
from pathlib import Path

from lockstep_cli.arguments import Add, adder
from lockstep_cli.replay.cells import UNITS
from pd_proxy.scheduling.policies import DECODE_POLICIES
from proxy_core.config.help import introduce
from proxy_core.config.values import amount, count, one_of, positive_number, seconds, share

CACHE_BLOCKS, CACHE_TOKENS = 2000, 1_024_000
THINK_TIME = 60

_INTRODUCTION = """\
Compare the routing policies on a trace of your traffic. The requests run in a
model of the engines, so no engine is needed and every figure is simulated.

Examples:
  lockstep replay trace.jsonl --groups 4 --ranks 8 --rate 32
  lockstep replay conversations/ --agents 64
  lockstep replay trace.jsonl --target-first-token 1 --target-tpot-ms 25"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "TRACE [FLAGS]", _INTRODUCTION)
    parser.add_argument(
        "trace",
        type=Path,
        metavar="TRACE",
        help="file or folder: from pd-proxy's --trace-file, in Mooncake's JSON lines or Azure's "
        "CSV format, or with AIPerf's sessions or kv-cache-tester's conversations",
    )
    _add_decoder_flags(adder(parser.add_argument_group("Describe the decoders")))
    _add_prefiller_flags(adder(parser.add_argument_group("Describe the prefillers")))
    _add_cache_flags(adder(parser.add_argument_group("Describe the caches and the hand-off")))
    _add_traffic_flags(adder(parser.add_argument_group("Change the traffic")))
    _add_sizing_flags(adder(parser.add_argument_group("Find the fewest prefillers and groups")))
    output = parser.add_argument_group("Choose the output")
    output.add_argument(
        "--both-roles",
        action="store_true",
        help="run each request through a prefiller and a decoder, as --agents does, instead of "
        "comparing the policies of each role apart",
    )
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
    speed = "uncached tokens that a rank computes per second when it prefills for itself"
    add("--local-prefill-speed", positive_number, "10000", "TOKENS", speed)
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
    add(
        "--prefill-speed",
        positive_number,
        "50000",
        "TOKENS",
        "uncached tokens that one prefiller computes per second",
    )


def _add_cache_flags(add: Add) -> None:
    size = f"tokens in each engine's prefix cache (default: {CACHE_TOKENS})"
    add("--cache-tokens", amount, None, "TOKENS", size)
    size = f"the same in blocks (default: {CACHE_BLOCKS}, unless the trace states its block size)"
    add("--cache-blocks", amount, None, "N", size)
    size = "tokens that one of the trace's hash_ids stands for, unless the trace states that"
    add("--block-tokens", count, "512", "TOKENS", size)
    add("--transfer-us", share, "2.8", "US", "microseconds to send a decoder a token that it lacks")
    add("--tokenize-us", share, "1.25", "US", "microseconds to tokenize one token of a prompt")


def _add_sizing_flags(add: Add) -> None:
    add("--target-first-token", positive_number, None, "SECONDS", "time to first token to meet")
    add("--target-tpot-ms", positive_number, None, "MS", "milliseconds per output token to meet")
    which = "percentile of the requests that must meet the targets, such as 95 (default: the mean)"
    add("--percentile", _percentile, None, "P", which)
    add(
        "--decode-policy",
        one_of(*DECODE_POLICIES),
        None,
        "NAME",
        "policy to search with (default: auto)",
    )


def _percentile(text: str) -> float:
    if not 1 <= (number := positive_number(text)) <= 100:
        raise ValueError(f"{text} is not a percentile from 1 to 100, such as 95")
    return number


def _add_traffic_flags(add: Add) -> None:
    agents = "run this many conversations at once. Each agent waits for its reply, and then thinks"
    add("--agents", count, None, "N", agents)
    longest = f"longest time that an agent thinks (default: {THINK_TIME})"
    add("--max-think-time", seconds, None, "SECONDS", longest)
    unit = f"unit of timestamps that are numbers: {', '.join(UNITS)} (default: that of the format)"
    add("--time-unit", one_of(*UNITS), None, "UNIT", unit)
    add(
        "--rate",
        positive_number,
        None,
        "RATE",
        "ignore the trace's timestamps, and send this many requests per second at random times",
    )
    add("--seed", amount, "0", "N", "random seed for --rate and --front-doors")
    doors = "send the requests to this many front doors in turn, which share state (default: 1)"
    add("--front-doors", count, None, "N", doors)
    add("--repeat", count, "1", "N", "how many times to run through the trace")
