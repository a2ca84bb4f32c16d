"""Running Hypercorn on our own listening socket.

We accept connections ourselves and hand each to Hypercorn's `TCPServer`. This gives us the
transport, so we can write tokens to it directly, and we learn first when a client is slow or gone.
"""

import asyncio
import functools
import logging
import socket
import sys
from collections.abc import Mapping
from typing import Any, Self, cast

import hypercorn.protocol
from hypercorn import events as transport_events
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio import tcp_server
from hypercorn.asyncio.task_group import TaskGroup, _handle
from hypercorn.asyncio.tcp_server import TCPServer
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.protocol import h2
from hypercorn.typing import ASGIFramework, LifespanState

from proxy_core.relay.http_client import notice_silence
from proxy_core.relay.write_batch import WriteBatch
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.certificate import Certificate
from proxy_core.server.connection import STATE_KEY, ClientConnection
from proxy_core.server.http1 import QuickH11Protocol
from proxy_core.server.http2 import BoundedStreamBuffer, TolerantH2Protocol
from proxy_core.server.inbox import Inbox
from registry.sockets import resolve_for_binding

log = logging.getLogger(__name__)

_BACKLOG = 4096
# This outlasts load balancers' idle timeouts, so we never close a connection as they reuse it.
_KEEP_ALIVE = 75.0
_CLOSE_GRACE = 1.0
_ACCEPTOR_KEY = "lockstep.acceptor"


def listen(host: str, port: int) -> socket.socket:
    family, ip = resolve_for_binding(host)
    both_families = ip == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both_families
    )
    notice_silence(listener)  # the connections that it accepts inherit this
    return listener


def acceptor_of(scope: Mapping[str, Any]) -> Acceptor:
    return cast(Acceptor, scope["state"][_ACCEPTOR_KEY])


class _InboxTaskGroup(TaskGroup):
    """Gives each request an `Inbox`. Hypercorn's queue would need a task of its own to read it."""

    async def spawn_app(self, app: Any, config: Config, scope: Any, send: Any) -> Any:
        inbox: Any = Inbox()
        # The last two arguments are for WSGI apps.
        self.spawn(_handle, app, config, scope, inbox, send, None, None)
        return inbox.put


class _IdleTimer:
    """Closes a connection that stays idle. Hypercorn would start two tasks after each request."""

    def __init__(self, client: ClientConnection, seconds: float) -> None:
        self._client = client
        self._seconds: float | None = seconds
        self._timer: asyncio.TimerHandle | None = None

    async def restart(self, *_: object) -> None:
        self._start()

    async def stop(self) -> None:
        self._cancel()

    def hurry(self) -> None:
        """From now on, close the connection as soon as it is idle."""
        if self._seconds is not None:
            self._seconds = 0
        if self._timer:
            self._start()

    def retire(self) -> None:
        """The connection has ended, and a timer would only keep it in memory."""
        self._seconds = None
        self._cancel()

    def _start(self) -> None:
        self._cancel()
        if self._seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._client.close)

    def _cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None


class _LeanTcpServer(TCPServer):
    """Hypercorn's connection, with a cheaper idle timeout, and with its small writes joined."""

    def __init__(self, client: ClientConnection, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.client = client
        self.idle_timer = _IdleTimer(client, self.config.keep_alive_timeout)
        self.idle_task = cast(Any, self.idle_timer)

    async def protocol_send(self, event: transport_events.Event) -> None:
        if not isinstance(event, transport_events.RawData):
            await super().protocol_send(event)
            return
        try:
            self.client.write_soon(event.data)
            await self.writer.drain()
        except (ConnectionError, RuntimeError):
            await self.protocol.handle(transport_events.Closed())

    async def _read_data(self) -> None:
        await super()._read_data()
        self.idle_timer.retire()

    async def _close(self) -> None:
        self.idle_timer.retire()
        self.client.flush()
        await super()._close()


h2.StreamBuffer = BoundedStreamBuffer  # type: ignore[misc]
hypercorn.protocol.H2Protocol = TolerantH2Protocol  # type: ignore[attr-defined]
hypercorn.protocol.H11Protocol = QuickH11Protocol  # type: ignore[attr-defined]
tcp_server.TaskGroup = _InboxTaskGroup  # type: ignore[attr-defined]


class HttpServer:
    """Serves an ASGI app on a listening socket, for the length of an `async with` block."""

    def __init__(self, app: ASGIFramework, sock: socket.socket, tls: Certificate | None) -> None:
        self._tls = tls
        self._app = ASGIWrapper(app)
        self._socket = sock
        self._config = Config()
        self._config.keep_alive_timeout = _KEEP_ALIVE
        # By default Hypercorn cuts an HTTP/2 connection after 1,000 requests, even in mid-stream.
        self._config.keep_alive_max_requests = sys.maxsize
        self._config.include_server_header = False
        self._config.errorlog = log
        self._context = WorkerContext(max_requests=None)
        self._clients: dict[asyncio.Task[Any], _LeanTcpServer] = {}

    async def __aenter__(self) -> Self:
        new_connection = functools.partial(ClientConnection, self._serve, WriteBatch(), _KEEP_ALIVE)
        self._acceptor = Acceptor(self._socket, self._tls, new_connection)
        return self

    def has_unsent_bytes(self) -> bool:
        return any(server.client.has_unsent_bytes() for server in self._clients.values())

    async def __aexit__(self, *_: object) -> None:
        self._acceptor.close()
        await self._context.terminated.set()
        for server in self._clients.values():
            server.idle_timer.hurry()
        if self._clients:
            await asyncio.wait(self._clients, timeout=_CLOSE_GRACE)
        for server in self._clients.values():
            server.client.transport.abort()
        if self._clients:
            await asyncio.wait(self._clients, timeout=_CLOSE_GRACE)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = cast(ClientConnection | None, writer.transport.get_protocol())
        task = asyncio.current_task()
        if client is None or task is None or writer.is_closing():
            return
        state = LifespanState({STATE_KEY: client, _ACCEPTOR_KEY: self._acceptor})
        loop = asyncio.get_running_loop()
        server = self._clients[task] = _LeanTcpServer(
            client, self._app, loop, self._config, self._context, state, reader, writer
        )
        if self._context.terminated.is_set():
            server.idle_timer.hurry()
        try:
            await server.run()
        finally:
            del self._clients[task]
