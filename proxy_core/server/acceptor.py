"""Accepting clients' connections, as far as the file descriptor limit allows.

The event loop's own server accepts only one connection in each turn of the loop. When turns are
slow, a health probe would wait behind every other new client. That server also keeps accepting
until no descriptor is left for connecting to an engine.
"""

import asyncio
import logging
import resource
import socket
import sys
from collections.abc import Callable

from proxy_core.errors import ProxyError, describe, is_our_shortage
from proxy_core.exchange.holdings import Holder, Holdings
from proxy_core.exchange.standing import Standing, Standings
from proxy_core.server.certificate import Certificate
from proxy_core.server.connection import ClientConnection
from proxy_core.server.descriptors import PER_REQUEST, Descriptors
from proxy_core.server.unused import silence_in_backlog, to_close
from registry import clock

log = logging.getLogger(__name__)

_ACCEPTS_PER_TURN = 128
_DELAY = 0.02
_WAIT_FOR_LEAVERS = 2.0
# In a shortage, clients get this many seconds to send a request before we close idle connections.
_NOTICE = 0.25
# With tenants we do not wait, since a higher priority may be in the backlog. We only leave
# so long between sweeps that they take little of the CPU.
_SWEEP_PER_CONNECTION = 0.00002
_BETWEEN_WARNINGS = 60.0


class Acceptor:
    """Accepts connections and admits requests, and turns clients away when descriptors run low."""

    def __init__(
        self,
        listener: socket.socket,
        tls: Certificate | None,
        new_connection: Callable[[Callable[[ClientConnection], None]], ClientConnection],
        standings: Standings | None = None,
    ) -> None:
        self._standings = standings or Standings()
        self._holdings = Holdings(self._refusal)
        self._listener = listener
        self._tls = tls
        self._new_connection = new_connection
        self._loop = asyncio.get_running_loop()
        # Each connection maps to the task that opens it. With TLS, that task runs the handshake.
        self._connections: dict[ClientConnection, asyncio.Task[None]] = {}
        self._leaving: set[ClientConnection] = set()  # refused, and about to be closed
        self._requests = 0
        self._restarting: asyncio.TimerHandle | None = None
        self._sweeping: asyncio.TimerHandle | None = None
        self._next_warning = 0.0
        listener.setblocking(False)
        self._listen()

    @property
    def connections(self) -> int:
        return len(self._connections)

    def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        self.stop_listening()
        for opening in self._connections.values():
            opening.cancel()

    def stop_listening(self) -> None:
        if self._restarting:
            self._restarting.cancel()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def clients(self) -> list[ClientConnection]:
        return [client for client, opening in self._connections.items() if opening.done()]

    def admit(self, client: ClientConnection, is_http2: bool, holder: Holder | None) -> None:
        """Reserve descriptors for a request until `release`, or raise a 429."""
        # Refused connections are about to close. Counting them would refuse all of a burst.
        descriptors = self._descriptors(leaving=len(self._leaving))
        fits = descriptors.has_room_for_request
        if holder:
            client.note_tenant(holder.standing)
            if not fits:
                self.spare_connection(client, holder.standing, is_http2)
            # Connections without a request do not count against a tenant, since they make way.
            needed = PER_REQUEST + (not client.requests)
            fits = holder.take(self._holdings, needed, descriptors.for_requests)
        if not fits:
            if not is_http2 and client in self._connections:
                self._leaving.add(client)
            raise self._refusal()
        self._requests += 1
        client.note_admitted()

    def spare_connection(self, client: ClientConnection, whose: Standing, is_http2: bool) -> None:
        """In a shortage, only the foremost tenant keeps a connection after its reply."""
        if not self._descriptors().has_room_for_request:
            self._sweep_soon()
            if not (is_http2 or whose.is_foremost):
                client.close_when_idle()

    async def until_room(self) -> None:
        """Wait for refused connections to free their descriptors, before calling any engine."""
        if not (self._leaving or self._sweeping):
            return
        deadline = clock.now() + _WAIT_FOR_LEAVERS
        while self._is_overdrawn():
            if clock.now() > deadline:
                raise self._refusal()
            self._sweep_soon()
            await asyncio.sleep(_DELAY)

    def release(self, client: ClientConnection) -> None:
        self._requests -= 1
        client.note_ended()

    def _is_overdrawn(self) -> bool:
        can_mend = bool(self._leaving or self._standings.by_tenant)
        return can_mend and self._descriptors().room_for_connections < 0

    def _refusal(self) -> ProxyError:
        refusal = self._descriptors().refusal()
        self._note_shortage(str(refusal))
        return refusal

    def _descriptors(self, leaving: int = 0) -> Descriptors:
        # An operator can change the limit while we run.
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        limit = sys.maxsize if limit == resource.RLIM_INFINITY else limit
        return Descriptors(limit, len(self._connections) - leaving, self._requests)

    def _listen(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        descriptors = self._descriptors()
        if descriptors.room_for_connections <= 0:
            self._stop_accepting(str(descriptors.refusal()))
        for _ in range(min(descriptors.room_for_connections, _ACCEPTS_PER_TURN)):
            try:
                sock, _ = self._listener.accept()
            except BrokenPipeError:  # a worker's supervisor has gone
                self._loop.remove_reader(self._listener.fileno())
                return
            except OSError as error:
                # Any other error means that no client is waiting, or that the client has left.
                if is_our_shortage(error):
                    self._stop_accepting(f"cannot accept a connection: {describe(error)}")
                return
            client = self._new_connection(self._forget)
            self._connections[client] = self._loop.create_task(self._open(client, sock))

    async def _open(self, client: ClientConnection, sock: socket.socket) -> None:
        context = self._tls.context if self._tls else None
        try:
            if self._sweeping and self._standings.by_tenant:
                client.note_silent_for(silence_in_backlog(sock))
            await self._loop.connect_accepted_socket(lambda: client, sock, ssl=context)
        except (OSError, asyncio.CancelledError):
            self._forget(client)
            sock.close()

    def _forget(self, client: ClientConnection) -> None:
        self._connections.pop(client, None)
        self._leaving.discard(client)

    def _stop_accepting(self, reason: str) -> None:
        """For a moment, new clients wait in the kernel's backlog."""
        self._loop.remove_reader(self._listener.fileno())
        self._restarting = self._loop.call_later(_DELAY, self._listen)
        self._note_shortage(reason)

    def _note_shortage(self, reason: str) -> None:
        self._sweep_soon()
        if (now := clock.now()) >= self._next_warning:
            self._next_warning = now + _BETWEEN_WARNINGS
            log.warning("turning clients away: %s", reason)

    def _sweep_soon(self) -> None:
        if not self._sweeping:
            soon = _DELAY + _SWEEP_PER_CONNECTION * len(self._connections)
            delay = soon if self._standings.by_tenant else _NOTICE
            self._sweeping = self._loop.call_later(delay, self._close_idle)

    def _close_idle(self) -> None:
        self._sweeping = None
        descriptors, now = self._descriptors(), clock.now()
        for client in to_close(self._connections, descriptors.shortfall, self._standings, now):
            if client.lingering:
                client.close_when_idle()
            # One that is still in its TLS handshake cannot be told why.
            elif not self._connections[client].cancel():
                client.turn_away(descriptors.refusal())
