"""Hypercorn on a listening socket of ours. The only file that reaches into Hypercorn.

We accept connections ourselves and hand each to Hypercorn's `TCPServer`. So we hold the
transport, which tokens are written to directly, and hear first when a client is slow or gone.
"""

import asyncio
import logging
import select
import socket
import ssl
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import hypercorn.protocol
from h2.events import DataReceived, Event
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.protocol import h2
from hypercorn.typing import ASGIFramework, LifespanState

from proxy_core.errors import StartupError, describe
from proxy_core.relay.leg import Source
from proxy_core.serving.write_batch import WriteBatch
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


def tls_context(certfile: str | None, keyfile: str | None) -> ssl.SSLContext | None:
    if not certfile:
        if keyfile:
            raise StartupError("--ssl-keyfile needs --ssl-certfile")
        return None
    config = Config()
    config.certfile, config.keyfile, config.keyfile_password = certfile, keyfile or certfile, ""
    try:
        return config.create_ssl_context()
    except OSError as error:
        files = f"the certificate {certfile} with the key {config.keyfile}"
        raise StartupError(f"cannot load {files}: {describe(error)}") from None


class ClientConnection(asyncio.StreamReaderProtocol):
    transport: asyncio.Transport

    def __init__(self, serve: Callable[..., Any], write_batch: WriteBatch) -> None:
        super().__init__(asyncio.StreamReader(), serve)
        self.write_batch = write_batch
        self.on_gone: set[Callable[[], object]] = set()
        # What feeds the transport directly, past Hypercorn's own back-pressure.
        self.source: Source | None = None

    @staticmethod
    def of(scope: Mapping[str, Any]) -> "ClientConnection":
        return cast(ClientConnection, scope["state"][_STATE_KEY])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Hypercorn's own limit does not cover an HTTP/2 connection that never sends a request.
        self._first_request_due = asyncio.get_running_loop().call_later(
            _KEEP_ALIVE, self.transport.abort
        )
        super().connection_made(transport)

    def note_request(self) -> None:
        self._first_request_due.cancel()

    def has_unsent_bytes(self) -> bool:
        if self.transport.is_closing():
            return bool(self.transport.get_write_buffer_size())
        # A TLS transport does not count what it has handed to the one below, which in turn holds
        # bytes back only while the socket is full.
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLOUT)
        return bool(self.transport.get_write_buffer_size()) or not poller.poll(0)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.source:
            self.source.pause()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.source:
            self.source.resume()

    def eof_received(self) -> bool | None:
        self._gone()
        # A TLS connection cannot stay half open.
        return super().eof_received() and not self.transport.get_extra_info("ssl_object")

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone()
        self._first_request_due.cancel()
        super().connection_lost(exc)

    def _gone(self) -> None:
        # Hypercorn stops reading, and so misses this, if any byte follows the request.
        while self.on_gone:
            self.on_gone.pop()()


class _BoundedStreamBuffer(h2.StreamBuffer):
    """Hypercorn's own keeps growing while an HTTP/2 client's window is shut."""

    async def push(self, data: bytes) -> None:
        await super().push(data)
        if len(self.buffer) >= h2.BUFFER_HIGH_WATER:
            await self.drain()


class _TolerantH2Protocol(h2.H2Protocol):
    """Hypercorn's own drops the whole connection when a refused upload goes on."""

    async def _handle_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:
                self.connection.acknowledge_received_data(
                    event.flow_controlled_length, event.stream_id
                )
            else:
                await super()._handle_events([event])
        await self._flush()


class _PromptTcpServer(TCPServer):
    """Hypercorn's own holds on to a closed connection until its keep-alive time is over."""

    _has_ended = False

    async def _read_data(self) -> None:
        await super()._read_data()
        self._has_ended = True
        await self.idle_task.stop()

    async def _idle_timeout(self) -> None:
        if not self._has_ended:
            await super()._idle_timeout()


h2.StreamBuffer = _BoundedStreamBuffer  # type: ignore[misc]
hypercorn.protocol.H2Protocol = _TolerantH2Protocol  # type: ignore[attr-defined]


class HttpServer:
    def __init__(self, app: ASGIFramework, sock: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._tls = tls
        self._app = ASGIWrapper(app)
        self._socket = sock
        self._config = Config()
        self._config.keep_alive_timeout = _KEEP_ALIVE
        # At its limit of 1,000, Hypercorn cuts an HTTP/2 connection with streams still open.
        self._config.keep_alive_max_requests = sys.maxsize
        self._config.include_server_header = False
        self._config.errorlog = log
        self._context = WorkerContext(max_requests=None)
        self._clients: dict[asyncio.Task[Any], ClientConnection] = {}

    async def __aenter__(self) -> Self:
        batch = WriteBatch()
        self._server = await asyncio.get_running_loop().create_server(
            lambda: ClientConnection(self._serve, batch),
            sock=self._socket,
            backlog=_BACKLOG,
            ssl=self._tls,
        )
        return self

    def has_unsent_bytes(self) -> bool:
        return any(client.has_unsent_bytes() for client in self._clients.values())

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
            await _PromptTcpServer(
                self._app, loop, self._config, self._context, state, reader, writer
            )
        finally:
            del self._clients[task]
