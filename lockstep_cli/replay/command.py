"""Compare the routing policies on a trace of your traffic, in a model of the engines."""

import argparse
import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterator
from itertools import chain

from rich.console import Console
from rich.progress import Progress

from lockstep_cli.replay import arrivals, plot, prefill, sessions, sizing, trace
from lockstep_cli.replay.cluster import STICKY, Cluster, ClusterModel, Traffic
from lockstep_cli.replay.decode import Decoders
from lockstep_cli.replay.flags import CACHE_BLOCKS, CACHE_TOKENS, THINK_TIME
from lockstep_cli.replay.flags import add_flags as add_flags
from lockstep_cli.replay.outcome import Outcome
from lockstep_cli.replay.prompts import turns_of
from lockstep_cli.replay.report import Report
from lockstep_cli.replay.trace import Request
from pd_proxy.scheduling.policies import DECODE_POLICIES, PREFILL_POLICIES, new_policy
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.errors import StartupError
from proxy_core.scheduling.simple import RoundRobin

_THROUGH_BOTH_ROLES = ("round-robin", "least-tokens", "barrier", STICKY, "auto")
# A trace whose requests per second are outside this range was probably read in the wrong unit.
_SLOWEST_LIKELY, _FASTEST_LIKELY = 0.01, 100


def run(arguments: argparse.Namespace) -> None:
    targets = _targets(arguments)
    _refuse_useless_flags(arguments, is_search=targets is not None)
    if arguments.plot:
        plot.check(arguments.plot)
    lists = _requests(arguments)
    requests = [request for one in lists for request in one]
    if (targets or arguments.agents or arguments.both_roles) and not any(
        r.blocks for r in requests
    ):
        _warn("the trace has no hash_ids, so no prompt is ever found in a cache")
    turns = turns_of(lists, arguments.block_tokens)
    think_time = THINK_TIME if arguments.max_think_time is None else arguments.max_think_time
    traffic = Traffic(turns, arguments.agents or 0, think_time)
    report = Report(traffic, _cluster(arguments, requests[0].block_tokens))
    if targets:
        _search(report, targets, arguments.decode_policy or "auto")
    elif arguments.agents or arguments.both_roles:
        # Only agents have conversations to stick to a rank.
        for name in (one for one in _THROUGH_BOTH_ROLES if arguments.agents or one != STICKY):
            report.sessions[name] = _play(name, ClusterModel(report.cluster, name), traffic)
    else:
        _compare_each_role(report)
    if arguments.json:
        print(json.dumps(report.as_json(), indent=2))
    else:
        report.print_tables()
    if arguments.plot:
        plot.draw(report, arguments.plot)
    if report.search and not report.search.fewest:
        first_token, tpot = map(min, zip(*report.search.tried.values(), strict=True))
        raise StartupError(
            "no size meets the targets, and more engines no longer help: the best were "
            f"{first_token:.3g} s to the first token and {1e3 * tpot:.3g} ms per token"
        )


def _refuse_useless_flags(arguments: argparse.Namespace, is_search: bool) -> None:
    a_target = "--target-first-token or --target-tpot-ms"
    are_roles_apart = not (is_search or arguments.agents or arguments.both_roles)
    for flag, is_useless, why in (
        ("--rate", arguments.agents, "with --agents, who each wait for their reply"),
        ("--max-think-time", not arguments.agents, "without --agents"),
        ("--front-doors", are_roles_apart, "without --agents or --both-roles"),
        ("--plot", is_search, "in a search for a size"),
        ("--percentile", not is_search, f"without {a_target}"),
        ("--decode-policy", not is_search, f"without {a_target}: all the policies are compared"),
        ("--cache-blocks", arguments.cache_tokens is not None, "with --cache-tokens"),
    ):
        if is_useless and getattr(arguments, flag[2:].replace("-", "_")) is not None:
            raise StartupError(f"{flag} has no use {why}")


def _targets(arguments: argparse.Namespace) -> sizing.Targets | None:
    first_token, tpot_ms = arguments.target_first_token, arguments.target_tpot_ms
    if first_token or tpot_ms:
        tpot = tpot_ms / 1e3 if tpot_ms else math.inf
        return sizing.Targets(first_token or math.inf, tpot, arguments.percentile)
    return None


def _requests(arguments: argparse.Namespace) -> list[list[Request]]:
    """Return the agents' conversations, or else one list of requests with their arrival times."""
    path, needs_times = arguments.trace, arguments.rate is None
    read = trace.read(path, needs_times, arguments.time_unit)
    rows = read.requests
    _check_block_size([*rows, *chain(*read.conversations, *read.sessions)], arguments.block_tokens)
    conversations = read.conversations or sessions.conversations_of(
        read.sessions, arguments.block_tokens
    )
    if read.sessions and not arguments.agents:
        return [_timed_turns(conversations, arguments)]
    if needs_times and len(rows) > 1:
        if rows[0].arrival == rows[-1].arrival and not arguments.agents:
            raise StartupError(f"all requests in {path} have the same time: give --rate")
        _check_rate(len(rows), rows[-1].arrival - rows[0].arrival)
    if arguments.agents:
        conversations = conversations or arrivals.conversations_in(rows, arguments.block_tokens)
        if (count := len(conversations) * arguments.repeat) < arguments.agents:
            _warn(f"there are conversations for only {count} of the agents: raise --repeat")
        return list(arrivals.repeated(conversations, arguments.repeat))
    if not rows:
        raise StartupError(f"{path} holds conversations: say with --agents how many run at once")
    return [arrivals.schedule(rows, arguments.repeat, arguments.rate, arguments.seed)]


