"""What 128 nodes of 8 ranks cost one PD proxy that has no requests.

So many real DP proxies would not fit on a small machine, so one process plays them all: it sends
their heartbeats, accepts their links, and answers their probes.
"""

import argparse
import asyncio
import functools
import time
from contextlib import AsyncExitStack

import psutil
import uvloop
from aiohttp import web

from dp_proxy.link.server import LinkServer
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.http.messages import Reply
from proxy_core.link.records import VERSION
from proxy_core.observe.observer import Observer
from proxy_core.relay.outlet import Outlet
from proxy_core.server.process import raise_open_file_limit
from proxy_core.tasks import running
from registry import sockets
from registry.access import ZapAuthenticator
from registry.address import Address
from registry.announcer import Announcer
from registry.hosts import Guard, Hosts
from registry.messages import Heartbeat, LinkOffer, LoadReport, RankReport, Role

_HEARTBEAT = 3.0


async def measure(nodes: int, ranks: int, seconds: float) -> None:
    async with AsyncExitStack() as stack:
        cluster = await stack.enter_async_context(LocalCluster())
        front_door = cluster.pd_proxy("--decode-policy", "barrier")
        await _play_nodes(stack, Address(LOOPBACK, front_door.register_port), nodes, ranks)
        all_linked = [("up", "link")] * nodes
        await cluster.wait_for_members(
            front_door, lambda members: [(m.state, m.transport) for m in members] == all_linked
        )
        process = psutil.Process(front_door.process.pid)
        process.cpu_percent()
        await asyncio.sleep(seconds)
        share, memory = process.cpu_percent(), process.memory_info().rss / 2**20
        print(f"{nodes} nodes of {ranks} ranks: {share:.1f}% of a core, {memory:.0f} MiB")
        for path in ("/status", "/metrics"):
            started = time.perf_counter()
            async with cluster.http.get(front_door.url + path) as response:
                size = len(await response.read())
            print(f"{path}: {size // 1000} KB in {1000 * (time.perf_counter() - started):.0f} ms")


async def _play_nodes(stack: AsyncExitStack, front_door: Address, nodes: int, ranks: int) -> None:
    context = stack.enter_context(sockets.new_context())
    authenticator = ZapAuthenticator(context, None)
    stack.callback(authenticator.close)
    guard = Guard(Hosts(), "--link-port")
    app = web.Application()
    app.router.add_get("/{path:.*}", _answer_probe)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    exchanges = Exchanges(_refuse, Admission(1, 1, 1), Observer(lambda: 0, False, None))
    for node in range(nodes):
        address, link = (
            Address(LOOPBACK, free_port()),
            LinkServer(context, authenticator, guard, LOOPBACK, 0),
        )
        await web.TCPSite(runner, LOOPBACK, address.port).start()
        await stack.enter_async_context(link.serving(exchanges, str(node)))
        names = [f"node-{node}:{8200 + rank}" for rank in range(ranks)]
        describe = functools.partial(
            Heartbeat,
            Role.DECODE,
            incarnation=str(node),
            ranks=tuple(RankReport(name, "up") for name in names),
            link=LinkOffer(link.port, VERSION),
            load={name: LoadReport(400_000, busy_steps=10**6, idle_steps=10**5) for name in names},
        )
        announcer = Announcer(context, None, front_door, address, _HEARTBEAT, describe)
        await stack.enter_async_context(running(announcer.run()))
        # Spread the nodes out in time, as real ones are. A single batch would understate the cost.
        await asyncio.sleep(2 * _HEARTBEAT / nodes)


async def _answer_probe(request: web.Request) -> web.Response:
    return web.json_response({"data": [{"id": "model"}]})


async def _refuse(exchange: Exchange, outlet: Outlet) -> Reply:
    raise ProxyError(503, "these nodes have no ranks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=128)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    raise_open_file_limit()
    uvloop.run(measure(arguments.nodes, arguments.ranks, arguments.seconds))
