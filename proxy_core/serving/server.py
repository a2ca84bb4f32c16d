"""Hypercorn on a listening socket of ours. The only file that reaches into Hypercorn.

We accept connections ourselves and hand each to Hypercorn's `TCPServer`, so that we can see
a client leave whatever Hypercorn is waiting for, and decide how connections end at shutdown.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.typing import ASGIFramework, LifespanState

from registry.sockets import resolve_for_binding

log = logging.getLogger(__name__)

_BACKLOG = 4096
# Longer than load balancers keep a connection, so that it is never we who close it under them.
_KEEP_ALIVE = 75.0
_CLOSE_GRACE = 1.0
_STATE_KEY = "lockstep.connection"


def listen(host: str, port: int) -> socket.socket:
    family, ip = resolve_for_binding(host)
    both_families = ip == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(
        (ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both_families
    )


class ClientConnection(asyncio.StreamReaderProtocol):
    transport: asyncio.Transport

    def __init__(self, serve: Callable[..., Any]) -> None:
        super().__init__(asyncio.StreamReader(), serve)
        self.on_gone: set[Callable[[], object]] = set()

    @staticmethod
    def of(scope: Mapping[str, Any]) -> "ClientConnection":
        return cast(ClientConnection, scope["state"][_STATE_KEY])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        super().connection_made(transport)

    def eof_received(self) -> bool | None:
        self._gone()
        return super().eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone()
        super().connection_lost(exc)

    def _gone(self) -> None:
        # Hypercorn stops reading, and so misses this, if any byte follows the request.
        while self.on_gone:
            self.on_gone.pop()()


class HttpServer:
    def __init__(self, app: ASGIFramework, sock: socket.socket) -> None:
        self._app = ASGIWrapper(app)
        self._socket = sock
        self._config = Config()
        self._config.keep_alive_timeout = _KEEP_ALIVE
        self._config.include_server_header = False
        self._config.errorlog = log
        self._context = WorkerContext(max_requests=None)
        self._clients: dict[asyncio.Task[Any], ClientConnection] = {}

    async def __aenter__(self) -> Self:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self._serve), sock=self._socket, backlog=_BACKLOG
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._server.close()
        await self._context.terminated.set()
        if self._clients:
            await asyncio.wait(self._clients, timeout=_CLOSE_GRACE)
        for client in self._clients.values():
            client.transport.abort()
        if self._clients:
            await asyncio.wait(self._clients, timeout=_CLOSE_GRACE)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = cast(ClientConnection | None, writer.transport.get_protocol())
        task = asyncio.current_task()
        if client is None or task is None or writer.is_closing():
            return
        state = LifespanState({_STATE_KEY: client})
        loop = asyncio.get_running_loop()
        self._clients[task] = client
        try:
            await TCPServer(self._app, loop, self._config, self._context, state, reader, writer)
        finally:
            del self._clients[task]