def _timed_turns(
    conversations: list[list[Request]], arguments: argparse.Namespace
) -> list[Request]:
    """Without agents, every policy gets each turn at the same time."""

    def reply_time(turn: Request) -> float:
        step: float = arguments.step_ms / 1e3 + turn.prompt_tokens * arguments.token_us / 1e6
        return turn.output_tokens * step

    rate, seed, repeat = arguments.rate, arguments.seed, arguments.repeat
    if rate:
        conversations, repeat = list(arrivals.repeated(conversations, repeat)), 1
    elif not all(turns[0].is_timed for turns in conversations):
        raise StartupError(
            f"a session in {arguments.trace} has no timestamp: give --rate or --agents"
        )
    elif len(conversations) > 1 and len({turns[0].arrival for turns in conversations}) == 1:
        raise StartupError(
            f"all sessions in {arguments.trace} begin at the same time: give --rate or --agents"
        )
    return arrivals.schedule(
        sessions.timed(conversations, rate, seed, reply_time), repeat, None, seed
    )


def _cluster(arguments: argparse.Namespace, stated_block_tokens: float | None) -> Cluster:
    if arguments.cache_tokens is not None:
        cache = arguments.cache_tokens
    elif arguments.cache_blocks is not None:
        cache = round(arguments.cache_blocks * (stated_block_tokens or arguments.block_tokens))
    else:
        cache = CACHE_TOKENS if stated_block_tokens else CACHE_BLOCKS * arguments.block_tokens
    kv_capacity = arguments.kv_capacity or math.inf
    decoders = Decoders(
        arguments.groups,
        arguments.ranks,
        arguments.step_ms / 1e3,
        arguments.token_us / 1e6,
        min(cache, arguments.kv_capacity or cache),
        arguments.local_prefill_speed,
        kv_capacity,
        arguments.max_per_rank,
    )
    prefillers = prefill.Prefillers(arguments.prefillers, cache, arguments.prefill_speed)
    times = arguments.transfer_us / 1e6, arguments.tokenize_us / 1e6
    return Cluster(prefillers, decoders, *times, arguments.front_doors or 1, arguments.seed)


def _check_rate(requests: int, seconds: float) -> None:
    if seconds and not _SLOWEST_LIKELY <= (requests - 1) / seconds <= _FASTEST_LIKELY:
        _warn(
            f"these {requests:,} requests arrive within {seconds:,.3f} s, an unlikely rate: "
            "if the timestamps were misread, give their unit with --time-unit, such as s"
        )


def _check_block_size(rows: list[Request], block_tokens: int) -> None:
    """Warn if most prompts have too many or too few hash_ids for blocks of this size."""
    hashed = [(row, sum(map(len, row.blocks))) for row in rows if row.blocks]
    odd = [
        (row.prompt_tokens, ids)
        for row, ids in hashed
        if abs(row.prompt_tokens / (row.block_tokens or block_tokens) - ids) > 1
    ]
    if len(odd) > len(hashed) / 2:
        likely = sum(tokens for tokens, _ in odd) / sum(ids for _, ids in odd)
        stated = hashed[0][0].block_tokens
        _warn(
            f"one of these hash_ids stands for about {likely:.0f} tokens, and not "
            f"{stated or block_tokens:g}: {'check block_size' if stated else 'set --block-tokens'}"
        )


def _warn(message: str) -> None:
    print(f"lockstep: warning: {message}", file=sys.stderr)


def _compare_each_role(report: Report) -> None:
    [turns], prefillers = report.traffic.conversations, report.cluster.prefillers
    for name in DECODE_POLICIES:
        model = ClusterModel(report.cluster, name, decode_only=True)
        report.decode[name] = _play(f"decode, {name}", model, report.traffic)
    if not any(turn.segments for turn in turns):
        return
    for name in PREFILL_POLICIES:
        policy = new_policy(name, Timings(), PrefixIndex())
        with _progress(f"prefill, {name}", len(turns)) as advance:
            report.prefill[name] = prefill.run(turns, prefillers, policy, advance)
    # For comparison: the hit rate if all the prefillers' caches were one.
    tokens = prefillers.count * prefillers.cache_tokens
    pooled = dataclasses.replace(prefillers, count=1, cache_tokens=tokens)
    report.pooled_hit_rate = prefill.run(turns, pooled, RoundRobin(), lambda: None).hit_rate


def _search(report: Report, targets: sizing.Targets, policy: str) -> None:
    cluster = report.cluster

    def play(size: sizing.Size) -> Outcome:
        resized = dataclasses.replace(
            cluster,
            prefillers=dataclasses.replace(cluster.prefillers, count=size.prefillers),
            decoders=dataclasses.replace(cluster.decoders, groups=size.groups),
        )
        title = f"{policy}, prefillers: {size.prefillers}, groups: {size.groups}"
        return _play(title, ClusterModel(resized, policy), report.traffic)

    report.search = sizing.Search(targets, policy, cluster.decoders.ranks, play)
    report.search.run(sizing.Size(cluster.prefillers.count, cluster.decoders.groups))


def _play(title: str, model: ClusterModel, traffic: Traffic) -> Outcome:
    with _progress(title, traffic.requests) as advance:
        return model.run(traffic, advance)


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
