"""Starting a front door's serving process, and taking it apart in the right order."""

import functools
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from pd_proxy.app import PdProxy
from pd_proxy.config.configuration import Configuration
from pd_proxy.connectors.base import HandoffMode
from pd_proxy.discovery.abilities import ShareFinding
from pd_proxy.doors.doors import Doors
from pd_proxy.doors.joining import without_siblings
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import Shared
from pd_proxy.kv.cache_salts import CacheSalts
from pd_proxy.kv.decoder_secrets import DecoderSecrets
from pd_proxy.metering.records import Records, open_records
from pd_proxy.ports import open_ports
from pd_proxy.side_channels.callbacks import Callbacks
from pd_proxy.side_channels.telemetry import Telemetry
from proxy_core.endpoints.asking import ShareProbe
from proxy_core.families import FAMILIES
from proxy_core.observe.tracing import tracing_to
from proxy_core.server.backlog import until_last_connection
from proxy_core.server.balancer import drain_front_door
from proxy_core.server.certificate import Certificate, first_certificate
from proxy_core.server.http_server import HttpServer
from proxy_core.server.process import Drain, on_hangup
from proxy_core.tasks import running
from registry import sockets
from registry.address import Address
from registry.counter import ThrottledCounter
from registry.hosts import Guard, Hosts


@dataclass(frozen=True, kw_only=True)
class Supplies:
    """What a lone process opens for itself, and a supervisor arranges for each of its workers."""

    bound: Address
    http_socket: socket.socket
    until_last_connection: Callable[[], Awaitable[None]]
    telemetry_socket: socket.socket | None
    tls: Certificate | None
    context: sockets.Context
    hosts: Hosts
    drop_counters: list[ThrottledCounter]
    records: Records
    doors: Doors
    scratch: Path | None = None
    share_probe: ShareProbe | None = None
    share_finding: ShareFinding | None = None


@asynccontextmanager
async def serve(configuration: Configuration) -> AsyncIterator[Drain]:
    """Run a front door that is one process."""
    settings = configuration.process
    tls = first_certificate(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        records = stack.enter_context(open_records(settings))
        context = stack.enter_context(sockets.new_context())
        ports = stack.enter_context(open_ports(configuration, context))
        supplies = Supplies(
            bound=ports.bound,
            http_socket=ports.http,
            until_last_connection=functools.partial(until_last_connection, ports.http),
            telemetry_socket=ports.telemetry,
            tls=tls,
            context=context,
            hosts=ports.hosts,
            drop_counters=[listener.dropped for listener in ports.listeners],
            records=records,
            doors=without_siblings(ports.bound, settings.cluster_key, settings.shared_state),
        )
        service = await stack.enter_async_context(assembled(configuration, configuration, supplies))
        ports.announce(configuration)
        stack.enter_context(ports.registering(service.fleet.receive, service.member_hosts))
        drain = await stack.enter_async_context(service.serving())
        stack.enter_context(on_hangup(service.proxy.reloader.start))
        yield drain


@asynccontextmanager
async def assembled(
    first: Configuration, current: Configuration, supplies: Supplies
) -> AsyncIterator["Service"]:
    """The two configurations differ for a worker that starts after a reload."""
    settings = first.process
    shared = Shared(
        settings,
        FAMILIES,
        supplies.context,
        settings.admission(),
        Callbacks(supplies.bound, settings.advertise),
        Telemetry(),
        CacheSalts(DecoderSecrets()),
        supplies.hosts.refusals,
        supplies.doors,
        supplies.scratch,
        supplies.share_probe,
        supplies.share_finding,
    )
    if settings.shared_state or settings.drain_delay:
        shared.admission.note_balancer()
    async with AsyncExitStack() as stack:
        tracing = await stack.enter_async_context(tracing_to("pd-proxy", settings.otlp_endpoint))
        fleet = Fleet(shared)
        await stack.enter_async_context(fleet.running(current.deployments))
        counters, records = supplies.drop_counters, supplies.records
        proxy = PdProxy(first, shared, fleet, counters, tracing, records, supplies.tls)
        await stack.enter_async_context(running(proxy.watch_event_loop()))
        yield Service(shared, fleet, proxy, supplies)


@dataclass(frozen=True)
class Service:
    """It probes its members and can take heartbeats, but has no clients until `serving`."""

    shared: Shared
    fleet: Fleet
    proxy: PdProxy
    _supplies: Supplies

    def member_hosts(self, with_keyed: bool = False) -> list[str]:
        tables = (state.local.membership.trust for state in self.fleet.states.values())
        return [host for table in tables for host in table.hosts(with_keyed)]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[Drain]:
        supplies, shared = self._supplies, self.shared
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(shared.doors.running())
            await shared.doors.caught_up()
            if sock := supplies.telemetry_socket:
                guard = Guard(supplies.hosts, "--telemetry-port")
                # LMCache cannot use the cluster key, so its engine's registration vouches for it.
                guard.follow(functools.partial(self.member_hosts, with_keyed=True))
                reports = shared.telemetry.app(guard, shared.settings.request_timeout)
                await stack.enter_async_context(HttpServer(reports, sock, tls=None))
            server = HttpServer(self.proxy.app, supplies.http_socket, supplies.tls)
            await stack.enter_async_context(server)
            # Requests fail while the server still runs, so that their clients are told why.
            stack.callback(self.fleet.end_requests)
            stack.callback(self.proxy.close)
            yield functools.partial(self._drain, server)

    async def _drain(self, server: HttpServer) -> None:
        def has_other_work() -> bool:
            is_releasing = any(len(state.local.releaser) for state in self.fleet.states.values())
            return server.has_unsent_bytes() or is_releasing

        modes = {one.connector.mode for one in self.fleet.deployments}
        await drain_front_door(
            self.proxy.exchanges,
            server,
            has_other_work,
            self._supplies.until_last_connection,
            delay=self.shared.settings.drain_delay,
            timeout=self.proxy.reloader.current.process.drain_timeout,
            is_called_back=HandoffMode.DECODE_FIRST in modes,
        )
