"""One simulated engine, a prefiller or a decode rank, from start to stop."""

import asyncio
import socket
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Literal

import aiohttp
from aiohttp import web

from engine_sim import kv
from engine_sim.announce import Announcements
from engine_sim.generation import Generator
from engine_sim.routes import Routes
from engine_sim.scheduler import Collective, Scheduler

_KEEP_ALIVE = 5.0


@dataclass(frozen=True)
class Config:
    role: Literal["prefill", "decode"]
    host: str = "127.0.0.1"
    port: int = 0
    model: str = "simulated"
    max_model_len: int = 131072
    connector: str = "nixl"
    kv_lease: float = 30.0
    kv_sources: tuple[str, ...] = ()  # the prefillers of an ascend-simple decoder
    # Where to heartbeat, to register, and to announce steps. A stock engine does none of these.
    pd_proxy: str = ""
    dp_proxy: str = ""
    notify: str = ""


class Engine:
    """Like an original rank, it registers when it is made and serves only from `start` on."""

    routes: Routes

    def __init__(self, config: Config, collective: Collective) -> None:
        self.config = config
        self._stack = AsyncExitStack()
        self._socket = self._stack.enter_context(socket.socket())
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            self._socket.bind((config.host, config.port))
        except OSError:
            self._socket.close()
            raise
        self.port: int = self._socket.getsockname()[1]
        self.address = f"{config.host}:{self.port}"
        self._announcements = Announcements(self.address)
        self._stack.callback(self._announcements.close)
        if config.dp_proxy:
            self._announcements.register_once(config.dp_proxy)
        if config.notify:
            self._announcements.connect_steps(config.notify)
        self._scheduler = Scheduler(collective, self._announcements.announce_step)

    async def start(self) -> None:
        config = self.config
        session = await self._stack.enter_async_context(
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=_KEEP_ALIVE / 2))
        )
        stats: Counter[str] = Counter()
        ledger = kv.Ledger(config.kv_lease, stats)
        generator = Generator(self._scheduler, self._connector(ledger, session), stats)
        self.routes = Routes(
            config.model, config.max_model_len, self._scheduler, generator, ledger, stats
        )
        self._runner = web.AppRunner(
            self.routes.app(),
            handler_cancellation=True,
            keepalive_timeout=_KEEP_ALIVE,
            access_log=None,
            shutdown_timeout=0.01,
        )
        await self._runner.setup()
        self._stack.push_async_callback(self._runner.cleanup)
        await web.SockSite(self._runner, self._socket, backlog=2048).start()
        self._stack.callback(asyncio.create_task(self._scheduler.run()).cancel)
        if config.pd_proxy:
            kind = "P" if config.role == "prefill" else "D"
            heartbeat = self._announcements.heartbeat(config.pd_proxy, kind)
            self._stack.callback(asyncio.create_task(heartbeat).cancel)

    async def stop(self) -> None:
        """Stop as a crash would: open requests are cut, and no one is told."""
        await self._stack.aclose()

    def _connector(self, ledger: kv.Ledger, session: aiohttp.ClientSession) -> kv.Connector:
        if self.config.connector == "nixl":
            return kv.Nixl(ledger, session, self.config.host, self.port)
        if self.config.role == "prefill":
            return kv.AscendProducer(ledger)
        return kv.AscendConsumer(session, list(self.config.kv_sources))
