"""Builds the part of a member's entry in /status that is the same on both proxies. No I/O."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import UNSET, UnsetType

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.lifecycle import State
from proxy_core.endpoints.stats import MemberStats
from proxy_core.status import MemberStatus, RankStatus
from registry.messages import LoadReport, RankReport


def member_status(endpoint: Endpoint, member: MemberStats) -> MemberStatus:
    pulled, computed = _prompt_tokens(endpoint, endpoint.ranks_of(member))
    is_missing = member not in endpoint.present_members
    return MemberStatus(
        address=str(endpoint.address),
        role=endpoint.role,
        state=(State.DOWN if is_missing else endpoint.lifecycle.state).value,
        reason="the engine has no such rank" if is_missing else endpoint.lifecycle.reason,
        in_flight=member.in_flight,
        requests=member.requests,
        tokens=sum([rank.tokens for rank in endpoint.ranks_of(member)]),
        recent_ms=member.timing.recent_ms,
        source="flag" if endpoint.named else "registration",
        dp_rank=UNSET if member.dp_rank is None else member.dp_rank,
        kv_address=str(endpoint.kv_address) if endpoint.kv_address else UNSET,
        deployment=endpoint.deployment or UNSET,
        revision=_listed(build.revision for build in endpoint.builds),
        version=_listed(build.version for build in endpoint.builds),
        group=endpoint.group or UNSET,
        independent=endpoint.is_independent or UNSET,
        ranks=_listed_ranks(endpoint) or UNSET,
        pulled_tokens=pulled,
        computed_tokens=computed,
    )


def _listed(values: Iterable[str]) -> str | UnsetType:
    return ", ".join(sorted(set(filter(None, values)))) or UNSET


def _prompt_tokens(
    endpoint: Endpoint, ranks: Iterable[Rank]
) -> tuple[int | UnsetType, int | UnsetType]:
    counts = [said for rank in ranks if (said := endpoint.prompt_tokens.get(rank.name))]
    if not counts:
        return UNSET, UNSET
    return sum(one.pulled for one in counts), sum(one.computed for one in counts)


def _listed_ranks(node: Endpoint) -> list[RankStatus]:
    """Describe the ranks in a DP proxy's heartbeat. Ranks that share a port get one entry."""
    if not (node.heartbeat and node.heartbeat.ranks):
        return []
    by_address: defaultdict[str, list[Rank]] = defaultdict(list)
    for rank in node.ranks:
        by_address[rank.engine_name].append(rank)
    return [_rank_status(node, report, by_address) for report in node.heartbeat.ranks]


def _rank_status(
    node: Endpoint, report: RankReport, by_address: dict[str, list[Rank]]
) -> RankStatus:
    name = report.address.removeprefix("https://")
    reported = node.load_reports.get(name) or LoadReport()
    loads = [(*node.load_of(rank), rank.ceiling) for rank in by_address[name]]
    pulled, computed = _prompt_tokens(node, by_address[name])
    is_ejected = report.state == State.UP and not by_address[name] and bool(node.resting_ranks)
    return RankStatus(
        address=report.address,
        state=State.EJECTED.value if is_ejected else report.state,
        reason="it has failed requests" if is_ejected else reported.reason,
        pulled_tokens=pulled,
        computed_tokens=computed,
        in_flight=sum([requests for requests, _, _ in loads]),
        tokens=sum([tokens for _, tokens, _ in loads]),
        nearly_full=any(tokens >= ceiling for _, tokens, ceiling in loads),
        busy_steps=reported.busy_steps,
        idle_steps=reported.idle_steps,
        idle_requests=reported.idle_requests,
    )
