"""Starting the front door, and taking it apart in the right order."""

import functools
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from pd_proxy.app import PdProxy
from pd_proxy.config.configuration import Configuration
from pd_proxy.config.settings import Settings
from pd_proxy.doors.joining import without_siblings
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import Shared
from pd_proxy.kv.cache_salts import CacheSalts
from pd_proxy.kv.decoder_secrets import DecoderSecrets
from pd_proxy.metering.records import open_records
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.observe.tracing import tracing_to
from proxy_core.server.certificate import first_certificate
from proxy_core.server.drain import finish_requests
from proxy_core.server.http_server import HttpServer, listen
from proxy_core.server.process import Drain, binding, on_hangup, warn_if_unguarded
from proxy_core.tasks import running
from proxy_core.vllm.family import VLLM
from registry import sockets
from registry.access import ZapAuthenticator
from registry.address import Address
from registry.hosts import Guard, Hosts
from registry.listener import Listener
from registry.messages import Role

log = logging.getLogger(__name__)

_ROLES = (Role.PREFILL, Role.DECODE)


@asynccontextmanager
async def serve(configuration: Configuration) -> AsyncIterator[Drain]:
    settings = configuration.process
    host = settings.host
    tls = first_certificate(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        tracing = await stack.enter_async_context(tracing_to("pd-proxy", settings.otlp_endpoint))
        records = stack.enter_context(open_records(settings))
        context = stack.enter_context(sockets.new_context())
        authenticator = ZapAuthenticator(context, settings.cluster_key)
        stack.callback(authenticator.close)
        hosts = Hosts(settings.allow_network)
        stack.callback(hosts.close)
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        listeners = _listeners(settings, context, authenticator, hosts)
        telemetry_socket = None
        if configuration.takes_reports:
            with binding("--telemetry-port", host, settings.telemetry_port):
                telemetry_socket = stack.enter_context(listen(host, settings.telemetry_port))
        bound = Address(host, http_socket.getsockname()[1], tls=tls is not None)
        log.info(
            "serving on %s with %s; members register at port %s",
            bound.url,
            _summary(configuration),
            ", and without the key at ".join(str(listener.port) for listener in listeners),
        )
        warn_if_unguarded(host, {} if settings.clients_need_key else {"--port": "--api-key"})

        doors = without_siblings(bound, settings.cluster_key, settings.shared_state)
        callbacks, telemetry = Callbacks(settings.advertise or bound), Telemetry()
        shared = Shared(
            settings,
            VLLM,
            context,
            settings.admission(),
            callbacks,
            telemetry,
            CacheSalts(DecoderSecrets()),
            hosts.refusals,
            doors,
        )
        fleet = Fleet(shared)
        await stack.enter_async_context(fleet.running(configuration.deployments))
        for listener in listeners:
            listener.guard.follow(functools.partial(_hosts_of, fleet, with_keyed=False))
            stack.callback(listener.start(fleet.receive).close)

        drop_counters = [listener.dropped for listener in listeners]
        proxy = PdProxy(configuration, shared, fleet, drop_counters, tracing, records, tls)
        await stack.enter_async_context(running(proxy.watch_event_loop()))
        await stack.enter_async_context(doors.running())
        await doors.caught_up()
        if telemetry_socket:
            log.info("LMCache reports at port %d", telemetry_socket.getsockname()[1])
            guard = Guard(hosts, "--telemetry-port")
            # LMCache cannot use the cluster key, so its engine's registration vouches for it.
            guard.follow(functools.partial(_hosts_of, fleet, with_keyed=True))
            reports = telemetry.app(guard, settings.request_timeout)
            await stack.enter_async_context(HttpServer(reports, telemetry_socket, tls=None))
        server = await stack.enter_async_context(HttpServer(proxy.app, http_socket, tls))
        # Requests fail while the server still runs, so that their clients are told why.
        stack.callback(fleet.end_requests)
        stack.callback(proxy.close)
        stack.enter_context(on_hangup(proxy.reloader.start))

        def has_other_work() -> bool:
            is_releasing = any(len(state.local.releaser) for state in fleet.states.values())
            return server.has_unsent_bytes() or is_releasing

        async def drain() -> None:
            proxy.exchanges.start_draining()
            timeout = proxy.reloader.current.process.drain_timeout
            await finish_requests(proxy.exchanges, timeout, has_other_work)

        yield drain


def _summary(configuration: Configuration) -> str:
    if len(deployments := configuration.deployments) == 1:
        return f"connector {next(iter(deployments.values())).connector}"
    each = (f"{name} ({one.connector})" for name, one in deployments.items())
    return f"deployments {', '.join(each)}"


def _listeners(
    settings: Settings, context: sockets.Context, authenticator: ZapAuthenticator, hosts: Hosts
) -> list[Listener]:
    ports = {Guard(hosts, "--register-port", takes_key=True): settings.register_port}
    if settings.keyless_register_port is not None:
        ports[Guard(hosts, "--keyless-register-port")] = settings.keyless_register_port
    listeners = []
    for guard, port in ports.items():
        with binding(guard.port, settings.host, port):
            listeners.append(Listener(context, authenticator, guard, settings.host, port, _ROLES))
    return listeners


def _hosts_of(fleet: Fleet, with_keyed: bool) -> list[str]:
    tables = (state.local.membership.trust for state in fleet.states.values())
    return [host for table in tables for host in table.hosts(with_keyed)]
