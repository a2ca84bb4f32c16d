"""Calling engines over pooled HTTP connections."""

import asyncio
import functools
import socket
import ssl
from collections import deque

from proxy_core.errors import Cause, ProxyError, describe, is_our_shortage
from proxy_core.http.messages import Call
from proxy_core.relay.connection import Connection, HttpLeg
from proxy_core.relay.leg import Leg
from registry import clock
from registry.address import Address

CONNECT_TIMEOUT = 5.0
# vLLM closes a connection after 5 idle seconds, and would lose a request sent at that moment.
IDLE_LIMIT = 3.0
# Seconds of quiet before the first keep-alive packet, seconds between them, and how many.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 2}
# TCP sends no keep-alive while data is unacknowledged, and would retransmit for 15 minutes.
_UNACKNOWLEDGED_MS = 20_000


class HttpClient:
    """Opens legs to engines, and keeps idle connections for reuse."""

    def __init__(self, idle_limit: float = IDLE_LIMIT) -> None:
        self._idle_limit = idle_limit
        # Each address has its idle connections, oldest first, with the time when each expires.
        self._idle: dict[Address, deque[tuple[float, Connection]]] = {}
        self._sweep: asyncio.TimerHandle | None = None

    async def open(self, address: Address, call: Call, peer: str) -> Leg:
        """Send the call. `peer` names the engine in error messages."""
        return _send(self._take_idle(address) or await self._connect(address, peer), call, peer)

    def open_warm(self, address: Address, call: Call, peer: str) -> Leg | None:
        """Like `open`, but return None unless an idle connection is ready."""
        connection = self._take_idle(address)
        return _send(connection, call, peer) if connection else None

    def close(self) -> None:
        if self._sweep:
            self._sweep.cancel()
        for address in list(self._idle):
            self.drop_idle(address)

    def drop_idle(self, address: Address) -> None:
        for _, connection in self._idle.pop(address, ()):
            connection.close()

    async def _connect(self, address: Address, peer: str) -> Connection:
        keep = functools.partial(self._keep, address)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                transport, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(address.authority, keep, address.path),
                    address.host,
                    address.port,
                    ssl=tls_client_context() if address.tls else None,
                )
        except TimeoutError:
            message = f"{peer} did not accept a connection within {CONNECT_TIMEOUT:g} s"
            raise ProxyError(504, message, cause=Cause.UNSENT) from None
        except OSError as error:
            if is_our_shortage(error):
                message = f"this proxy cannot open a connection: {describe(error)}"
                raise ProxyError(503, message, cause=Cause.LOCAL) from None
            message = f"cannot connect to {peer}: {describe(error)}"
            raise ProxyError(502, message, cause=Cause.UNSENT) from None
        if transport.is_closing():
            raise ProxyError(502, f"{peer} closed the connection at once", cause=Cause.UNSENT)
        notice_silent_engine(transport.get_extra_info("socket"))
        return connection

    def _take_idle(self, address: Address) -> Connection | None:
        idle = self._idle.get(address)
        while idle:
            expiry, connection = idle.pop()
            if clock.now() < expiry and not connection.transport.is_closing():
                return connection
            connection.close()
        return None

    def _keep(self, address: Address, connection: Connection) -> None:
        expiry = clock.now() + self._idle_limit
        self._idle.setdefault(address, deque()).append((expiry, connection))
        self._schedule_sweep()

    def _schedule_sweep(self) -> None:
        if self._idle and not self._sweep:
            loop = asyncio.get_running_loop()
            self._sweep = loop.call_later(self._idle_limit / 4, self._close_expired)

    def _close_expired(self) -> None:
        now = clock.now()
        for address, idle in list(self._idle.items()):
            while idle and idle[0][0] <= now:
                idle.popleft()[1].close()
            if not idle:
                del self._idle[address]
        self._sweep = None
        self._schedule_sweep()


def notice_silence(sock: socket.socket) -> None:
    """Turn on TCP keep-alives.

    A host that loses power resets no connection, so we could otherwise await a reply for an hour.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):  # macOS lacks TCP_KEEPIDLE
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def notice_silent_engine(sock: socket.socket) -> None:
    """Also give up on what we send to it. A client may be slow to read, but an engine is not."""
    notice_silence(sock)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux only
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_MS)


def _send(connection: Connection, call: Call, peer: str) -> Leg:
    try:
        call.check_fresh()
    except ProxyError:
        connection.close()
        raise
    leg = HttpLeg(peer)
    connection.send(call, leg)
    return leg


@functools.cache
def tls_client_context() -> ssl.SSLContext:
    return ssl.create_default_context()
