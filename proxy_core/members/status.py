"""What /status says of a member."""

from collections import defaultdict
from typing import Any

from proxy_core.members.engine import Engine, Member
from proxy_core.routing.books import RankBooks
from registry.messages import RankLoad, RankReport


def status_of(member: Member) -> dict[str, Any]:
    engine = member.engine
    status: dict[str, Any] = {
        "address": str(engine.address),
        "role": engine.role,
        "state": engine.state.value,
        "reason": engine.reason,
        "in_flight": member.in_flight,
        "requests": member.requests,
        "tokens": member.tokens,
        "recent_ms": member.timing.recent_ms,
        "source": "flag" if engine.named else "registration",
        "transport": "link" if engine.ready_link else "http",
    }
    if member.dp_rank is not None:
        status["dp_rank"] = member.dp_rank
    if engine.group:
        status["group"] = engine.group
    if engine.kv_address:
        status["kv_address"] = str(engine.kv_address)
    if engine.heartbeat and engine.heartbeat.ranks:
        by_address: defaultdict[str, list[RankBooks]] = defaultdict(list)
        for rank in engine.books.ranks:
            by_address[rank.place.name.partition("/")[0]].append(rank)
        status["ranks"] = [_of_rank(engine, one, by_address) for one in engine.heartbeat.ranks]
    return status


def _of_rank(
    node: Engine, report: RankReport, by_address: dict[str, list[RankBooks]]
) -> dict[str, Any]:
    name = report.address.removeprefix("https://")
    said = node.load.get(name) or RankLoad()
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
