"""The PD proxy's HTTP routes."""

import functools
from collections.abc import Iterator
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
from pd_proxy.status import StatusBuilder
from proxy_core.endpoints.endpoint import Endpoint
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.exchanges import DRAINING, Exchanges
from proxy_core.observe.observer import Observer
from proxy_core.observe.tracing import Tracing
from proxy_core.server.operators import Operators
from proxy_core.server.routes import add_cache_reset, create_app
from proxy_core.status import PdStatus
from registry.counter import ThrottledCounter

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'"
)


class PdProxy:
    """Serves a deployment over HTTP, with the admin routes and the live page."""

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
        self._overload = Overload()
        observer = Observer(lambda: deployment.meter.output_tokens, True, tracing)
        handler = functools.partial(handle, deployment)
        self.exchanges = Exchanges(handler, admission, observer, shed_load=self._overload.shed_load)
        self.operators = Operators(settings.admin_key, bool(settings.api_key))
        self.health_headers: dict[str, str] = {}
        self._status = StatusBuilder(settings.connector, deployment, self.exchanges, drop_counters)

    async def watch_event_loop(self) -> None:
        await self.exchanges.observer.run(on_lag=self._overload.note_lag)

    def endpoints(self) -> list[Endpoint]:
        return self._deployment.membership.endpoints()

    def why_not_serving(self) -> str:
        return self._deployment.catalog.why_not_serving()

    def status(self, why_not_serving: str) -> PdStatus:
        return self._status.build(why_not_serving)

    def series(self, status: PdStatus) -> Iterator[Metric]:
        yield from series.of_status(status)
        yield from series.of_ranks(self._deployment.decoders.pool)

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
            # Callbacks get their own memory budget, since open requests cannot end without them.
            deployment.callbacks.add_route(app, self._settings.admission())

        # The page holds no data, so it needs no key. Its script sends the key to /status.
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
