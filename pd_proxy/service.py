"""Putting the front door together, and taking it apart in the right order."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from quart import Quart

from pd_proxy.cluster import Cluster
from pd_proxy.connectors import CONNECTORS
from pd_proxy.flow import PrefillThenDecode
from pd_proxy.settings import Settings
from proxy_core.exchange import Exchanges
from proxy_core.link.links import Links
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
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
        self, settings: Settings, cluster: Cluster, upstream: Upstream, listener: Listener
    ) -> None:
        connector = CONNECTORS[settings.connector]
        self._flow = PrefillThenDecode(cluster.prefillers, cluster.decoders, connector, upstream)
        self._settings = settings
        self._cluster = cluster
        self._listener = listener
        self.exchanges = Exchanges(self._flow)

    def engines(self) -> list[Engine]:
        return self._cluster.engines()

    def why_not_serving(self) -> str:
        return self._flow.why_not_serving()

    def details(self) -> dict[str, Any]:
        return {
            "connector": self._settings.connector,
            "local_prefills": self._flow.local_prefills.counts,
            "dropped_messages": self._listener.dropped.counts,
        }

    def app(self) -> Quart:
        app = create_app(self, self._settings.max_body_size)

        @app.get("/healthcheck")
        async def healthcheck() -> dict[str, Any]:
            return {
                "status": "ok",
                "prefill_instances": len(self._cluster.prefillers.serving()),
                "decode_instances": len(self._cluster.decoders.serving()),
            }

        return app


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
        log.info(
            "serving on %s with connector %s; members register at port %d",
            Address(host, http_socket.getsockname()[1], tls=tls is not None).url,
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

        upstream = Upstream(settings.engine_api_key, prober)
        proxy = PdProxy(settings, cluster, upstream, listener)
        await stack.enter_async_context(HttpServer(proxy.app(), http_socket, tls))
        # Legs fail while the server still runs, so that their clients are told why.
        stack.callback(upstream.close)
        yield
