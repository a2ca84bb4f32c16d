"""Builds a PD proxy's /status from its deployment. No I/O."""

from msgspec import UNSET
from msgspec.structs import replace

from pd_proxy.deployment import Deployment
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.endpoints.status import member_status
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.status import MemberStatus, PdStatus, Recovery, Waiting
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage


class StatusBuilder:
    """Reads the present state of a PD proxy's parts into a `PdStatus`."""

    def __init__(
        self,
        connector_name: str,
        deployment: Deployment,
        exchanges: Exchanges,
        drop_counters: list[ThrottledCounter],
    ) -> None:
        self._connector_name = connector_name
        self._deployment = deployment
        self._exchanges = exchanges
        self._drop_counters = drop_counters

    def build(self, why_not_serving: str) -> PdStatus:
        deployment, membership = self._deployment, self._deployment.membership
        return PdStatus(
            serving=not why_not_serving,
            reason=why_not_serving,
            in_flight=self._exchanges.in_flight,
            buffered_bytes=self._exchanges.admission.buffered,
            members=[
                self._member(endpoint, member)
                for endpoint in membership.endpoints()
                for member in endpoint.members
            ],
            recent=self._exchanges.observer.recent(),
            dropped_messages=total(self._drop_counters, BadMessage.KINDS),
            connector=self._connector_name,
            local_prefills=deployment.local_prefills | deployment.missed_handoffs.counts,
            waiting=Waiting(
                prefiller=len(deployment.prefillers),
                decoder=len(deployment.decoders),
                callback=len(deployment.callbacks),
                report=len(deployment.telemetry),
            ),
            recovery=self._recovery(),
            kv_leases=len(deployment.leases),
            held_out=membership.cordons.status(),
            members_turned_away=sum(membership.dropped.counts.values()),
        )

    def _member(self, endpoint: Endpoint, member: MemberStats) -> MemberStatus:
        return replace(
            member_status(endpoint, member),
            transport="link" if self._deployment.upstream.link_to(endpoint) else "http",
            hand_offs=member.handoffs if endpoint.role == "prefill" else UNSET,
        )

    def _recovery(self) -> Recovery:
        deployment, leases = self._deployment, self._deployment.leases
        return Recovery(
            retries=deployment.retry_counts["retries"],
            resumes=deployment.retry_counts["resumes"],
            over_budget=deployment.retry_counts["over_budget"],
            ejections=deployment.outliers.ejections,
            kv_released=leases.released,
            kv_stranded=leases.mishaps.counts["stranded"],
            kv_expired=leases.mishaps.counts["expired"],
        )
