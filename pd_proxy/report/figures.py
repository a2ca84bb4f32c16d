"""What one worker contributes to the status of the whole service. No I/O.

It may go through the store, so each field is copied by name. Nothing that a client, an engine or
the config file has worded goes to another door.
"""

import hmac

from msgspec import Struct
from msgspec.structs import replace

from proxy_core.observe.observer import Observer
from proxy_core.observe.recent import Figures, Past, Spread
from proxy_core.status import (
    DeploymentStatus,
    Finding,
    KeyStatus,
    MemberStatus,
    ModelUsage,
    OldestRequest,
    PdStatus,
    Recovery,
    UsageLogStatus,
    Waiting,
)
from registry.refusals import Refusal

# A worker may miss these, since it learns them from its own requests, or was started later. They
# quote no engine.
_SHARED_FINDINGS = "kv_not_pulled", "no_hand_off", "pair", "prompt", "lost"

MemberKey = tuple[str, str, str]


class Requests(Struct):
    """Those of one deployment, or of all."""

    in_flight: int
    oldest: OldestRequest | None
    local_prefills: dict[str, int]
    waiting: Waiting
    recovery: Recovery


class MemberFigures(Struct, array_like=True):
    key: MemberKey
    state: str
    in_flight: int
    requests: int
    hand_offs: int
    recent_ms: float | None


class TenantFigures(Struct, array_like=True):
    in_flight: int
    queued: int
    suspended: int
    first_token: Spread
    limited: dict[str, int]
    usage: list[ModelUsage]


class WorkerFigures(Struct, kw_only=True):
    """Doors of two releases exchange these during an upgrade, so a new field needs a default."""

    requests: Requests
    deployments: dict[str, Requests]
    findings: dict[str, list[Finding]]  # by deployment
    members: list[MemberFigures]
    tenants: dict[str, TenantFigures]  # without those that have done nothing
    keys: dict[bytes, tuple[int, float]]  # the requests and the idle seconds, by `key_digest`
    recent: Figures
    past: Past  # empty unless it was asked for
    buffered_bytes: int
    kv_leases: int
    state_error: str
    # The rest are those of the whole door, so they must not be summed over siblings.
    members_turned_away: int
    dropped_messages: dict[str, int]
    refused: list[Refusal]
    usage_log: UsageLogStatus | None


def figures_of(
    status: PdStatus, observer: Observer, secret: bytes, with_past: bool
) -> WorkerFigures:
    """`status` is that of this worker alone. Only a sibling may be given the result as it is."""
    return WorkerFigures(
        requests=_requests(status),
        deployments={one.name: _requests(one) for one in status.deployments},
        findings={
            one.name: [it for it in one.findings if it.kind in _SHARED_FINDINGS]
            for one in status.deployments
        },
        members=[
            MemberFigures(
                member_key(m), m.state, m.in_flight, m.requests, m.hand_offs or 0, m.recent_ms
            )
            for m in status.members
        ],
        tenants={
            one.name: TenantFigures(
                one.in_flight,
                one.queued,
                one.suspended,
                observer.first_token_of(one.name),
                one.limited,
                one.usage,
            )
            for one in status.tenants
            if one.in_flight or one.usage or any(one.limited.values())
        },
        keys={
            key_digest(key, secret): (key.requests, key.idle_seconds)
            for key in status.keys
            if key.idle_seconds is not None
        },
        recent=observer.figures(),
        past=observer.past() if with_past else [],
        buffered_bytes=status.buffered_bytes,
        kv_leases=status.kv_leases,
        members_turned_away=status.members_turned_away,
        dropped_messages=status.dropped_messages,
        refused=status.refused,
        usage_log=status.usage_log,
        state_error=status.state_error,
    )


def for_another_door(figures: WorkerFigures, our_name: str) -> WorkerFigures:
    """Leave out the requests' ids, and the words of errors."""

    def without_id(requests: Requests) -> Requests:
        oldest = requests.oldest and replace(requests.oldest, id="", door=our_name)
        return replace(requests, oldest=oldest)

    def without_words(error: str) -> str:
        return error and f"the status of the front door {our_name} says why"

    log = figures.usage_log
    return replace(
        figures,
        requests=without_id(figures.requests),
        deployments={name: without_id(one) for name, one in figures.deployments.items()},
        usage_log=log and replace(log, error=without_words(log.error)),
        state_error=without_words(figures.state_error),
    )


def member_key(member: MemberStatus) -> MemberKey:
    return member.deployment or "", member.role, member.name


def key_digest(key: KeyStatus, secret: bytes) -> bytes:
    """A label would let whoever reads the store test guesses at its key."""
    return hmac.digest(secret, f"{key.tenant}\n{key.label}".encode(), "sha256")[:8]


def _requests(of: PdStatus | DeploymentStatus) -> Requests:
    local_prefills = {cause: count for cause, count in of.local_prefills.items() if count}
    return Requests(of.in_flight, of.oldest_request, local_prefills, of.waiting, of.recovery)
