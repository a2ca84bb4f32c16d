"""Starting and stopping one simulated engine."""

import asyncio
import socket
from collections import Counter
from contextlib import AsyncExitStack, ExitStack

import aiohttp
from aiohttp import web

from engine_sim.announce import Announcements
from engine_sim.config import Config
from engine_sim.faults import Script
from engine_sim.kv import DIALECTS
from engine_sim.kv.channel import Channel, bootstrap_route
from engine_sim.rank import Rank
from engine_sim.routes import Routes
from engine_sim.scheduler import Collective, Scheduler
from engine_sim.sglang.connector import RoomConnector
from engine_sim.sglang.rooms import Rooms
from engine_sim.sglang.routes import SglangRoutes

_KEEP_ALIVE = 5.0
_TRIES_FOR_PORTS_IN_A_ROW = 100


class Engine:
    """A simulated prefiller or decoder, with its ranks, HTTP server and KV side channels.

    Like an original Ascend rank, it registers as soon as it is created, but serves only after
    `start` has been called.
    """

    routes: Routes

    def __init__(self, config: Config, collective: Collective) -> None:
        self.config = config
        self._collective = collective
        self._faults = Script()
        self.rooms = Rooms(config)  # only SGLang uses them
        self._stack = AsyncExitStack()
        with ExitStack() as bound:
            [self._socket] = _bind_in_a_row(bound, config.host, config.port, 1)
            self._kv_sockets = _bind_in_a_row(bound, config.host, config.kv_port, config.dp_size)
            self._stack.enter_context(bound.pop_all())
        self.port: int = self._socket.getsockname()[1]
        self.address = f"{config.host}:{self.port}"
        self.kv_address = f"{config.host}:{self._kv_sockets[0].getsockname()[1]}"
        self._announcements = Announcements(self.address, config)
        self._stack.callback(self._announcements.close)
        if config.dp_proxy:
            self._announcements.register_once(config.dp_proxy)
        if config.notify:
            self._announcements.connect_steps(config.notify)

    async def start(self) -> None:
        config = self.config
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE / 2)
        session = await self._stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        ranks = [self._start_rank(number, session) for number in range(config.dp_size)]
        channels = [rank.dialect.channel for rank in ranks]
        for channel, kv_socket in zip(channels, self._kv_sockets, strict=True):
            side_channel = web.Application()
            side_channel.add_routes([*channel.routes(), bootstrap_route(channels)])
            if config.disaggregation_mode == "prefill" and channel is channels[0]:
                side_channel.add_routes(self.rooms.routes())
            await self._serve(side_channel, kv_socket)
        self.routes = (
            SglangRoutes(config, ranks, self._faults, self.rooms)
            if config.is_sglang
            else Routes(config, ranks, self._faults)
        )
        app = self.routes.app()
        if ranks[0].dialect.has_fixed_peers:
            for channel in channels:
                channel.share_with(channels[0])
            app.add_routes(channels[0].routes())
        await self._serve(app, self._socket)
        for pd_proxy in filter(None, config.pd_proxy.split(",")):
            kind = "P" if config.role == "prefill" else "D"
            heartbeat = self._announcements.heartbeat(pd_proxy, kind, self.kv_address)
            self._stack.callback(asyncio.create_task(heartbeat).cancel)

    async def stop(self) -> None:
        """Stop as if the engine had crashed: cut open requests, and tell no proxy."""
        await self._stack.aclose()

    def _start_rank(self, number: int, session: aiohttp.ClientSession) -> Rank:
        stats: Counter[str] = Counter()
        channel = Channel(self.config, self._kv_sockets[number].getsockname()[1], session, stats)
        self._stack.callback(channel.close)
        collective = (
            self._collective
            if number == 0 or self._collective.dummy_steps
            else Collective(1, self._collective.step_time, self._collective.time_per_token)
        )
        scheduler = Scheduler(
            collective, self._announcements.announce_step, self._faults, self.config
        )
        dialect = (
            RoomConnector(channel, self.rooms, session)
            if self.config.is_sglang
            else DIALECTS[self.config.connector](channel)
        )
        rank = Rank(scheduler, dialect, stats)
        channel.in_background(scheduler.run(rank.after_step))
        channel.in_background(rank.line.keep_giving_seats())
        channel.in_background(rank.keep_renewing_leases())
        return rank

    async def _serve(self, app: web.Application, bound: socket.socket) -> None:
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=_KEEP_ALIVE,
            access_log=None,
            shutdown_timeout=0.01,
        )
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.SockSite(runner, bound, backlog=2048).start()


def _bind_in_a_row(stack: ExitStack, host: str, first: int, count: int) -> list[socket.socket]:
    """Bind `count` consecutive ports, starting at `first`, or at any free port if that is 0."""
    tries_left = 1 if first else _TRIES_FOR_PORTS_IN_A_ROW
    while True:
        with ExitStack() as attempt:
            sockets = [attempt.enter_context(socket.socket()) for _ in range(count)]
            try:
                port = first
                for one in sockets:
                    one.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, bool(first))
                    one.bind((host, port))
                    port = one.getsockname()[1] + 1
            except OSError:
                if not (tries_left := tries_left - 1):
                    raise
                continue
            stack.enter_context(attempt.pop_all())
            return sockets
