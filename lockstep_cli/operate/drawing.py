"""Draws a status as a summary and a tree. No I/O.

Every string is wrapped in `Text`, so that rich never reads a member's name or reason as markup.
"""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text
from rich.tree import Tree

from lockstep_cli.operate.doors import draw_doors
from lockstep_cli.operate.findings import Notice, findings, slowness
from lockstep_cli.operate.sections import Section, sections_of
from lockstep_cli.operate.tenants import draw_keys, draw_tenants
from lockstep_cli.operate.text import counted, duration, printable, some
from proxy_core.status import (
    DeploymentStatus,
    DpStatus,
    MemberStatus,
    OldestRequest,
    PdStatus,
    Percentiles,
    RankStatus,
    Recovery,
    RouteResume,
)

# A larger tree would not fit on a screen, so it is folded to the parts that need attention.
_MOST_RANKS = 32
_MOST_MEMBERS = 12
_INDENT = 4  # the columns by which rich indents each level of a tree
_WIDEST_NAME = 48
_BAR = 8
_LEVELS = "▁▂▃▄▅▆▇█"
_COLOURS = {
    "up": "green",
    "up, fault": "red",
    "down": "red",
    "ejected": "red",
    "drained": "blue",
    "paused": "blue",
}
_PHASES = {
    "paused": "held by the pause",
    "queue": "in the queue",
    "prefill": "in prefill",
    "hand_off": "in the hand-off",
    "decode": "in decode",
}


def draw(status: PdStatus | DpStatus, where: str, everything: bool) -> Group:
    sections = sections_of(status)
    parts: list[RenderableType] = [*_summary(status, where)]
    if notices := findings(status, sections, everything):
        parts += [Text(), *(line for notice in notices for line in _lines(notice))]
    if isinstance(status, PdStatus) and status.doors:
        parts += [Text(), *draw_doors(status, everything)]
    if isinstance(status, PdStatus) and status.tenants:
        parts += [Text(), *draw_tenants(status.tenants, everything)]
    parts += draw_keys(status.keys, everything)
    for section in sections:
        parts += [Text(), *_heading(section), _Members(status, section, everything).tree()]
    return Group(*parts)


def _summary(status: PdStatus | DpStatus, where: str) -> Iterator[Text]:
    kind = "DP proxy" if status.proxy == "dp" else "Front door"
    state = ("serving", "green") if status.serving else ("not serving", "bold red")
    reason = f": {printable(status.reason)}" if status.reason else ""
    yield Text.assemble((f"{kind} {where}", "bold"), "  ", state, reason)
    recent = status.recent
    yield _figure(
        "last 10 s",
        f"{recent.requests_per_second:,.1f} requests/s, {recent.tokens_per_second:,.0f} tokens/s; "
        f"{status.in_flight:,} open now",
    )
    if recent.first_token_ms:
        yield _figure("first token", _spread(recent.first_token_ms))
    if phases := recent.phases_ms:
        yield _figure(
            "  on average",
            f"queue {duration(phases.queue)} + prefill {duration(phases.prefill)} + "
            f"hand-off {duration(phases.hand_off)}",
        )
    if recent.per_token_ms:
        yield _figure("per token", _spread(recent.per_token_ms))
    if isinstance(status, PdStatus) and status.oldest_request:
        yield _oldest(status.oldest_request)
    if isinstance(status, PdStatus) and (status.tenants or status.recovery.suspensions):
        yield _recovery(status.recovery)


def _recovery(counts: Recovery) -> Text:
    retries = f"{counts.retries:,} {'retry' if counts.retries == 1 else 'retries'}"
    streams = f"{counted(counts.resumes, 'resume')}, {counted(counts.suspensions, 'suspension')}"
    restarts = f", {counted(counts.restarts, 'restart')}" if counts.restarts else ""
    return _figure("since start", f"{retries}, {streams}{restarts}")


