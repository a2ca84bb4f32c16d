"""What /status says of a member."""

from collections import defaultdict
from typing import Any

from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.stats import MemberStats
from registry.messages import LoadReport, RankReport


def status_of(endpoint: Endpoint, member: MemberStats) -> dict[str, Any]:
    status: dict[str, Any] = {
        "address": str(endpoint.address),
        "role": endpoint.role,
        "state": endpoint.lifecycle.state.value,
        "reason": endpoint.lifecycle.reason,
        "in_flight": member.in_flight,
        "requests": member.requests,
        "tokens": sum([rank.tokens for rank in endpoint.ranks_of(member)]),
        "recent_ms": member.timing.recent_ms,
        "source": "flag" if endpoint.named else "registration",
        "transport": "http",
    }
    if member.dp_rank is not None:
        status["dp_rank"] = member.dp_rank
    if endpoint.group:
        status["group"] = endpoint.group
    if endpoint.kv_address:
        status["kv_address"] = str(endpoint.kv_address)
    if endpoint.heartbeat and endpoint.heartbeat.ranks:
        by_address: defaultdict[str, list[Rank]] = defaultdict(list)
        for rank in endpoint.ranks:
            by_address[rank.name.partition("/")[0]].append(rank)
        status["ranks"] = [_of_rank(endpoint, one, by_address) for one in endpoint.heartbeat.ranks]
    return status


def _of_rank(
    node: Endpoint, report: RankReport, by_address: dict[str, list[Rank]]
) -> dict[str, Any]:
    name = report.address.removeprefix("https://")
    said = node.load_reports.get(name) or LoadReport()
    loads = [(*node.load_of(rank), rank.ceiling) for rank in by_address[name]]
    return {
        "address": report.address,
        "state": report.state,
        "reason": said.reason,
        "in_flight": sum([requests for requests, _, _ in loads]),
        "tokens": sum([tokens for _, tokens, _ in loads]),
        "nearly_full": any(tokens >= ceiling for _, tokens, ceiling in loads),
        "busy_steps": said.busy_steps,
        "idle_steps": said.idle_steps,
        "idle_requests": said.idle_requests,
    }
