"""Builds one worker's own status from its deployments. No I/O."""

from collections import Counter
from dataclasses import dataclass

from msgspec import UNSET
from msgspec.structs import replace

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState, Shared
from pd_proxy.report.findings import findings_of
from pd_proxy.report.sums import added_up
from pd_proxy.storage.line_file import Lines
from pd_proxy.tenancy.tenants import Tenants
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import member_status
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.observe.observer import Observer
from proxy_core.observe.recent import percentiles
from proxy_core.status import (
    ConfigStatus,
    DeploymentStatus,
    KeptOut,
    MemberStatus,
    PdStatus,
    Recovery,
    TenantStatus,
    Waiting,
)
from registry import clock
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage


@dataclass(frozen=True)
class StatusBuilder:
    fleet: Fleet
    shared: Shared
    exchanges: Exchanges
    drop_counters: list[ThrottledCounter]
    tenants: Tenants
    usage_log: Lines | None

    def build(self, why_not_serving: str, config: ConfigStatus | None) -> PdStatus:
        deployments = [_deployment(one) for one in self.fleet.in_use]
        states = list(self.fleet.states.values())
        oldest = filter(None, (state.local.open_requests.oldest(clock.now()) for state in states))
        turned_away = [self.fleet.strays, *(state.local.membership.dropped for state in states)]
        return PdStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self.exchanges.in_flight,
            buffered_bytes=self.exchanges.admission.buffered,
            members=[
                _member(deployment.state, endpoint, member)
                for deployment in self.fleet.deployments
                for endpoint in deployment.local.membership.endpoints()
                for member in endpoint.members
            ],
            recent=self.exchanges.observer.recent(),
            dropped_messages=total(self.drop_counters, BadMessage.KINDS),
            keys=self.exchanges.admission.keys.status(clock.now()),
            refused=self.shared.refusals.status(),
            deployments=deployments,
            tenants=_tenants(self.tenants, states, self.exchanges.observer),
            usage_log=None if self.usage_log is None else self.usage_log.status(),
            config=config,
            state_error=self.fleet.memory.error,
            oldest_request=max(oldest, key=lambda one: one.seconds, default=None),
            paused=any(state.agreed.gate.is_closed for state in states),
            connector=deployments[0].connector,
            local_prefills=_local_prefills(states),
            waiting=replace(
                _waiting(states),
                callback=len(self.shared.callbacks),
                report=len(self.shared.telemetry),
            ),
            recovery=_recovery(states),
            kv_leases=sum(len(state.local.leases) for state in states),
            held_out=_kept_out(states),
            members_turned_away=sum(sum(one.counts.values()) for one in turned_away),
        )


def _deployment(deployment: Deployment) -> DeploymentStatus:
    state = deployment.state
    reason = "it is paused" if state.agreed.gate.is_closed else deployment.catalog.why_not_serving()
    return DeploymentStatus(
        name=state.name,
        connector=deployment.settings.connector,
        weight=deployment.settings.weight,
        serving=not reason,
        reason=reason,
        paused=state.agreed.gate.is_closed,
        models=sorted(deployment.catalog.names()),
        in_flight=len(state.local.open_requests),
        oldest_request=state.local.open_requests.oldest(clock.now()),
        findings=findings_of(deployment, clock.now()),
        resume=deployment.resumable_routes.report(),
        local_prefills=_local_prefills([state]),
        waiting=_waiting([state]),
        recovery=_recovery([state]),
    )


def _tenants(
    tenants: Tenants, states: list[DeploymentState], observer: Observer
) -> list[TenantStatus]:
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
            first_token_ms=percentiles([observer.first_token_of(tenant.name)]),
            limited=tenant.limits.refusals,
            usage=list(tenant.usage.values()),
        )
        for tenant in tenants
    ]


def _member(state: DeploymentState, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
    return replace(
        member_status(endpoint, member),
        transport="link" if state.local.upstream.link_to(endpoint) else "http",
        hand_offs=member.handoffs if endpoint.role == "prefill" else UNSET,
    )


def _local_prefills(states: list[DeploymentState]) -> dict[str, int]:
    counters = [state.local.counters for state in states]
    return added_up(one.local_prefills | one.missed_handoffs.counts for one in counters)


def _waiting(states: list[DeploymentState]) -> Waiting:
    held = [state.agreed.gate.held for state in states if state.agreed.gate.is_closed]
    return Waiting(
        prefiller=sum(len(state.summed.prefillers) for state in states),
        decoder=sum(len(state.summed.decoders) for state in states),
        pause=sum(held) if held else UNSET,
    )


def _recovery(states: list[DeploymentState]) -> Recovery:
    parts = [state.local for state in states]
    return Recovery(
        **added_up(one.counters.retries for one in parts),
        ejections=sum(one.outliers.ejections for one in parts),
        suspensions=sum(one.preemptor.suspensions for one in parts),
        restarts=sum(one.preemptor.restarts for one in parts),
        kv_released=sum(one.leases.released for one in parts),
        kv_stranded=sum(one.leases.mishaps.counts["stranded"] for one in parts),
        kv_expired=sum(one.leases.mishaps.counts["expired"] for one in parts),
    )


def _kept_out(states: list[DeploymentState]) -> KeptOut:
    cordons = [state.agreed.cordons for state in states]
    return KeptOut(
        drained=[str(address) for one in cordons for address in one.drains()],
        removed=[at for one in cordons for at in sorted(map(str, one.removals()))],
        turned_away=[at for s in states for at in sorted(map(str, s.local.membership.turned_away))],
    )