def _lines(notice: Notice) -> Iterator[Text]:
    colour = "red" if notice.is_fault else "yellow"
    yield from (Text(f"! {printable(line)}", colour) for line in notice.lines)
    if notice.cure:
        yield Text.assemble(("  cure: ", "dim"), printable(notice.cure))


def _heading(section: Section) -> Iterator[Text]:
    if section.is_named:
        yield from _deployment(section.deployment)
    yield from _resume(section.deployment.resume)


def _resume(routes: list[RouteResume]) -> Iterator[Text]:
    if able := [one.route for one in routes if one.can_resume]:
        yield _figure("resumes", ", ".join(able))
    by_cure: dict[str, list[str]] = {}
    for one in routes:
        if one.can_resume is False:
            by_cure.setdefault(one.cure, []).append(one.route)
    for cure, paths in by_cure.items():
        yield _figure("cannot resume", printable(f"{', '.join(paths)}: {cure}"))


def _deployment(one: DeploymentStatus) -> Iterator[Text]:
    state = [("serving", "green")]
    if one.paused:
        state = [("paused", "blue")]
    elif not one.serving:
        state = [("not serving", "bold red"), (f": {printable(one.reason)}", "")]
    yield Text.assemble((f"Deployment {printable(one.name)}", "bold"), "  ", *state)
    connector = "no connector" if one.connector == "none" else f"{one.connector} connector"
    facts = f"{some(one.models) or 'none yet'}; {connector}; {one.in_flight:,} open now"
    weight = "" if one.weight is None else f"; weight {one.weight:g}"
    yield _figure("models", printable(facts + weight))
    if one.oldest_request:
        yield _oldest(one.oldest_request)


def _oldest(request: OldestRequest) -> Text:
    age, phase = duration(1000 * request.seconds), _PHASES.get(request.phase, request.phase)
    which = f"at {request.door}" if request.door else f"id {request.id}"
    return _figure("oldest open", printable(f"{age}, {phase} ({which})"))


def _figure(label: str, value: str) -> Text:
    return Text.assemble((f"  {label:<14}", "dim"), value)


def _spread(ms: Percentiles) -> str:
    return f"p50 {duration(ms.p50)}, p99 {duration(ms.p99)}"


