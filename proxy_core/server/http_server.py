"""Serving a Quart app on our own listening socket."""

import asyncio
import functools
import socket
from typing import Self

from quart import Quart

from proxy_core.relay.http_client import notice_silence
from proxy_core.relay.write_batch import WriteBatch
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.certificate import Certificate
from proxy_core.server.connection import ClientConnection
from proxy_core.server.hypercorn_bridge import Hypercorn
from proxy_core.server.intake import Intake
from proxy_core.server.short_cut import take_short_cut
from registry import clock
from registry.sockets import resolve_for_binding

_BACKLOG = 4096
# This outlasts load balancers' idle timeouts, so we never close a connection as they reuse it.
_KEEP_ALIVE = 75.0
_CLOSE_GRACE = 1.0
_POLL = 0.005


def listen(host: str, port: int) -> socket.socket:
    family, ip = resolve_for_binding(host)
    both_families = ip == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(
        (ip, port), family=family, backlog=_BACKLOG, dualstack_ipv6=both_families
    )
    notice_silence(listener)  # the connections that it accepts inherit this
    return listener


class HttpServer:
    """Serves for the length of an `async with` block. An app with an intake has the short cut."""

    def __init__(self, app: Quart, sock: socket.socket, tls: Certificate | None) -> None:
        self._socket, self._tls = sock, tls
        self._hypercorn = Hypercorn(app)
        self._intake: Intake | None = app.extensions.get("intake")
        self._sends_away = False

    async def __aenter__(self) -> Self:
        new_connection = functools.partial(ClientConnection, self._serve, WriteBatch(), _KEEP_ALIVE)
        standings = self._intake.standings if self._intake else None
        self._acceptor = Acceptor(self._socket, self._tls, new_connection, standings)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._acceptor.close()
        await self._hypercorn.stop()
        for client in self._acceptor.clients():
            client.close_when_idle()
        await self._until_closed()
        for client in self._acceptor.clients():
            client.transport.abort()
        await self._until_closed()

    @property
    def connections(self) -> int:
        return self._acceptor.connections

    def send_clients_away(self, even_if_busy: bool = False) -> None:
        """From now on, tell each client not to use its connection again."""
        self._sends_away = True
        for client in self._acceptor.clients():
            client.send_away(even_if_busy)

    def stop_listening(self) -> None:
        self._acceptor.stop_listening()

    def has_unsent_bytes(self) -> bool:
        return any(client.has_unsent_bytes() for client in self._acceptor.clients())

    async def _serve(self, client: ClientConnection) -> None:
        if self._sends_away:
            client.send_away()
        if not (self._intake and await take_short_cut(client, self._intake, self._acceptor)):
            await self._hypercorn.serve(client, self._acceptor)

    async def _until_closed(self) -> None:
        deadline = clock.now() + _CLOSE_GRACE
        while self._acceptor.clients() and clock.now() < deadline:
            await asyncio.sleep(_POLL)
