"""Relays on loopback that can lose packets, as a broken network does.

A relay that merely stopped reading would still acknowledge data and TCP keep-alives. So its
sockets get a filter that drops whatever arrives. That needs Linux, and no privileges.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import socket
import struct
import termios
from collections import deque

import psutil

from lockstep_cli.local_cluster import LOOPBACK
from tests.support.waiting import until

# A relay has the same port as its target, since a DP proxy's ports are dialled at its one host.
RELAY_HOST = "127.0.0.2"
_SO_ATTACH_FILTER, _SO_DETACH_FILTER = 26, 27
_RETURN_NOTHING = ctypes.create_string_buffer(struct.pack("HBBI", 0x06, 0, 0, 0))
_DROP_ALL = struct.pack("HP", 1, ctypes.addressof(_RETURN_NOTHING))


class Relay:
    """Passes TCP connections on to a loopback port, and can drop or delay their packets."""

    def __init__(self, target_port, port=None, watch=None):
        """`watch` is called with all that clients send."""
        self.watch = watch
        self.delay = 0
        self.holds_requests = False
        self.target_port = target_port
        self.port = port or target_port
        self.address = f"{RELAY_HOST}:{self.port}"
        self._server = None
        self._ends = set()
        self._half_open = set()
        self._is_cut = False

    async def listen(self):
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(
            lambda: _End(self), RELAY_HOST, self.port, backlog=1024
        )
        self.set_cut(self._is_cut)

    def refuse(self):
        """Refuse new connections, as the target does while it is down."""
        if self._server:
            self._server.close()
            self._server = None

    def close(self):
        self.refuse()
        for end in list(self._ends):
            end.transport.abort()

    async def silence_old_connections(self):
        """Silence the open connections for good, with no reset. New connections still work."""
        self._half_open |= (ends := set(self._ends))
        # A deaf socket would resend what was in flight, which the peer takes for a sign of life.
        await until(lambda: not any(_bytes_in_flight(end.socket) for end in ends), seconds=60)
        for end in ends:
            _set_deaf(end.socket, True)

    def is_silenced(self, end):
        return end in self._half_open

    def has_waiting_clients(self):
        """Say whether a client has yet to give up a connection that was silenced."""
        silenced = {end.transport.get_extra_info("peername") for end in self._half_open}
        return any(
            one.status == psutil.CONN_ESTABLISHED and one.laddr in silenced
            for one in psutil.net_connections("tcp4")
            if one.raddr == (RELAY_HOST, self.port)
        )

    def set_cut(self, is_cut):
        """Drop every packet while the path is cut. Afterwards, TCP resends what was lost."""
        self._is_cut = is_cut
        listening = self._server.sockets if self._server else ()
        for one in (*listening, *(end.socket for end in self._ends - self._half_open)):
            _set_deaf(one, is_cut)

    def hold_requests(self, holds):
        """Keep back what clients send, while answers still get through."""
        self.holds_requests = holds
        for end in () if holds else self._ends:
            end.pass_all_on()

    def add(self, end):
        self._ends.add(end)
        if self._is_cut:
            _set_deaf(end.socket, True)

    def remove(self, end):
        self._ends.discard(end)
        self._half_open.discard(end)


class _End(asyncio.Protocol):
    """One of the two sockets of a relayed connection."""

    def __init__(self, relay, other=None):
        self._relay = relay
        self._other = other
        self._is_client = not other
        self._early = b""
        self._delayed = deque()

    def connection_made(self, transport):
        self.transport = transport
        self.socket = transport.get_extra_info("socket")
        self._relay.add(self)
        if not self._other:
            self._dialling = asyncio.create_task(self._dial())

    def data_received(self, data):
        if not self._other:
            self._early += data
            return
        if self._is_client and self._relay.watch:
            self._relay.watch(data)
        self._delayed.append(data)
        if self._is_client and self._relay.holds_requests:
            return
        if self._relay.delay:
            asyncio.get_running_loop().call_later(self._relay.delay, self._pass_on)
        else:
            self.pass_all_on()

    def pass_all_on(self):
        while self._delayed:
            self._pass_on()

    def _pass_on(self):
        data = self._delayed.popleft() if self._delayed else b""
        if not (self._other.transport.is_closing() or self._relay.is_silenced(self._other)):
            self._other.transport.write(data)

    def connection_lost(self, error):
        self._relay.remove(self)
        if self._other:
            self._other.transport.close()

    async def _dial(self):
        try:
            _, self._other = await asyncio.get_running_loop().create_connection(
                lambda: _End(self._relay, self), LOOPBACK, self._relay.target_port
            )
        except OSError:
            self.transport.abort()
            return
        self.data_received(self._early)
        if self.transport.is_closing():
            self._other.transport.close()


def _bytes_in_flight(one):
    if one.fileno() < 0:
        return 0
    return struct.unpack("i", fcntl.ioctl(one.fileno(), termios.TIOCOUTQ, bytes(4)))[0]


def _set_deaf(one, is_deaf):
    if one.fileno() < 0:
        return
    if is_deaf:
        one.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, _DROP_ALL)
    else:
        with contextlib.suppress(FileNotFoundError):
            one.setsockopt(socket.SOL_SOCKET, _SO_DETACH_FILTER, 0)
