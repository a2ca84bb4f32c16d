"""ZeroMQ sockets on an asyncio loop."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import zmq

from registry.address import Address

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

# libzmq hangs up on a larger frame instead of reading it into memory.
_MAX_FRAME_BYTES = 4 * 1024 * 1024
_MAX_LOSSLESS_FRAME_BYTES = 64 * 1024 * 1024
_MAX_UNSENT_MESSAGES = 64  # for each connection
# This is far more than a node sends to a frozen proxy before it hangs up. libzmq 4.3.5 aborts the
# process if a peer that pings hangs up on a full queue (zeromq/libzmq#4364).
_MAX_UNREAD_MESSAGES = 1024
# We keep only this many frames of a message. No valid message has so many, so it is still refused.
_MAX_FRAMES = 16
# Each link takes three sockets, so ZeroMQ's default of 1,023 would limit a PD proxy to 340 nodes.
_MAX_SOCKETS = 16384
_MESSAGES_PER_TURN = 16
# A peer that sends faster than we read must not occupy the event loop for ever.
_MOST_MESSAGES_AT_ONCE = 4096
_READABLE, _NOW, _NOW_AND_MORE = map(int, (zmq.POLLIN, zmq.NOBLOCK, zmq.NOBLOCK | zmq.SNDMORE))
_PING_INTERVAL = 2.0
_PING_TIMEOUT = 3.0
# Seconds until a listener drops a connection whose other end has vanished.
_VANISHED_AFTER = 60
# The backlog is large because all the peers of a frozen process dial it again and again.
_BACKLOG = 4096


@contextmanager
def new_context() -> Iterator[Context]:
    context: Context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.MAXMSGSIZE, _MAX_FRAME_BYTES)
    context.setsockopt(zmq.SNDHWM, _MAX_UNSENT_MESSAGES)
    context.setsockopt(zmq.RCVHWM, _MAX_UNREAD_MESSAGES)
    try:
        yield context
    finally:
        context.destroy()


def pinging_socket(context: Context, kind: int) -> Socket:
    sock = context.socket(kind)
    drop_silent_peers(sock, _PING_INTERVAL, _PING_TIMEOUT)
    return sock


def drop_silent_peers(sock: Socket, ping_interval: float, timeout: float) -> None:
    """Hang up on a peer that is frozen or cut off, which TCP alone takes minutes to notice."""
    sock.setsockopt(zmq.HEARTBEAT_IVL, round(ping_interval * 1000))
    sock.setsockopt(zmq.HEARTBEAT_TIMEOUT, round(timeout * 1000))
    # A ping's timeout starts only when it is written, which a full send buffer can prevent.
    sock.setsockopt(zmq.TCP_MAXRT, round((ping_interval + timeout) * 1000))


def lossless_socket(context: Context, kind: int) -> Socket:
    """A socket with no high-water mark at which to drop or block. Its user must bound the flow."""
    sock = pinging_socket(context, kind)
    sock.set_hwm(0)
    sock.setsockopt(zmq.MAXMSGSIZE, _MAX_LOSSLESS_FRAME_BYTES)
    return sock


def _drop_vanished_peers(sock: Socket) -> None:
    # The peer's kernel answers TCP keep-alives, so a silent, busy or frozen rank stays connected.
    sock.setsockopt(zmq.TCP_KEEPALIVE, 1)
    sock.setsockopt(zmq.TCP_KEEPALIVE_IDLE, _VANISHED_AFTER // 2)
    sock.setsockopt(zmq.TCP_KEEPALIVE_INTVL, _VANISHED_AFTER // 6)
    sock.setsockopt(zmq.TCP_KEEPALIVE_CNT, 3)
    # TCP sends no keep-alive while data is unacknowledged, so that case needs its own limit.
    sock.setsockopt(zmq.TCP_MAXRT, _VANISHED_AFTER * 1000)


def bind(sock: Socket, host: str, port: int) -> int:
    """Listen, and return the port. Port 0 lets the system choose one. Raises OSError."""
    # libzmq would read a host name as the name of a network interface, so resolve it first.
    family, ip = resolve_for_binding(host)
    sock.setsockopt(zmq.IPV6, family == socket.AF_INET6)
    sock.setsockopt(zmq.BACKLOG, _BACKLOG)
    if not sock.getsockopt(zmq.HEARTBEAT_IVL):
        _drop_vanished_peers(sock)
    try:
        sock.bind(f"tcp://{Address(ip, port).authority}")
    except zmq.ZMQError as error:
        sock.close()
        raise OSError(error.errno, zmq.strerror(error.errno or 0)) from None
    return int(sock.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])


def resolve_for_binding(host: str) -> tuple[socket.AddressFamily, str]:
    """Resolve a host name. Prefer IPv4 if the name has both kinds, as `localhost` does."""
    family, *_, address = min(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM))
    return family, str(address[0])


def connect(sock: Socket, peer: Address) -> None:
    sock.setsockopt(zmq.IPV6, ":" in peer.host)
    sock.connect(f"tcp://{peer.authority}")


class Inbox:
    """Calls `deliver` with the frames of each message that a socket receives.

    The socket's descriptor is edge-triggered. It does not signal again for messages that we leave
    unread, or for those that arrive while we send. All sending must therefore go through `send`.
    """

    def __init__(self, sock: Socket, deliver: Callable[[list[bytes]], None]) -> None:
        self._socket = sock
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._descriptor = sock.fileno()
        self._loop.add_reader(self._descriptor, self.drain)
        self._loop.call_soon(self.drain)

    def drain(self, everything: bool = False) -> None:
        """Deliver waiting messages. Without `everything`, yield to the loop after a few of them."""
        delivered, most = 0, _MOST_MESSAGES_AT_ONCE if everything else _MESSAGES_PER_TURN
        try:
            while self._has_message():
                if delivered == most:
                    self._loop.call_soon(self.drain)
                    return
                delivered += 1
                self._deliver(self._frames_from(self._socket.recv(_NOW, copy=False)))
        except Exception:
            self._loop.call_soon(self.drain)
            raise

    def send(self, frames: list[bytes]) -> None:
        try:
            # `send_multipart` would take twice as long.
            for frame in frames[:-1]:
                self._socket.send(frame, _NOW_AND_MORE)
            self._socket.send(frames[-1], _NOW)
        finally:
            if self._has_message():
                self._loop.call_soon(self.drain)

    def close(self, linger: float = 0) -> None:
        """Close the socket. Unsent messages get `linger` seconds to leave."""
        if not self._socket.closed:
            self._loop.remove_reader(self._descriptor)
            self._socket.close(round(linger * 1000))

    def _frames_from(self, frame: zmq.Frame) -> list[bytes]:
        # Frames say whether more follow, which spares `recv_multipart`'s slow option look-ups.
        frames = [frame.bytes]
        while frame.more:
            frame = self._socket.recv(_NOW, copy=False)
            if len(frames) < _MAX_FRAMES:
                frames.append(frame.bytes)
        return frames

    def _has_message(self) -> bool:
        return not self._socket.closed and bool(cast(int, self._socket.get(zmq.EVENTS)) & _READABLE)


class InboxWithHosts(Inbox):
    """Puts the IP address of each message's sender before its frames."""

    def _frames_from(self, frame: zmq.Frame) -> list[bytes]:
        return [str(frame.get("Peer-Address")).encode(), *super()._frames_from(frame)]
