"""Putting the front door together, and taking it apart in the right order."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from quart import Quart

from pd_proxy.catalog import Catalog
from pd_proxy.cluster import Cluster
from pd_proxy.conditional.rule import LocalPrefillRule
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import Order
from pd_proxy.flow import FrontDoor
from pd_proxy.hand_off.bootstrap import Bootstraps
from pd_proxy.hand_off.callbacks import Callbacks
from pd_proxy.hand_off.orders import Orders
from pd_proxy.hand_off.telemetry import Telemetry
from pd_proxy.hand_off.trip import Deadlines
from pd_proxy.settings import Settings
from proxy_core.exchange import Exchanges
from proxy_core.link.links import Links
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
from proxy_core.members.queue import Queue, QueueLimits
from proxy_core.serving.background import running
from proxy_core.serving.process import binding
from proxy_core.serving.routes import create_app
from proxy_core.serving.server import HttpServer, listen, tls_context
from proxy_core.upstream import Upstream
from registry import sockets
from registry.address import Address
from registry.listener import Listener
from registry.messages import Role

log = logging.getLogger(__name__)


class PdProxy:
    def __init__(
        self,
        settings: Settings,
        bound: Address,
        cluster: Cluster,
        prober: Prober,
        listener: Listener,
    ) -> None:
        connector = CONNECTORS[settings.connector]
        order = connector.order
        if settings.decoder_first and order is Order.PREFILL_FIRST:
            order = Order.TOGETHER
        limits = QueueLimits(
            settings.max_per_prefiller, settings.queue_size, settings.queue_timeout
        )
        queue = Queue(cluster.prefillers, limits)
        cluster.on_change = queue.advance
        callbacks = Callbacks(settings.advertise or bound)
        self.orders = Orders(connector, order, queue, Bootstraps(prober), callbacks, Telemetry())
        rule = None
        if settings.max_local_prefill:
            rule = LocalPrefillRule(settings.max_local_prefill, settings.max_prefill_backlog, queue)
        deadlines = Deadlines(
            settings.prefill_timeout,
            settings.first_token_timeout,
            settings.reply_timeout,
            settings.handoff_timeout or connector.signal_timeout,
        )
        self._upstream = Upstream(settings.engine_api_key, prober)
        catalog = Catalog(cluster, prober)
        self._flow = FrontDoor(cluster, catalog, self.orders, rule, self._upstream, deadlines)
        self._settings = settings
        self._cluster = cluster
        self._prober = prober
        self._listener = listener
        self.exchanges = Exchanges(self._flow)

    def engines(self) -> list[Engine]:
        return self._cluster.engines()

    def why_not_serving(self) -> str:
        return self._cluster.why_not_serving()

    def details(self) -> dict[str, Any]:
        orders = self.orders
        return {
            "connector": self._settings.connector,
            "local_prefills": self._flow.bypasses | orders.missed.counts,
            "waiting": {
                "prefiller": len(orders.prefillers),
                "callback": len(orders.callbacks),
                "report": len(orders.telemetry),
            },
            "dropped_messages": self._listener.dropped.counts,
        }

    def app(self) -> Quart:
        app = create_app(self, self._prober, self._settings.max_body_size)
        if self.orders.order is Order.DECODE_FIRST:
            self.orders.callbacks.add_route(app, self._settings.max_body_size)

        @app.get("/healthcheck")
        async def healthcheck() -> dict[str, Any]:
            return {
                "status": "ok",
                "prefill_instances": len(self._cluster.prefillers.serving()),
                "decode_instances": len(self._cluster.decoders.serving()),
            }

        return app

    def end_requests(self) -> None:
        self.orders.prefillers.close()
        self.orders.telemetry.close()
        self._upstream.close()


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[None]:
    host = settings.host
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        context = stack.enter_context(sockets.new_context())
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        with binding("--register-port", host, settings.register_port):
            listener = Listener(context, host, settings.register_port, (Role.PREFILL, Role.DECODE))
        telemetry_socket = None
        if CONNECTORS[settings.connector].order is Order.GATED:
            with binding("--telemetry-port", host, settings.telemetry_port):
                telemetry_socket = stack.enter_context(listen(host, settings.telemetry_port))
        bound = Address(host, http_socket.getsockname()[1], tls=tls is not None)
        log.info(
            "serving on %s with connector %s; members register at port %d",
            bound.url,
            settings.connector,
            listener.port,
        )

        prober = Prober(settings.probe_interval, settings.engine_api_key)
        await stack.enter_async_context(prober)
        links = Links(context)
        stack.callback(links.close)
        cluster = Cluster(settings, prober, links)
        await stack.enter_async_context(running(cluster.expire_leases()))
        stack.callback(listener.start(cluster.receive).close)

        proxy = PdProxy(settings, bound, cluster, prober, listener)
        if telemetry_socket:
            log.info("LMCache reports at port %d", telemetry_socket.getsockname()[1])
            reports = HttpServer(proxy.orders.telemetry.app(), telemetry_socket, tls=None)
            await stack.enter_async_context(reports)
        await stack.enter_async_context(HttpServer(proxy.app(), http_socket, tls))
        # Requests fail while the server still runs, so that their clients are told why.
        stack.callback(proxy.end_requests)
        yield
