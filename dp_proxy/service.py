"""Putting a DP proxy together, and taking it apart in the right order."""

import functools
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any

import zmq

from dp_proxy.flow import DecodeOnRank
from dp_proxy.group import Group
from dp_proxy.node import Node
from dp_proxy.rank_store import RankStore
from dp_proxy.settings import Settings
from dp_proxy.step_sync.idle_sender import IdleSender
from dp_proxy.step_sync.monitor import Monitor
from dp_proxy.step_sync.rules import StepSync
from proxy_core.errors import Cause
from proxy_core.exchange import Exchanges
from proxy_core.link.records import VERSION as LINK_VERSION
from proxy_core.link.server import LinkServer
from proxy_core.members.engine import Engine
from proxy_core.members.policies import POLICIES
from proxy_core.members.pool import Pool
from proxy_core.members.prober import Prober
from proxy_core.serving.background import running
from proxy_core.serving.drain import finish_requests
from proxy_core.serving.process import Drain, binding, warn_if_unguarded
from proxy_core.serving.routes import create_app
from proxy_core.serving.server import HttpServer, listen, tls_context
from proxy_core.upstream import Upstream
from registry import sockets
from registry.access import Doorman
from registry.address import Address
from registry.announcer import Announcer
from registry.listener import Listener
from registry.messages import BadMessage, LinkOffer, Role
from registry.tally import Tally, total

log = logging.getLogger(__name__)


@dataclass
class DpProxy:
    exchanges: Exchanges
    group: Group
    node: Node
    drop_tallies: list[Tally]
    monitor: Monitor
    idles: IdleSender
    announcers: list[Announcer]

    def engines(self) -> list[Engine]:
        return self.group.ranks

    def why_not_serving(self) -> str:
        return self.group.why_not_whole()

    def details(self) -> dict[str, Any]:
        idles = dict(self.idles.sent)  # one atomic copy, since the monitor thread writes to it
        return {
            "dp_size": self.group.size,
            "pd_proxies": [
                {"address": str(announcer.peer), "connected": announcer.connected}
                for announcer in self.announcers
            ],
            "step_sync": {
                "steps_heard": self.monitor.steps_heard,
                "steps_from_strangers": self.node.strangers.counts["steps"],
                "idle_requests": sum(idles.values()),
                "idle_requests_by_rank": {str(rank): sent for rank, sent in idles.items()},
                "idle_requests_forbidden": self.monitor.idles_forbidden,
                "idle_failures": self.idles.faults.counts["failed"],
            },
            "dropped_messages": total(self.drop_tallies, BadMessage.KINDS),
        }


@asynccontextmanager
async def serve(settings: Settings) -> AsyncIterator[Drain]:
    host, api_key, cluster_key = settings.host, settings.engine_api_key, settings.cluster_key
    tls = tls_context(settings.ssl_certfile, settings.ssl_keyfile)
    async with AsyncExitStack() as stack:
        context = stack.enter_context(sockets.new_context())
        doorman = Doorman(context, cluster_key, settings.allow_network)
        stack.callback(doorman.close)
        with binding("--port", host, settings.port):
            http_socket = stack.enter_context(listen(host, settings.port))
        with binding("--register-port", host, settings.register_port):
            listener = Listener(
                context, doorman.require_network, host, settings.register_port, (Role.RANK,)
            )
        with binding("--notify-port", host, settings.notify_port):
            steps = context.socket(zmq.PULL)
            doorman.require_network(steps)
            notify_port = sockets.bind(steps, host, settings.notify_port)
        with binding("--link-port", host, settings.link_port):
            # Beside HTTPS, no PD proxy would use a link that is not encrypted.
            unencrypted = tls and not cluster_key
            link = None if unencrypted else LinkServer(context, doorman, host, settings.link_port)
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
        upstream = Upstream(api_key, prober)
        group = Group(settings.dp_size, Pool("rank", POLICIES[settings.policy]()))
        idles = IdleSender(api_key)
        rules = StepSync(settings.dp_size, settings.idle_after)
        monitor = Monitor(steps, rules, idles, send_idles=settings.idle_mode != "off")
        node = Node(group, RankStore(settings.state_dir, bound.port), prober, monitor, upstream)
        node.start(settings.rank)
        offer = LinkOffer(link.port, LINK_VERSION) if link else None
        describe = functools.partial(node.heartbeat, register_port=listener.port, link=offer)
        own_address = settings.advertise or bound
        announcers = [
            Announcer(context, cluster_key, peer, own_address, settings.heartbeat, describe)
            for peer in settings.pd_proxy
        ]
        node.on_change += [announcer.announce_now for announcer in announcers]
        exchanges = Exchanges(DecodeOnRank(group, monitor, upstream))
        drop_tallies = [reader.dropped for reader in (listener, monitor, link) if reader]
        proxy = DpProxy(exchanges, group, node, drop_tallies, monitor, idles, announcers)

        # These stop in reverse: say goodbye, end the requests, and stop the monitor last.
        await stack.enter_async_context(
            running(monitor.run(node.stranger_stepped, node.set_stepping))
        )
        stack.callback(listener.start(node.receive).close)
        admission = settings.admission()
        server = HttpServer(create_app(proxy, prober, admission), http_socket, tls)
        await stack.enter_async_context(server)
        if link:
            await stack.enter_async_context(link.serving(exchanges, node.incarnation, admission))
        stack.callback(upstream.close, Cause.DIED)
        await stack.enter_async_context(running(*(announcer.run() for announcer in announcers)))

        async def drain() -> None:
            exchanges.draining = True
            node.withdraw()
            await finish_requests(exchanges, settings.drain_timeout, server.has_unsent_bytes)

        yield drain


def _unguarded(settings: Settings, has_link: bool) -> dict[str, str]:
    ports = {} if settings.api_key else {"--port": "--api-key"}
    if not settings.allow_network:
        ports["--register-port and --notify-port"] = "--allow-network"
    if has_link and not settings.cluster_key:
        ports["--link-port"] = "--cluster-key"
    return ports
