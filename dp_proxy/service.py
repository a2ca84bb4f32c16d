"""Starting the parts of a DP proxy, and stopping them in the right order."""

import functools
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import zmq

from dp_proxy.app import DpProxy
from dp_proxy.link.server import LinkServer
from dp_proxy.settings import Settings
from dp_proxy.step_sync.peer_channel import PeerChannel
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause
from proxy_core.link.records import VERSION as LINK_VERSION
from proxy_core.observe.tracing import tracing_to
from proxy_core.server.drain import finish_requests
from proxy_core.server.http_server import HttpServer, listen, tls_context
from proxy_core.server.process import Drain, binding, warn_if_unguarded
from proxy_core.tasks import running
from registry import sockets
from registry.access import ZapAuthenticator
from registry.address import Address
from registry.announcer import Announcer
from registry.announcers import Announcers
from registry.listener import Listener
from registry.messages import LinkOffer, Role

log = logging.getLogger(__name__)


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[Drain]:
    """Run a DP proxy for the length of the block, and yield the function that drains it."""
    host, api_key, cluster_key = settings.host, settings.engine_api_key, settings.cluster_key
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        tracing = await stack.enter_async_context(tracing_to("dp-proxy", settings.otlp_endpoint))
        context = stack.enter_context(sockets.new_context())
        authenticator = ZapAuthenticator(context, cluster_key, settings.allow_network)
        stack.callback(authenticator.close)
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        with binding("--register-port", host, settings.register_port):
            listener = Listener(
                context, authenticator.require_network, host, settings.register_port, (Role.RANK,)
            )
        with binding("--notify-port", host, settings.notify_port):
            steps = context.socket(zmq.PULL)
            authenticator.require_network(steps)
            notify_port = sockets.bind(steps, host, settings.notify_port)
        with binding("--link-port", host, settings.link_port):
            # A PD proxy that reaches us over HTTPS never uses an unencrypted link, so offer none.
            unencrypted = tls and not cluster_key
            link = (
                None
                if unencrypted
                else LinkServer(context, authenticator, host, settings.link_port)
            )
        channel = None
        if settings.group:
            with binding("--group-port", host, settings.group_port):
                channel = PeerChannel(
                    context, authenticator, cluster_key, settings.group, host, settings.group_port
                )
        bound = Address(host, http_socket.getsockname()[1], tls=tls is not None)
        log.info(
            "listening on %s for %d ranks; they register at port %d and announce steps at port %d",
            bound.url,
            settings.dp_size,
            listener.port,
            notify_port,
        )
        warn_if_unguarded(host, _unguarded(settings, has_link=link is not None))

        prober = Prober(settings.probe_interval, settings.probe_timeout, api_key)
        await stack.enter_async_context(prober)
        offer = LinkOffer(link.port, LINK_VERSION) if link else None

        def announce_to(peer: Address) -> Announcer:
            describe = functools.partial(proxy.heartbeat, register_port=listener.port, link=offer)
            own_address = settings.advertise or bound
            return Announcer(
                context,
                cluster_key,
                peer,
                own_address,
                settings.heartbeat,
                describe,
                on_roster=functools.partial(monitor.set_roster, peer),
                on_command=node.obey,
            )

        def forget_roster(peer: Address) -> None:
            monitor.set_roster(peer, ())

        announcers = Announcers(settings.pd_proxy, announce_to, on_gone=forget_roster)
        drop_counters = [reader.dropped for reader in (listener, link) if reader]
        proxy = DpProxy(settings, bound, steps, channel, prober, announcers, drop_counters, tracing)
        node, monitor, exchanges = proxy.node, proxy.monitor, proxy.exchanges
        node.start(settings.rank)

        # These stop in reverse: say goodbye, end the requests, and stop the monitor last.
        await stack.enter_async_context(running(monitor.run(node), exchanges.observer.run()))
        stack.callback(listener.start(node.receive).close)
        server = HttpServer(proxy.app(), http_socket, tls)
        await stack.enter_async_context(server)
        if link:
            await stack.enter_async_context(link.serving(exchanges, node.incarnation))
        stack.callback(proxy.upstream.close, Cause.DIED)
        senders = [sender for sender in (announcers, proxy.peer_reporter) if sender is not None]
        await stack.enter_async_context(running(*(sender.run() for sender in senders)))

        def has_other_work() -> bool:
            # The requests on the group's other nodes need our ranks to step.
            return server.has_unsent_bytes() or proxy.peer_group.has_open_requests()

        async def drain() -> None:
            exchanges.start_draining()
            node.withdraw()
            await finish_requests(exchanges, settings.drain_timeout, has_other_work)

        yield drain


def _unguarded(settings: Settings, has_link: bool) -> dict[str, str]:
    """Map the flag of each port that anyone may use to the flag that would protect it."""
    ports = {} if settings.api_key else {"--port": "--api-key"}
    if not settings.allow_network:
        ports["--register-port and --notify-port"] = "--allow-network"
    if has_link and not settings.cluster_key:
        ports["--link-port"] = "--cluster-key"
    if settings.group and not (settings.cluster_key or settings.allow_network):
        ports["--group-port"] = "--cluster-key"
    return ports
