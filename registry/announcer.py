"""The DEALER socket that sends heartbeats to one proxy."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import zmq

from registry import clock, sockets
from registry.access import ClusterKey
from registry.address import Address, local_host_towards
from registry.dialler import Dialler
from registry.messages import (
    BadMessage,
    Goodbye,
    Heartbeat,
    NodeCommand,
    RankCommand,
    decode_answer,
    encode,
)

log = logging.getLogger(__name__)

_GOODBYE_LINGER = 0.3
_PATIENCE = 5.0
_LEAST_GAP = 0.1
# The shortest and the longest time, in seconds, that the proxy gets to answer a ping.
_PING_TIMEOUTS = (1.0, 3.0)


@dataclass(eq=False)
class Announcer:
    """Keeps this process registered with one proxy, and passes on the proxy's answers.

    It sends the heartbeat that `describe` returns every `interval` seconds, on each new
    connection, and on demand. `on_peers` gets the other nodes of the sender's group.
    """

    context: sockets.Context
    key: ClusterKey | None
    peer: Address
    own_address: Address
    interval: float
    describe: Callable[[Address], Heartbeat]
    on_peers: Callable[[tuple[Address, ...]], None] = lambda peers: None
    on_command: Callable[[NodeCommand | RankCommand], None] = lambda command: None

    def __post_init__(self) -> None:
        self.connected = False
        self._due = asyncio.Event()
        self._is_postponed = False
        self._sent_at = 0.0

    def announce_now(self) -> None:
        self._due.set()

    def announce_soon(self) -> None:
        """Like `announce_now`, but rate-limited, for changes that can be very frequent."""
        if not self._is_postponed:
            self._is_postponed = True
            wait = self._sent_at + _LEAST_GAP - clock.now()
            asyncio.get_running_loop().call_later(max(0, wait), self._end_postponement)

    def _end_postponement(self) -> None:
        self._is_postponed = False
        self.announce_now()

    async def run(self) -> None:
        """Send heartbeats until cancelled, then say goodbye."""
        dialler = Dialler(
            self._new_socket, self.key, self.peer, self._receive, self._connection_changed
        )
        self._complaint = asyncio.get_running_loop().call_later(_PATIENCE, self._complain)
        last = None
        try:
            while True:
                self._due.clear()
                self._sent_at = clock.now()
                if self.connected and (address := await self._address_for_peer()):
                    last = self.describe(address)
                    dialler.send(encode(last))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.interval):
                        await self._due.wait()
        finally:
            if last:
                dialler.send(encode(Goodbye(last.role, last.http_address, last.incarnation)))
            self._complaint.cancel()
            dialler.close(linger=_GOODBYE_LINGER)

    def _new_socket(self) -> sockets.Socket:
        # Pings reveal a dead connection within three heartbeats, before a registration expires
        # after five. More frequent pings would burden the PD proxy, which answers all its nodes.
        least, most = _PING_TIMEOUTS
        timeout = min(max(self.interval, least), most)
        sock = self.context.socket(zmq.DEALER)
        sockets.drop_silent_peers(sock, 2 * timeout, timeout)
        return sock

    def _connection_changed(self, connected: bool) -> None:
        self.connected = connected
        self._complaint.cancel()
        if connected:
            log.info("sending heartbeats to %s", self.peer)
            if self.own_address.is_loopback and not self.peer.is_loopback:
                log.warning(
                    "we advertise %s, which no other machine can reach; see --host and --advertise",
                    self.own_address,
                )
            self.announce_now()
        else:
            log.warning("lost the connection to %s; heartbeats go on when it is back", self.peer)
            self._complaint = asyncio.get_running_loop().call_later(_PATIENCE, self._complain)

    def _complain(self) -> None:
        log.warning(
            "no proxy's register port at %s lets us in; still trying. If the proxy is "
            "running, check that we agree with its --cluster-key and --allow-network",
            self.peer,
        )

    def _receive(self, frames: list[bytes]) -> None:
        # An unknown answer is ignored, because a later release may add new kinds.
        with contextlib.suppress(BadMessage):
            answer = decode_answer(frames)
            if isinstance(answer, NodeCommand | RankCommand):
                self.on_command(answer)
            else:
                self.on_peers(answer)

    async def _address_for_peer(self) -> Address | None:
        own = self.own_address
        if own.is_wildcard:
            try:
                host = await asyncio.to_thread(local_host_towards, self.peer)
            except OSError as error:
                log.warning("cannot tell which of our addresses reaches %s: %s", self.peer, error)
                return None
            self.own_address = Address(host, own.port, own.tls, own.path)
        return self.own_address
