"""Finds the problems in a status that would explain slow or failing requests. No I/O."""

import statistics
from collections.abc import Iterator, Sequence

from lockstep_cli.operate.text import counted, duration
from proxy_core.status import MemberStatus, PdStatus, RankStatus, Status

# pd_proxy/page.html uses the same thresholds.
_SLOW_RATIO = 1.5
_SLOW_BY_MS = 5
_HEAVY_RATIO = 2
_HEAVY_BY_TOKENS = 10_000
_LOOP_LAG_MS = 100

NOUNS = {"prefill": "prefiller", "decode": "decoder", "rank": "rank"}
_NAMED = 3


def slowness(status: Status) -> dict[tuple[str, str], float]:
    """Map each slow member's role and name to its latency divided by the median of its role."""
    ratios = {}
    for role in NOUNS:
        timed = [(m.name, m.recent_ms) for m in status.with_role(role) if m.is_up and m.recent_ms]
        # With only two members, the low median compares the slow one with the fast one.
        usual = statistics.median_low([ms for _, ms in timed] or [0])
        for name, ms in timed:
            if ms >= max(usual * _SLOW_RATIO, usual + _SLOW_BY_MS):
                ratios[role, name] = ms / usual
    return ratios


def findings(status: Status) -> list[str]:
    """Return one line for each kind of problem, however many members have it."""
    return [*_of_members(status), *_of_ranks(status), *_of_the_proxy(status)]


def _of_members(status: Status) -> Iterator[str]:
    slow = sorted(slowness(status).items(), key=lambda item: -item[1])
    for role, noun in NOUNS.items():
        if out := [f"{m.name} ({m.state})" for m in status.with_role(role) if not m.is_up]:
            yield f"{counted(len(out), noun)} not serving: {_some(out)}"
        if names := [f"{name} ({ratio:.1f}x)" for (of, name), ratio in slow if of == role]:
            yield f"{counted(len(names), noun)} slower than the rest: {_some(names)}"


def _of_ranks(status: Status) -> Iterator[str]:
    groups: list[list[tuple[str, RankStatus]]] = [
        [named for member in group for named in _named_ranks(member)]
        for group in (*_decode_groups(status), status.with_role("rank"))
    ]
    if full := [name for ranks in groups for name, rank in ranks if rank.nearly_full]:
        yield f"{counted(len(full), 'rank')} nearly out of KV cache: {_some(full)}"
    heavy = []
    for ranks in filter(None, groups):
        mean = statistics.fmean(rank.tokens for _, rank in ranks)
        name, rank = max(ranks, key=lambda named: named[1].tokens)
        if rank.tokens >= max(mean * _HEAVY_RATIO, mean + _HEAVY_BY_TOKENS):
            heavy.append(f"{name} ({rank.tokens / mean:.1f}x)")
    if heavy:
        yield f"{counted(len(heavy), 'rank')} far above the group's mean load: {_some(heavy)}"


def _of_the_proxy(status: Status) -> Iterator[str]:
    if isinstance(status, PdStatus):
        if waiting := status.waiting.prefiller:
            yield f"{counted(waiting, 'request')} queued for a prefiller"
        if waiting := status.waiting.decoder:
            yield f"{counted(waiting, 'request')} queued for a decoder"
        if addresses := status.held_out.turned_away:
            yield f"Removed by an operator, but sending heartbeats: {_some(addresses)}"
    if errors := status.recent.errors_per_second:
        yield f"{errors:.1f} requests a second are failing"
    if (lag := status.recent.loop_lag_ms) >= _LOOP_LAG_MS:
        yield f"This proxy is short of CPU: its event loop ran {duration(lag)} late"


def _decode_groups(status: Status) -> list[list[MemberStatus]]:
    """Group the decoders whose ranks may step together: by --group, or else by address."""
    groups: dict[tuple[str, str], list[MemberStatus]] = {}
    for member in status.with_role("decode"):
        key = ("group", member.group) if member.group else ("address", member.address)
        groups.setdefault(key, []).append(member)
    return [*groups.values()]


def _named_ranks(member: MemberStatus) -> list[tuple[str, RankStatus]]:
    behind = [(f"{rank.name} on {member.name}", rank) for rank in member.ranks or ()]
    return behind or [(member.name, member)]


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
