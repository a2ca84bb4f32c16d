"""What /status says of a member."""

from collections import defaultdict
from typing import Any

from proxy_core.endpoints.endpoint import Endpoint, Member
from proxy_core.scheduling.load import RankLoad
from registry.messages import LoadReport, RankReport


def status_of(member: Member) -> dict[str, Any]:
    endpoint = member.endpoint
    status: dict[str, Any] = {
        "address": str(endpoint.address),
        "role": endpoint.role,
        "state": endpoint.state.value,
        "reason": endpoint.reason,
        "in_flight": member.in_flight,
        "requests": member.requests,
        "tokens": member.tokens,
        "recent_ms": member.timing.recent_ms,
        "source": "flag" if endpoint.named else "registration",
        "transport": "link" if endpoint.ready_link else "http",
    }
    if member.dp_rank is not None:
        status["dp_rank"] = member.dp_rank
    if endpoint.group:
        status["group"] = endpoint.group
    if endpoint.kv_address:
        status["kv_address"] = str(endpoint.kv_address)
    if endpoint.heartbeat and endpoint.heartbeat.ranks:
        by_address: defaultdict[str, list[RankLoad]] = defaultdict(list)
        for rank in endpoint.books.ranks:
            by_address[rank.place.name.partition("/")[0]].append(rank)
        status["ranks"] = [_of_rank(endpoint, one, by_address) for one in endpoint.heartbeat.ranks]
    return status


def _of_rank(
    node: Endpoint, report: RankReport, by_address: dict[str, list[RankLoad]]
) -> dict[str, Any]:
    name = report.address.removeprefix("https://")
    said = node.load.get(name) or LoadReport()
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
