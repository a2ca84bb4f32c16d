"""The front door's HTTP routes, and what they say about its deployment."""

import functools
from collections.abc import Iterable
from importlib import resources
from typing import Any

from prometheus_client.core import Metric
from quart import Quart, Response

from pd_proxy import series
from pd_proxy.admin import routes as admin
from pd_proxy.admin.admin import Admin
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.deployment import Deployment
from pd_proxy.overload import Overload
from pd_proxy.request.handler import handle
from pd_proxy.settings import Settings
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.endpoints.stats import MemberStats
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.exchanges import DRAINING, Exchanges
from proxy_core.observe.observer import Observer
from proxy_core.observe.tracing import Tracing
from proxy_core.server.operators import Operators
from proxy_core.server.routes import add_cache_reset, create_app
from registry.counter import ThrottledCounter, total
from registry.messages import BadMessage

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'"
)


class PdProxy:
    """The front door as an HTTP service."""

    def __init__(
        self,
        settings: Settings,
        deployment: Deployment,
        admission: Admission,
        drop_counters: list[ThrottledCounter],
        tracing: Tracing | None,
    ) -> None:
        self._settings = settings
        self._deployment = deployment
        self._drop_counters = drop_counters
        self._overload = Overload()
        observer = Observer(lambda: deployment.meter.output_tokens, True, tracing)
        handler = functools.partial(handle, deployment)
        self.exchanges = Exchanges(handler, admission, observer, shed_load=self._overload.shed_load)
        self.operators = Operators(settings.admin_key, bool(settings.api_key))
        self.health_headers: dict[str, str] = {}

    async def watch_event_loop(self) -> None:
        await self.exchanges.observer.run(on_lag=self._overload.note_lag)

    def endpoints(self) -> list[Endpoint]:
        return self._deployment.membership.endpoints()

    def why_not_serving(self) -> str:
        return self._deployment.catalog.why_not_serving()

    def details(self) -> dict[str, Any]:
        deployment, leases = self._deployment, self._deployment.leases
        return {
            "proxy": "pd",
            "connector": self._settings.connector,
            "local_prefills": deployment.local_prefills | deployment.missed_handoffs.counts,
            "waiting": {
                "decoder": len(deployment.decoders),
                "prefiller": len(deployment.prefillers),
                "callback": len(deployment.callbacks),
                "report": len(deployment.telemetry),
            },
            "recovery": deployment.retry_counts
            | {
                "ejections": deployment.outliers.ejections,
                "kv_released": leases.released,
                "kv_stranded": leases.mishaps.counts["stranded"],
                "kv_expired": leases.mishaps.counts["expired"],
            },
            "kv_leases": len(leases),
            "held_out": deployment.membership.cordons.status(),
            "members_turned_away": sum(deployment.membership.dropped.counts.values()),
            "dropped_messages": total(self._drop_counters, BadMessage.KINDS),
        }

    def member_details(self, endpoint: Endpoint, member: MemberStats) -> dict[str, Any]:
        details = {"transport": "link" if self._deployment.upstream.link_to(endpoint) else "http"}
        return details | {"hand_offs": member.handoffs} if endpoint.role == "prefill" else details

    def series(self) -> Iterable[Metric]:
        return series.of_front_door(self.details(), self._deployment.decoders.pool)

    def _key_for(self, endpoint: Endpoint) -> str:
        node = endpoint.heartbeat
        return self.operators.pass_for(node.incarnation) if node and node.ranks else ""

    def app(self) -> Quart:
        deployment = self._deployment
        app = create_app(self, deployment.prober)
        add_cache_reset(app, self, deployment.prober, self._key_for)
        admin.add_routes(app, Admin(deployment.membership), self.operators)
        page = resources.files("pd_proxy").joinpath("page.html").read_bytes()
        if deployment.mode is HandoffMode.DECODE_FIRST:
            # Callbacks get a budget of their own, since open requests cannot end without them.
            deployment.callbacks.add_route(app, self._settings.admission())

        # The page holds no data, so it needs no key. It asks /status, with the key if need be.
        @app.get("/")
        async def live_page() -> Response:
            return Response(page, headers={"content-security-policy": _PAGE_POLICY})

        @app.get("/healthcheck")
        async def healthcheck() -> dict[str, Any]:
            if self.exchanges.draining:
                raise ProxyError(503, DRAINING)
            prefill, decode = (
                sum(len(endpoint.members) for endpoint in queue.pool.eligible())
                for queue in (deployment.prefillers, deployment.decoders)
            )
            return {"status": "ok", "prefill_instances": prefill, "decode_instances": decode}

        return app
