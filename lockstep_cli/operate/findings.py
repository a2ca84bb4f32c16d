"""Finds the problems in a status that would explain slow or failing requests. No I/O."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lockstep_cli.operate.sections import Section
from lockstep_cli.operate.text import NAMED, counted, duration, some
from proxy_core.status import DpStatus, Finding, MemberStatus, PdStatus, RankStatus

# pd_proxy/report/page.html uses the same thresholds, and the same words.
_SLOW_RATIO = 1.5
_SLOW_BY_MS = 5
_HEAVY_RATIO = 2
_HEAVY_BY_TOKENS = 10_000
_LOOP_LAG_MS = 100
_REFUSALS_SHOWN = 5

NOUNS = {"prefill": "prefiller", "decode": "decoder", "rank": "rank"}


class Notice(NamedTuple):
    """Problems of one kind, and the cure that they share."""

    lines: list[str]
    cure: str = ""
    is_fault: bool = False


def slowness(section: Section) -> dict[tuple[str, str], float]:
    """Map each slow member's role and name to its latency divided by the median of its role."""
    ratios = {}
    for role in NOUNS:
        timed = [(m.name, m.recent_ms) for m in section.with_role(role) if m.is_up and m.recent_ms]
        # With only two members, the low median compares the slow one with the fast one.
        usual = statistics.median_low([ms for _, ms in timed] or [0])
        for name, ms in timed:
            if ms >= max(usual * _SLOW_RATIO, usual + _SLOW_BY_MS):
                ratios[role, name] = ms / usual
    return ratios


def findings(
    status: PdStatus | DpStatus, sections: list[Section], everything: bool
) -> list[Notice]:
    """Return one notice for each kind of problem in a deployment, however many members have it."""
    notices = _worded(status.findings, everything) if isinstance(status, PdStatus) else []
    notices += [*_of_the_config(status), *_of_the_usage_log(status), *_of_the_state(status)]
    notices += _of_refusals(status, everything)
    for section in sections:
        prefix = f"{section.deployment.name}: " if section.is_named else ""
        found = [*_of_the_pause(section)] if isinstance(status, PdStatus) else []
        found += [*_of_members(section), *_reported(section, everything)]
        found += (Notice([line]) for line in (*_of_ranks(section), *_of_queues(section)))
        notices += (one._replace(lines=[prefix + line for line in one.lines]) for one in found)
    return [*notices, *(Notice([line]) for line in _of_the_proxy(status))]


def _of_the_state(status: PdStatus | DpStatus) -> Iterator[Notice]:
    if error := status.state_error:
        line = f"A restart would forget the latest changes: cannot write a state file: {error}"
        yield Notice([line], "make room on its disk, or mend --state-dir", is_fault=True)
    if not isinstance(status, PdStatus):
        return
    # Those that still send heartbeats have a notice of their own.
    if silent := [one for one in status.held_out.removed if one not in status.held_out.turned_away]:
        cure = "`lockstep drain ADDRESS --undo` puts one back"
        yield Notice([f"Removed by an operator: {some(silent)}"], cure)


def _of_the_config(status: PdStatus | DpStatus) -> Iterator[Notice]:
    if not (isinstance(status, PdStatus) and status.config):
        return
    if error := status.config.error:
        line = f"The latest reload was refused, and changed nothing: {error}"
        yield Notice([line], "mend the config file, and reload again", is_fault=True)
    if keys := status.config.needs_restart:
        line = f"Changed in the config file, but not in effect: {', '.join(keys)}"
        yield Notice([line], "restart this proxy")


def _of_the_usage_log(status: PdStatus | DpStatus) -> Iterator[Notice]:
    if not (isinstance(status, PdStatus) and (log := status.usage_log)):
        return
    if log.error:
        line = f"The usage log is {counted(log.unwritten, 'line')} behind: {log.error}"
        yield Notice([line], "make room on its disk, or mend its path", is_fault=True)
    if log.dropped:
        yield Notice([f"The usage log has lost {counted(log.dropped, 'line')} since the start"])


def _of_refusals(status: PdStatus | DpStatus, everything: bool) -> Iterator[Notice]:
    shown = status.refused if everything else status.refused[:_REFUSALS_SHOWN]
    for one in shown:
        times = "once" if one.count == 1 else f"{one.count} times"
        yield Notice([f"Refused {one.host} at {one.port}, {times}"], one.cure)
    if more := len(status.refused) - len(shown):
        yield Notice([f"and {more} more"])


def _of_the_pause(section: Section) -> Iterator[Notice]:
    deployment = section.deployment
    if deployment.paused:
        held = counted(deployment.waiting.pause or 0, "request")
        query = f"?deployment={deployment.name}" if section.is_named else ""
        cure = f"POST /resume{query} when the engines are ready"
        yield Notice([f"Paused, and holding {held}"], cure)
    elif section.is_named and not deployment.serving:
        yield Notice(["Not serving"], is_fault=True)


