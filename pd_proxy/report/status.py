"""Builds a PD proxy's /status from its deployments. No I/O."""

from collections import Counter
from collections.abc import Iterable

from msgspec import UNSET
from msgspec.structs import astuple, replace

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState, Shared
from pd_proxy.report.findings import findings_of
from pd_proxy.storage.line_file import LineFile
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import member_status
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.status import (
    ConfigStatus,
    DeploymentStatus,
    KeptOut,
    MemberStatus,
    PdStatus,
    Recovery,
    TenantStatus,
    UsageLogStatus,
    Waiting,
)
from registry import clock
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage


class StatusBuilder:
    """Reads the present state of a PD proxy's parts into a `PdStatus`."""

    def __init__(
        self,
        fleet: Fleet,
        shared: Shared,
        exchanges: Exchanges,
        drop_counters: list[ThrottledCounter],
        tenants: Tenants,
        usage_log: LineFile | None,
    ) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._usage_log = usage_log
        self._shared = shared
        self._exchanges = exchanges
        self._drop_counters = drop_counters

    def build(
        self, why_not_serving: str, config: ConfigStatus | None, with_history: bool
    ) -> PdStatus:
        deployments = [_deployment(one) for one in self._fleet.in_use]
        states = list(self._fleet.states.values())
        oldest = filter(None, (state.local.open_requests.oldest(clock.now()) for state in states))
        local_prefills: Counter[str] = Counter()
        for state in states:
            local_prefills.update(_local_prefills(state))
        turned_away = (state.local.membership.dropped for state in states)
        return PdStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self._exchanges.in_flight,
            buffered_bytes=self._exchanges.admission.buffered,
            members=[
                _member(deployment.state, endpoint, member)
                for deployment in self._fleet.deployments
                for endpoint in deployment.local.membership.endpoints()
                for member in endpoint.members
            ],
            recent=self._exchanges.observer.recent(),
            dropped_messages=total(self._drop_counters, BadMessage.KINDS),
            refused=self._shared.refusals.status(),
            deployments=deployments,
            tenants=_tenants(self._tenants, states),
            usage_log=_usage_log(self._usage_log),
            config=config,
            state_error=self._fleet.memory.error,
            history=self._exchanges.observer.history() if with_history else UNSET,
            oldest_request=max(oldest, key=lambda one: one.seconds, default=None),
            paused=any(state.agreed.gate.is_closed for state in states),
            connector=deployments[0].connector,
            local_prefills=dict(local_prefills),
            waiting=replace(
                _waiting(states),
                callback=len(self._shared.callbacks),
                report=len(self._shared.telemetry),
            ),
            recovery=Recovery(*_sums(astuple(_recovery(state)) for state in states)),
            kv_leases=sum(len(state.local.leases) for state in states),
            held_out=KeptOut(*_joined(astuple(s.local.membership.kept_out()) for s in states)),
            members_turned_away=sum(
                sum(counter.counts.values()) for counter in (*turned_away, self._fleet.strays)
            ),
        )


def _deployment(deployment: Deployment) -> DeploymentStatus:
    state = deployment.state
    reason = "it is paused" if state.agreed.gate.is_closed else deployment.catalog.why_not_serving()
    return DeploymentStatus(
        name=state.name,
        connector=deployment.settings.connector,
        serving=not reason,
        reason=reason,
        paused=state.agreed.gate.is_closed,
        models=sorted(deployment.catalog.names()),
        in_flight=len(state.local.open_requests),
        oldest_request=state.local.open_requests.oldest(clock.now()),
        findings=findings_of(deployment, clock.now()),
        local_prefills=_local_prefills(state),
        waiting=_waiting([state]),
        recovery=_recovery(state),
    )


def _tenants(tenants: Tenants, states: list[DeploymentState]) -> list[TenantStatus]:
    queues = [queue for state in states for queue in state.summed.queues]
    waiting = [one for queue in queues for one in queue.waiting()] if tenants.are_metered else []
    queued = Counter(one.claim.tenant for one in waiting)
    suspended = Counter(one.claim.tenant for one in waiting if one.constraints.is_suspended)
    return [
        TenantStatus(
            name=tenant.name,
            priority=tenant.settings.priority.name.lower(),
            weight=tenant.settings.weight,
            in_flight=tenant.limits.open_requests,
            queued=queued[tenant.name],
            suspended=suspended[tenant.name],
            limited=tenant.limits.refusals,
            usage=list(tenant.usage.values()),
        )
        for tenant in tenants
    ]


def _usage_log(usage_log: LineFile | None) -> UsageLogStatus | None:
    if usage_log is None:
        return None
    return UsageLogStatus(len(usage_log), usage_log.faults.counts["dropped"], usage_log.error)


def _member(state: DeploymentState, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
    return replace(
        member_status(endpoint, member),
        transport="link" if state.local.upstream.link_to(endpoint) else "http",
        hand_offs=member.handoffs if endpoint.role == "prefill" else UNSET,
    )


def _local_prefills(state: DeploymentState) -> dict[str, int]:
    return state.local.counters.local_prefills | state.local.counters.missed_handoffs.counts


def _waiting(states: list[DeploymentState]) -> Waiting:
    held = [state.agreed.gate.held for state in states if state.agreed.gate.is_closed]
    return Waiting(
        prefiller=sum(len(state.summed.prefillers) for state in states),
        decoder=sum(len(state.summed.decoders) for state in states),
        pause=sum(held) if held else UNSET,
    )


def _recovery(state: DeploymentState) -> Recovery:
    leases = state.local.leases
    return Recovery(
        retries=state.local.counters.retries["retries"],
        resumes=state.local.counters.retries["resumes"],
        over_budget=state.local.counters.retries["over_budget"],
        ejections=state.local.outliers.ejections,
        suspensions=state.local.preemptor.suspensions,
        kv_released=leases.released,
        kv_stranded=leases.mishaps.counts["stranded"],
        kv_expired=leases.mishaps.counts["expired"],
    )


def _sums(rows: Iterable[tuple[int, ...]]) -> list[int]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _joined(rows: Iterable[tuple[list[str], ...]]) -> list[list[str]]:
    return [[item for part in column for item in part] for column in zip(*rows, strict=True)]
