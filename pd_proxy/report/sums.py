"""Adds all workers' figures up into one status. No I/O.

What is listed, and each member's health, stay as this worker sees them. So do the tokens on a
member and the load on a node's ranks, which include the other workers' already.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec import UNSET, Struct
from msgspec.structs import replace

from pd_proxy.report.figures import (
    MemberFigures,
    MemberKey,
    Requests,
    WorkerFigures,
    key_digest,
    member_key,
)
from pd_proxy.tenancy import ledger
from proxy_core.observe.recent import percentiles, summary
from proxy_core.status import (
    DeploymentStatus,
    KeyStatus,
    MemberStatus,
    PdStatus,
    TenantStatus,
    UsageLogStatus,
)
from registry.refusals import MOST_REFUSALS, Refusal

C = TypeVar("C", bound=Struct)
R = TypeVar("R", PdStatus, DeploymentStatus)


def summed(own: PdStatus, by_door: Sequence[Sequence[WorkerFigures]], secret: bytes) -> PdStatus:
    """The first worker of the first door is the one whose status is `own`."""
    workers = [one for door in by_door for one in door]
    doors = [door[0] for door in by_door]
    members = defaultdict[MemberKey, list[MemberFigures]](list)
    for member in (member for one in workers for member in one.members):
        members[member.key].append(member)
    return replace(
        _with_requests(own, [one.requests for one in workers]),
        deployments=[_deployment(one, workers, own.members) for one in own.deployments],
        members=[_member(one, members[member_key(one)]) for one in own.members],
        tenants=[_tenant(one, workers) for one in own.tenants],
        keys=[_key(one, key_digest(one, secret), workers) for one in own.keys],
        recent=summary([one.recent for one in workers]),
        buffered_bytes=sum(one.buffered_bytes for one in workers),
        kv_leases=sum(one.kv_leases for one in workers),
        members_turned_away=sum(one.members_turned_away for one in doors),
        dropped_messages=added_up(one.dropped_messages for one in doors),
        refused=_refusals(refusal for one in doors for refusal in one.refused),
        usage_log=_usage_log([one.usage_log for one in doors if one.usage_log]),
        state_error=_first(one.state_error for one in workers),
    )


def added_up(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for table in tables:
        sums.update(table)
    return dict(sums)


def _with_requests(own: R, workers: list[Requests]) -> R:
    oldest = filter(None, (one.oldest for one in workers))
    causes = dict.fromkeys(own.local_prefills, 0)
    return replace(
        own,
        in_flight=sum(one.in_flight for one in workers),
        oldest_request=max(oldest, key=lambda one: one.seconds, default=None),
        local_prefills=added_up([causes, *(one.local_prefills for one in workers)]),
        waiting=_counts([one.waiting for one in workers]),
        recovery=_counts([one.recovery for one in workers]),
    )


def _deployment(
    own: DeploymentStatus, workers: Sequence[WorkerFigures], members: list[MemberStatus]
) -> DeploymentStatus:
    findings = list(own.findings)
    # A member that is here has not been lost.
    known = {("lost", member.address) for member in members}
    for worker in workers:
        known |= {(one.kind, one.member) for one in findings}
        theirs = worker.findings.get(own.name, [])
        findings += [one for one in theirs if (one.kind, one.member) not in known]
    requests = [one.deployments[own.name] for one in workers if own.name in one.deployments]
    return replace(_with_requests(own, requests), findings=findings)


def _member(own: MemberStatus, workers: list[MemberFigures]) -> MemberStatus:
    timed = [(one.recent_ms, one.requests) for one in workers if one.recent_ms and one.requests]
    weight = sum(requests for _, requests in timed)
    return replace(
        own,
        in_flight=sum(one.in_flight for one in workers),
        requests=sum(one.requests for one in workers),
        hand_offs=UNSET if own.hand_offs is UNSET else sum(one.hand_offs for one in workers),
        recent_ms=round(sum(ms * n for ms, n in timed) / weight, 1) if timed else own.recent_ms,
    )


def _tenant(own: TenantStatus, workers: Sequence[WorkerFigures]) -> TenantStatus:
    parts = [one.tenants[own.name] for one in workers if own.name in one.tenants]
    return replace(
        own,
        in_flight=sum(one.in_flight for one in parts),
        queued=sum(one.queued for one in parts),
        suspended=sum(one.suspended for one in parts),
        first_token_ms=percentiles(one.first_token for one in parts),
        limited=added_up([dict.fromkeys(own.limited, 0), *(one.limited for one in parts)]),
        usage=ledger.by_model(usage for one in parts for usage in one.usage),
    )


def _key(own: KeyStatus, digest: bytes, workers: Sequence[WorkerFigures]) -> KeyStatus:
    uses = [one.keys[digest] for one in workers if digest in one.keys]
    idle_seconds = min((idle for _, idle in uses), default=None)
    return replace(own, requests=sum(requests for requests, _ in uses), idle_seconds=idle_seconds)


def _refusals(refusals: Iterable[Refusal]) -> list[Refusal]:
    alike = defaultdict[tuple[str, str], list[Refusal]](list)
    for one in sorted(refusals, key=lambda one: one.seconds_ago):
        alike[one.host, one.port].append(one)
    latest = sorted(list(alike)[:MOST_REFUSALS])
    return [replace(alike[key][0], count=sum(one.count for one in alike[key])) for key in latest]


def _usage_log(logs: list[UsageLogStatus]) -> UsageLogStatus | None:
    return replace(_counts(logs), error=_first(one.error for one in logs)) if logs else None


def _counts(structs: Sequence[C]) -> C:
    """Return the first, with the sums of all in its fields that are integers."""
    first = structs[0]
    names = [name for name in first.__struct_fields__ if type(getattr(first, name)) is int]
    return replace(first, **{n: sum(getattr(one, n) or 0 for one in structs) for n in names})


def _first(errors: Iterable[str]) -> str:
    return next(filter(None, errors), "")