def _of_members(section: Section) -> Iterator[Notice]:
    slow = sorted(slowness(section).items(), key=lambda item: -item[1])
    cures = {one.member: one.cure for one in section.deployment.findings if one.kind == "down"}
    # That finding says more than the state does.
    refusing = {one.member for one in section.deployment.findings if one.kind == "key"}
    for role, noun in NOUNS.items():
        out = [
            member
            for member in section.with_role(role)
            if not (member.is_up or section.is_paused(member) or member.address in refusing)
        ]
        if names := [f"{member.name} ({member.state})" for member in out]:
            cure = next((cures[member.address] for member in out if member.address in cures), "")
            line = f"{counted(len(out), noun)} not serving: {some(names)}"
            yield Notice([line], cure, is_fault=bool(cure))
        if names := [f"{name} ({ratio:.1f}x)" for (of, name), ratio in slow if of == role]:
            yield Notice([f"{counted(len(names), noun)} slower than the rest: {some(names)}"])


def _reported(section: Section, everything: bool) -> list[Notice]:
    """Word the proxy's own findings, except those that `_of_members` has covered."""
    out = {member.address for member in section.members if not member.is_up}
    found = section.deployment.findings
    return _worded([it for it in found if it.kind != "down" or it.member not in out], everything)


def _worded(found: list[Finding], everything: bool) -> list[Notice]:
    alike: defaultdict[tuple[str, str], dict[str, list[str]]] = defaultdict(dict)
    for one in found:
        members = alike[one.level, one.cure].setdefault(one.problem, [])
        if one.member not in one.problem:
            members.append(one.member)
    notices = []
    for (level, cure), problems in alike.items():
        lines = [f"{some(who)}: {problem}" if who else problem for problem, who in problems.items()]
        if not everything and len(lines) > NAMED + 1:
            lines[NAMED:] = [f"and {len(lines) - NAMED} more like these"]
        notices.append(Notice(lines, cure, level == "fault"))
    return notices


def _of_ranks(section: Section) -> Iterator[str]:
    decoding = [member for member in section.members if member.role != "prefill"]
    if full := [name for m in decoding for name, rank in _named_ranks(m) if rank.nearly_full]:
        yield f"{counted(len(full), 'rank')} nearly out of KV cache: {some(full)}"
    heavy = []
    for group in _groups(section):
        ranks = [named for member in group for named in _named_ranks(member)]
        mean = statistics.fmean(rank.tokens for _, rank in ranks)
        name, rank = max(ranks, key=lambda named: named[1].tokens)
        if rank.tokens >= max(mean * _HEAVY_RATIO, mean + _HEAVY_BY_TOKENS):
            heavy.append(f"{name} ({rank.tokens / mean:.1f}x)")
    if heavy:
        yield f"{counted(len(heavy), 'rank')} far above the group's mean load: {some(heavy)}"


def _of_queues(section: Section) -> Iterator[str]:
    waiting = section.deployment.waiting
    for count, noun in ((waiting.prefiller, "prefiller"), (waiting.decoder, "decoder")):
        if count:
            yield f"{counted(count, 'request')} queued for a {noun}"


def _of_the_proxy(status: PdStatus | DpStatus) -> Iterator[str]:
    if isinstance(status, PdStatus) and (addresses := status.held_out.turned_away):
        yield f"Removed by an operator, but sending heartbeats: {some(addresses)}"
    if errors := status.recent.errors_per_second:
        yield f"{errors:.1f} requests a second are failing"
    if (lag := status.recent.loop_lag_ms) >= _LOOP_LAG_MS:
        doors = status.doors if isinstance(status, PdStatus) else []
        busiest = max(doors, key=lambda door: door.loop_lag_ms, default=None)
        who = f"The front door {busiest.name}" if busiest else "This proxy"
        yield f"{who} is short of CPU: its event loop ran {duration(lag)} late"


def _groups(section: Section) -> list[list[MemberStatus]]:
    """Group the members whose ranks may step together: by --group, or else by address."""
    groups: defaultdict[tuple[str, str], list[MemberStatus]] = defaultdict(list)
    for member in section.with_role("decode"):
        if not member.independent:
            key = ("group", member.group) if member.group else ("address", member.address)
            groups[key].append(member)
    own_ranks = [] if section.has_independent_ranks else section.with_role("rank")
    return [group for group in (*groups.values(), own_ranks) if group]


def _named_ranks(member: MemberStatus) -> list[tuple[str, RankStatus]]:
    behind = [(f"{rank.name} on {member.name}", rank) for rank in member.ranks or ()]
    return behind or [(member.name, member)]