class _Members:
    """Draws the tree of roles, groups, members and ranks, with its columns aligned."""

    def __init__(self, status: PdStatus | DpStatus, section: Section, everything: bool) -> None:
        self._status = status
        self._section = section
        self._everything = everything
        self._slow = slowness(section)
        decoding = [member for member in section.members if member.role != "prefill"]
        self._heaviest = max([1, *(r.tokens for m in decoding for r in m.ranks or [m])])
        # All the deployments share the screen, and their columns line up.
        members = status.members
        behind = [rank for member in members for rank in member.ranks or ()]
        self._every_rank = everything or len(behind) <= _MOST_RANKS
        depth = 2 + bool(behind) + any(member.group for member in members)
        longest = max([10, *(len(rank.name) for rank in (*members, *behind))])
        self._name_width = min(longest, _WIDEST_NAME) + depth * _INDENT

    def tree(self) -> Tree:
        columns = _columns("state", "open", "tokens", "latency", "idle")
        root = Tree(Text(f"{'':{self._name_width}} {columns}  load", "dim"), guide_style="dim")
        if self._status.proxy == "dp":
            self._add_role(root, "rank", "ranks", "token")
        else:
            if self._section.deployment.connector != "none" or self._section.with_role("prefill"):
                self._add_role(root, "prefill", "prefillers", "prompt")
            self._add_role(root, "decode", "decoders", "token")
        return root

    def _add_role(self, root: Tree, role: str, title: str, unit: str) -> None:
        members = self._section.with_role(role)
        tally = f"  {sum(m.is_up for m in members)} of {len(members)} up"
        if paused := sum(map(self._section.is_paused, members)):
            tally += f", {paused} paused"
        tally += f"; latency is per {unit}"
        branch = root.add(Text.assemble((title, "bold"), (tally, "dim")))
        shown = members
        if not self._everything and len(members) > _MOST_MEMBERS:
            shown = sorted(members, key=self._concern, reverse=True)[:_MOST_MEMBERS]
        groups: dict[str, Tree] = {}
        for member in shown:
            if member.group and member.group not in groups:
                nodes = counted(sum(other.group == member.group for other in members), "node")
                name = f"group {printable(member.group)}"
                groups[member.group] = branch.add(Text.assemble(name, (f"  {nodes}", "dim")))
            parent, depth = (groups[member.group], 3) if member.group else (branch, 2)
            self._add_member(parent, member, depth)
        if hidden := len(members) - len(shown):
            out = sum(not m.is_up for m in members) - sum(not m.is_up for m in shown)
            how = f"{out} not serving" if out else "all up"
            branch.add(Text(f"{hidden} more, {how}; --all shows them", "dim"))

    def _concern(self, member: MemberStatus) -> tuple[bool, bool, float, bool, int]:
        is_out = not (member.is_up or self._section.is_paused(member))
        slow = self._slow.get((member.role, member.name), 0)
        has_trouble = any(map(self._needs_a_look, member.ranks or ()))
        return is_out, member.address in self._section.at_fault, slow, has_trouble, member.tokens

    def _needs_a_look(self, rank: RankStatus) -> bool:
        return not (rank.is_up or self._section.is_paused(rank)) or bool(rank.nearly_full)

    def _add_member(self, parent: Tree, member: MemberStatus, depth: int) -> None:
        load = Text()
        if member.ranks and not self._every_rank:
            load = Text(self._profile(member.ranks), "cyan")
        elif member.role != "prefill" and not member.ranks:
            load = self._bar(member)
        latency = duration(member.recent_ms) if member.recent_ms else "-"
        notes = self._section.builds[member.address], "independent" if member.independent else ""
        if note := ", ".join(filter(None, notes)):
            load = Text.assemble(load, "  " if load else "", (printable(note), "dim"))
        mark = "slow" if (member.role, member.name) in self._slow else ""
        if member.address in self._section.at_fault:
            mark = "fault"
        node = parent.add(self._row(member, depth, load, latency, mark))
        for rank in member.ranks or ():
            if self._every_rank or self._needs_a_look(rank):
                node.add(self._row(rank, depth + 1, self._bar(rank)))

    def _row(
        self, rank: RankStatus, depth: int, load: Text, latency: str = "", mark: str = ""
    ) -> Text:
        name = printable(rank.name).ljust(self._name_width - depth * _INDENT)
        is_paused = self._section.is_paused(rank)
        state = "paused" if is_paused else printable(rank.state)
        if rank.is_up and (mark or rank.nearly_full):
            state += f", {mark or 'full'}"
        busy_steps, idle_steps = rank.busy_steps or 0, rank.idle_steps or 0
        steps = busy_steps + idle_steps
        idle = f"{idle_steps / steps:.0%}" if steps else ""
        columns = _columns(state, f"{rank.in_flight:,}", f"{rank.tokens:,}", latency, idle)
        row = Text.assemble(f"{name} {columns}  ", load)
        row.stylize(_COLOURS.get(state, "yellow"), len(name) + 1, len(name) + 1 + len(state))
        row.rstrip()
        if rank.reason and not is_paused:
            row.append(f"\n{printable(rank.reason)}", "yellow")
        return row

    def _bar(self, rank: RankStatus) -> Text:
        filled = round(_BAR * rank.tokens / self._heaviest)
        return Text.assemble(("━" * filled, "cyan"), ("·" * (_BAR - filled), "dim"))

    def _profile(self, ranks: Sequence[RankStatus]) -> str:
        """Draw each rank's load as one character, which is taller for more tokens."""
        top = len(_LEVELS) - 1
        return "".join(_LEVELS[round(top * r.tokens / self._heaviest)] for r in ranks)


def _columns(state: str, requests: str, tokens: str, latency: str, idle: str) -> str:
    return f"{state:<9}{requests:>5}{tokens:>10}{latency:>8}{idle:>5}"
