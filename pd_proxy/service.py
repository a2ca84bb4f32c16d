"""Starting the front door, and taking it apart in the right order."""

import functools
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from pd_proxy.app import PdProxy
from pd_proxy.connectors import CONNECTORS
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.deployment import Deployment
from pd_proxy.link.links import Links
from pd_proxy.settings import Settings
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause
from proxy_core.observe.tracing import tracing_to
from proxy_core.server.drain import finish_requests
from proxy_core.server.http_server import HttpServer, listen, tls_context
from proxy_core.server.process import Drain, binding, warn_if_unguarded
from proxy_core.tasks import running
from proxy_core.upstream import Upstream
from registry import sockets
from registry.access import ZapAuthenticator
from registry.address import Address
from registry.listener import Listener
from registry.messages import Role

log = logging.getLogger(__name__)

_ROLES = (Role.PREFILL, Role.DECODE)


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[Drain]:
    host = settings.host
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        tracing = await stack.enter_async_context(tracing_to("pd-proxy", settings.otlp_endpoint))
        context = stack.enter_context(sockets.new_context())
        authenticator = ZapAuthenticator(context, settings.cluster_key, settings.allow_network)
        stack.callback(authenticator.close)
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        listeners = _listeners(settings, context, authenticator)
        telemetry_socket = None
        if _takes_reports(settings):
            with binding("--telemetry-port", host, settings.telemetry_port):
                telemetry_socket = stack.enter_context(listen(host, settings.telemetry_port))
        bound = Address(host, http_socket.getsockname()[1], tls=tls is not None)
        log.info(
            "serving on %s with connector %s; members register at port %s",
            bound.url,
            settings.connector,
            ", and without the key at ".join(str(listener.port) for listener in listeners),
        )
        warn_if_unguarded(host, _unguarded(settings))

        prober = Prober(settings.probe_interval, settings.probe_timeout, settings.engine_api_key)
        await stack.enter_async_context(prober)
        links = Links(context, settings.cluster_key, is_enabled=settings.link == "auto")
        stack.callback(links.close)
        upstream = Upstream(settings.engine_api_key, prober, settings.max_reply_size, links.ready)
        admission, own_address = settings.admission(), settings.advertise or bound
        deployment = Deployment(settings, own_address, prober, links, upstream, admission)
        membership = deployment.membership
        await stack.enter_async_context(running(membership.expire_registrations()))
        for listener in listeners:
            has_key = settings.cluster_key is not None and listener is listeners[0]
            stack.callback(
                listener.start(functools.partial(membership.receive, has_key=has_key)).close
            )

        drop_counters = [listener.dropped for listener in listeners]
        proxy = PdProxy(settings, deployment, admission, drop_counters, tracing)
        watches = proxy.watch_event_loop(), deployment.leases.run(), deployment.held_output.run()
        await stack.enter_async_context(running(*watches))
        if telemetry_socket:
            log.info("LMCache reports at port %d", telemetry_socket.getsockname()[1])
            reports = deployment.telemetry.app(settings.allow_network, settings.request_timeout)
            await stack.enter_async_context(HttpServer(reports, telemetry_socket, tls=None))
        server = await stack.enter_async_context(HttpServer(proxy.app(), http_socket, tls))
        # Requests fail while the server still runs, so that their clients are told why.
        stack.callback(upstream.close, Cause.FINAL)
        stack.callback(deployment.close)

        def has_other_work() -> bool:
            return server.has_unsent_bytes() or len(deployment.releaser) > 0

        async def drain() -> None:
            proxy.exchanges.start_draining()
            await finish_requests(proxy.exchanges, settings.drain_timeout, has_other_work)

        yield drain


def _listeners(
    settings: Settings, context: sockets.Context, authenticator: ZapAuthenticator
) -> list[Listener]:
    host = settings.host
    guard = authenticator.require_key if settings.cluster_key else authenticator.require_network
    with binding("--register-port", host, settings.register_port):
        listeners = [Listener(context, guard, host, settings.register_port, _ROLES)]
    if (port := settings.keyless_register_port) is not None:
        with binding("--keyless-register-port", host, port):
            listeners.append(Listener(context, authenticator.require_network, host, port, _ROLES))
    return listeners


def _takes_reports(settings: Settings) -> bool:
    return CONNECTORS[settings.connector].mode is HandoffMode.GATED


def _unguarded(settings: Settings) -> dict[str, str]:
    ports = {} if settings.api_key else {"--port": "--api-key"}
    if not settings.allow_network:
        if not settings.cluster_key:
            ports["--register-port"] = "--cluster-key"
        if settings.keyless_register_port is not None:
            ports["--keyless-register-port"] = "--allow-network"
        if _takes_reports(settings):
            ports["--telemetry-port"] = "--allow-network"
    return ports
