"""ZeroMQ sockets on an asyncio loop."""

import asyncio
import socket
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import zmq
from zmq.utils.monitor import parse_monitor_message

from registry.address import Address

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

# libzmq hangs up on a larger frame instead of reading it into memory.
_MAX_FRAME_BYTES = 64 * 1024 * 1024
# A link takes three, and the default of 1,023 would limit a front door to 340 nodes.
_MAX_SOCKETS = 16384
_MESSAGES_PER_TURN = 16
_READABLE = int(zmq.POLLIN)
_PING_MS = 2000
_PING_TIMEOUT_MS = 3000


@contextmanager
def new_context() -> Iterator[Context]:
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
    try:
        yield context
    finally:
        context.destroy()


def drop_silent_peers(sock: Socket, ping_ms: int = _PING_MS) -> None:
    """Hang up on a peer that is frozen or cut off, which TCP alone takes minutes to notice."""
    sock.setsockopt(zmq.HEARTBEAT_IVL, ping_ms)
    sock.setsockopt(zmq.HEARTBEAT_TIMEOUT, _PING_TIMEOUT_MS)


def lossless_socket(context: Context, kind: int) -> Socket:
    """A socket with no high-water mark at which to drop or block. Its user must bound the flow."""
    sock = context.socket(kind)
    sock.set_hwm(0)
    drop_silent_peers(sock)
    return sock


def bind(sock: Socket, host: str, port: int) -> int:
    """Listen, and return the port, which 0 leaves to the system. Raises OSError."""
    # libzmq takes a name here for a network interface, so resolve it first.
    family, ip = resolve_for_binding(host)
    sock.setsockopt(zmq.IPV6, family == socket.AF_INET6)
    try:
        sock.bind(f"tcp://{Address(ip, port).authority}")
    except zmq.ZMQError as error:
        sock.close()
        raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
    return int(sock.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def resolve_for_binding(host: str) -> tuple[socket.AddressFamily, str]:
    """IPv4 wins where a name has both kinds, as `localhost` does."""
    family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
    return family, str(address[0])


def connect(sock: Socket, peer: Address) -> None:
    sock.setsockopt(zmq.IPV6, ":" in peer.host)
    sock.connect(f"tcp://{peer.authority}")


class Inbox:
    """Calls `deliver` with the frames of each message that a socket receives.

    The socket's descriptor is edge-triggered. It stays silent about what we leave unread, and
    about what arrives while we send, so sending must go through here too.
    """

    def __init__(self, sock: Socket, deliver: Callable[[list[bytes]], None]) -> None:
        self._socket = sock
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._descriptor = sock.fileno()
        self._loop.add_reader(self._descriptor, self.drain)
        self._loop.call_soon(self.drain)

    def drain(self, everything: bool = False) -> None:
        """Deliver what has arrived. Unless told otherwise, let other work in during a flood."""
        delivered = 0
        try:
            while self._has_message():
                if delivered == _MESSAGES_PER_TURN and not everything:
                    self._loop.call_soon(self.drain)
                    return
                delivered += 1
                self._deliver(self._receive())
        except Exception:
            self._loop.call_soon(self.drain)
            raise

    def send(self, frames: list[bytes]) -> None:
        try:
            self._socket.send_multipart(frames, zmq.NOBLOCK)
        finally:
            if self._has_message():
                self._loop.call_soon(self.drain)

    def close(self, linger: float = 0) -> None:
        """`linger` is how long unsent messages may take to leave."""
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close(round(linger * 1000))

    def _receive(self) -> list[bytes]:
        # Frames say whether more follow, which spares `recv_multipart`'s slow option look-ups.
        frames = [self._socket.recv(zmq.NOBLOCK, copy=False)]
        while frames[-1].more:
            frames.append(self._socket.recv(zmq.NOBLOCK, copy=False))
        return [frame.bytes for frame in frames]

    def _has_message(self) -> bool:
        return not self._socket.closed and bool(cast(int, self._socket.get(zmq.EVENTS)) & _READABLE)


class ConnectionWatch:
    """Reports when a socket that dials one peer gains or loses its connection."""

    def __init__(self, sock: Socket, changed: Callable[[bool], None]) -> None:
        self._socket = sock
        self._changed = changed
        self._connected = False
        # The default name is built from a descriptor number, which a later socket can reuse.
        events = sock.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED, f"inproc://{uuid.uuid4()}"
        )
        self._inbox = Inbox(events, self._receive)

    def _receive(self, frames: list[bytes]) -> None:
        connected = parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
        if connected != self._connected:
            self._connected = connected
            self._changed(connected)

    def close(self) -> None:
        self._socket.disable_monitor()
        self._inbox.close()
