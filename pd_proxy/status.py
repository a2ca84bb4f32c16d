"""Builds a PD proxy's /status from its deployments. No I/O."""

from collections import Counter
from collections.abc import Iterable

from msgspec import UNSET
from msgspec.structs import astuple, replace

from pd_proxy.deployment import Deployment
from pd_proxy.deployment_state import DeploymentState, Shared
from pd_proxy.findings import findings_of
from pd_proxy.fleet import Fleet
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import member_status
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.status import (
    ConfigStatus,
    DeploymentStatus,
    HeldOut,
    MemberStatus,
    PdStatus,
    Recovery,
    Waiting,
)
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
    ) -> None:
        self._fleet = fleet
        self._shared = shared
        self._exchanges = exchanges
        self._drop_counters = drop_counters

    def build(
        self, why_not_serving: str, config: ConfigStatus | None, with_history: bool
    ) -> PdStatus:
        deployments = [_deployment(one) for one in self._fleet.in_use]
        states = list(self._fleet.states.values())
        oldest = filter(None, (state.open_requests.oldest() for state in states))
        local_prefills: Counter[str] = Counter()
        for state in states:
            local_prefills.update(_local_prefills(state))
        turned_away = (state.membership.dropped for state in states)
        return PdStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self._exchanges.in_flight,
            buffered_bytes=self._exchanges.admission.buffered,
            members=[
                _member(deployment.state, endpoint, member)
                for deployment in self._fleet.deployments
                for endpoint in deployment.membership.endpoints()
                for member in endpoint.members
            ],
            recent=self._exchanges.observer.recent(),
            dropped_messages=total(self._drop_counters, BadMessage.KINDS),
            deployments=deployments,
            config=config,
            history=self._exchanges.observer.history() if with_history else UNSET,
            oldest_request=max(oldest, key=lambda one: one.seconds, default=None),
            paused=any(state.gate.is_closed for state in states),
            connector=deployments[0].connector,
            local_prefills=dict(local_prefills),
            waiting=replace(
                _waiting(states),
                callback=len(self._shared.callbacks),
                report=len(self._shared.telemetry),
            ),
            recovery=Recovery(*_sums(astuple(_recovery(state)) for state in states)),
            kv_leases=sum(len(state.leases) for state in states),
            held_out=HeldOut(*_joined(astuple(s.membership.cordons.status()) for s in states)),
            members_turned_away=sum(
                sum(counter.counts.values()) for counter in (*turned_away, self._fleet.strays)
            ),
        )


def _deployment(deployment: Deployment) -> DeploymentStatus:
    state = deployment.state
    reason = "it is paused" if state.gate.is_closed else deployment.catalog.why_not_serving()
    return DeploymentStatus(
        name=state.name,
        connector=deployment.settings.connector,
        serving=not reason,
        reason=reason,
        paused=state.gate.is_closed,
        models=sorted(deployment.catalog.names()),
        in_flight=len(state.open_requests),
        oldest_request=state.open_requests.oldest(),
        findings=findings_of(deployment),
        local_prefills=_local_prefills(state),
        waiting=_waiting([state]),
        recovery=_recovery(state),
    )


def _member(state: DeploymentState, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
    return replace(
        member_status(endpoint, member),
        transport="link" if state.upstream.link_to(endpoint) else "http",
        hand_offs=member.handoffs if endpoint.role == "prefill" else UNSET,
    )


def _local_prefills(state: DeploymentState) -> dict[str, int]:
    return state.local_prefills | state.missed_handoffs.counts


def _waiting(states: list[DeploymentState]) -> Waiting:
    held = [state.gate.held for state in states if state.gate.is_closed]
    return Waiting(
        prefiller=sum(len(state.prefillers) for state in states),
        decoder=sum(len(state.decoders) for state in states),
        pause=sum(held) if held else UNSET,
    )


def _recovery(state: DeploymentState) -> Recovery:
    leases = state.leases
    return Recovery(
        retries=state.retry_counts["retries"],
        resumes=state.retry_counts["resumes"],
        over_budget=state.retry_counts["over_budget"],
        ejections=state.outliers.ejections,
        kv_released=leases.released,
        kv_stranded=leases.mishaps.counts["stranded"],
        kv_expired=leases.mishaps.counts["expired"],
    )


def _sums(rows: Iterable[tuple[int, ...]]) -> list[int]:
    return [sum(column) for column in zip(*rows, strict=True)]


def _joined(rows: Iterable[tuple[list[str], ...]]) -> list[list[str]]:
    return [[item for part in column for item in part] for column in zip(*rows, strict=True)]
