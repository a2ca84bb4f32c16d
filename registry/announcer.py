"""The DEALER socket that tells one proxy, again and again, that we are here."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import zmq

from registry import sockets
from registry.access import ClusterKey
from registry.address import Address, local_host_towards
from registry.messages import BadMessage, Goodbye, Heartbeat, Order, decode_answer, encode

log = logging.getLogger(__name__)

_GOODBYE_LINGER = 0.3
_PATIENCE = 5.0
_LEAST_GAP = 0.1
# No request depends on this connection, and a front door answers the pings of all its nodes.
_PING_MS = 10_000


class Announcer:
    """Sends `describe(own address)` each `interval`, on each new connection, and on demand."""

    def __init__(
        self,
        context: sockets.Context,
        key: ClusterKey | None,
        peer: Address,
        own_address: Address,
        interval: float,
        describe: Callable[[Address], Heartbeat],
    ) -> None:
        self.peer = peer
        self.connected = False
        self.on_roster: Callable[[tuple[Address, ...]], None] = lambda peers: None
        self.on_order: Callable[[Order], None] = lambda order: None
        self._own_address = own_address
        self._interval = interval
        self._describe = describe
        self._due = asyncio.Event()
        self._socket = context.socket(zmq.DEALER)
        # No queue without a connection: a late pile of old heartbeats would tell lies.
        self._socket.setsockopt(zmq.IMMEDIATE, 1)
        sockets.drop_silent_peers(self._socket, _PING_MS)
        if key:
            key.dial_with(self._socket)
        self._has_complained = self._is_postponed = False
        self._sent_at = 0.0

    def announce_now(self) -> None:
        self._due.set()

    def announce_soon(self) -> None:
        """For news that can come very often."""
        if not self._is_postponed:
            self._is_postponed = True
            wait = self._sent_at + _LEAST_GAP - time.monotonic()
            asyncio.get_running_loop().call_later(max(0, wait), self._end_postponement)

    def _end_postponement(self) -> None:
        self._is_postponed = False
        self.announce_now()

    async def run(self) -> None:
        """Heartbeat until cancelled, then say goodbye."""
        watch = sockets.ConnectionWatch(self._socket, self._connection_changed)
        self._inbox = sockets.Inbox(self._socket, self._receive)
        sockets.connect(self._socket, self.peer)
        insisting = asyncio.create_task(self._insist())
        last = None
        try:
            while True:
                self._due.clear()
                self._sent_at = time.monotonic()
                if self.connected and (address := await self._address_for_peer()):
                    last = self._describe(address)
                    self._send(last)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._interval):
                        await self._due.wait()
        finally:
            if last:
                self._send(Goodbye(last.role, last.http_address, last.incarnation))
            insisting.cancel()
            watch.close()
            self._inbox.close(linger=_GOODBYE_LINGER)

    def _connection_changed(self, connected: bool) -> None:
        self.connected = connected
        if connected:
            log.info("sending heartbeats to %s", self.peer)
            if self._own_address.is_loopback and not self.peer.is_loopback:
                log.warning(
                    "we advertise %s, which no other machine can reach; see --host and --advertise",
                    self._own_address,
                )
            self.announce_now()
        else:
            log.warning("lost the connection to %s; heartbeats go on when it is back", self.peer)

    async def _insist(self) -> None:
        """ZeroMQ dials again by itself, but not after a handshake that was refused."""
        while True:
            was_connected = self.connected
            await asyncio.sleep(_PATIENCE)
            if self.connected or was_connected:
                continue
            if not self._has_complained:
                self._has_complained = True
                log.warning(
                    "no proxy's register port at %s lets us in; still trying. If the proxy is "
                    "running, check that we agree with its --cluster-key and --allow-network",
                    self.peer,
                )
            with contextlib.suppress(zmq.ZMQError):
                self._socket.disconnect(f"tcp://{self.peer.authority}")
            sockets.connect(self._socket, self.peer)

    def _send(self, message: Heartbeat | Goodbye) -> None:
        # Polling also makes the socket take note of a connection made a moment ago.
        if self._socket.poll(0, zmq.POLLOUT):
            with contextlib.suppress(zmq.Again):
                self._inbox.send([encode(message)])

    def _receive(self, frames: list[bytes]) -> None:
        # A later release may answer in other ways too.
        with contextlib.suppress(BadMessage):
            answer = decode_answer(frames)
            if isinstance(answer, Order):
                self.on_order(answer)
            else:
                self.on_roster(answer)

    async def _address_for_peer(self) -> Address | None:
        own = self._own_address
        if own.is_wildcard:
            try:
                host = await asyncio.to_thread(local_host_towards, self.peer)
            except OSError as error:
                log.warning("cannot tell which of our addresses reaches %s: %s", self.peer, error)
                return None
            self._own_address = Address(host, own.port, own.tls)
        return self._own_address
