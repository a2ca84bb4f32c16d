"""Starting the parts of a DP proxy, and stopping them in the right order."""

import functools
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import zmq

from dp_proxy.app import DpProxy
from dp_proxy.guards import Guards
from dp_proxy.link.server import LinkServer
from dp_proxy.settings import Settings
from dp_proxy.step_sync.peer_channel import PeerChannel
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause
from proxy_core.families import FAMILIES
from proxy_core.link.records import VERSION as LINK_VERSION
from proxy_core.observe.tracing import tracing_to
from proxy_core.server.certificate import first_certificate
from proxy_core.server.drain import finish_requests
from proxy_core.server.http_server import HttpServer, listen
from proxy_core.server.process import Drain, binding, on_hangup, warn_if_unguarded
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
    tls = first_certificate(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        tracing = await stack.enter_async_context(tracing_to("dp-proxy", settings.otlp_endpoint))
        context = stack.enter_context(sockets.new_context())
        authenticator = ZapAuthenticator(context, cluster_key)
        stack.callback(authenticator.close)
        guards = Guards(settings.allow_network)
        stack.callback(guards.hosts.close)
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        with binding("--register-port", host, settings.register_port):
            listener = Listener(
                context, authenticator, guards.register, host, settings.register_port, (Role.RANK,)
            )
        with binding("--notify-port", host, settings.notify_port):
            steps = context.socket(zmq.PULL)
            authenticator.protect(steps, guards.notify)
            notify_port = sockets.bind(steps, host, settings.notify_port)
        with binding("--link-port", host, settings.link_port):
            # A PD proxy that reaches us over HTTPS never uses an unencrypted link, so offer none.
            unencrypted = tls and not cluster_key
            link = (
                None
                if unencrypted
                else LinkServer(context, authenticator, guards.link, host, settings.link_port)
            )
        channel = None
        if settings.group:
            with binding("--group-port", host, settings.group_port):
                channel = PeerChannel(
                    context,
                    authenticator,
                    guards.group,
                    cluster_key,
                    settings.group,
                    host,
                    settings.group_port,
                )
        bound = Address(host, http_socket.getsockname()[1], tls=tls is not None)
        log.info(
            "listening on %s for %d ranks; they register at port %d and announce steps at port %d",
            bound.url,
            settings.dp_size,
            listener.port,
            notify_port,
        )
        for name, opened in (("the link", link), ("the group's other nodes", channel)):
            if opened:
                log.info("listening for %s at port %d", name, opened.port)
        warn_if_unguarded(host, {} if settings.api_key else {"--port": "--api-key"})

        prober = Prober(FAMILIES, settings.probe_interval, settings.probe_timeout, api_key)
        prober.asker.set_api_key(api_key, settings.engine_key_is_given)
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
                on_peers=functools.partial(introduce, peer),
                on_command=node.obey,
            )

        def introduce(front_door: Address, peers: tuple[Address, ...] = ()) -> None:
            guards.introduce(front_door, peers)
            monitor.introduce(front_door, peers)

        def front_doors() -> list[str]:
            # One that proved the key on its link must be able to fall back on HTTP.
            addresses = [*settings.pd_proxy, *(announcer.peer for announcer in announcers)]
            return [*(address.host for address in addresses), *authenticator.keyed_hosts]

        announcers = Announcers(settings.pd_proxy, announce_to, on_gone=introduce)
        guards.follow([spec.address for spec in settings.rank], front_doors)
        drop_counters = [reader.dropped for reader in (listener, link) if reader]
        proxy = DpProxy(
            settings, bound, steps, channel, prober, announcers, guards, drop_counters, tracing
        )
        node, monitor, exchanges = proxy.node, proxy.monitor, proxy.exchanges
        node.start(settings.rank)

        # These stop in reverse: say goodbye, end the requests, and stop the monitor last.
        jobs = monitor.run(node), node.keep_saving(), exchanges.observer.run()
        await stack.enter_async_context(running(*jobs, proxy.peak_watch.run()))
        stack.callback(listener.start(node.receive).close)
        server = HttpServer(proxy.app(tls), http_socket, tls)
        await stack.enter_async_context(server)
        if tls:
            stack.enter_context(on_hangup(tls.reload))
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
