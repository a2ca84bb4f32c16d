"""The DP proxy's end of the link: a ROUTER socket that any number of PD proxies dial."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator

import zmq

from dp_proxy.link.session import Session
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.link import records
from proxy_core.tasks import running
from registry import sockets
from registry.access import ZapAuthenticator
from registry.counter import ThrottledCounter
from registry.hosts import Guard

log = logging.getLogger(__name__)

# A ROUTER says that a peer has gone only when asked to send to it.
_PING_INTERVAL = 0.25
_CLOSE_GRACE = 1.0


class LinkServer:
    """Keeps a session for each front door. It binds at once, so a busy port stops start-up."""

    def __init__(
        self,
        context: sockets.Context,
        authenticator: ZapAuthenticator,
        guard: Guard,
        host: str,
        port: int,
    ) -> None:
        self.dropped = ThrottledCounter(log, "malformed")
        self._socket = sockets.lossless_socket(context, zmq.ROUTER)
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        authenticator.protect(self._socket, guard)
        self.port = sockets.bind(self._socket, host, port)
        self._sessions: dict[bytes, Session] = {}

    @contextlib.asynccontextmanager
    async def serving(self, exchanges: Exchanges, incarnation: str) -> AsyncIterator[None]:
        self._new_session = functools.partial(Session, exchanges, incarnation)
        self._inbox = sockets.Inbox(self._socket, self._receive)
        try:
            async with running(self._ping_peers()):
                yield
        finally:
            await asyncio.gather(*(s.finish(_CLOSE_GRACE) for s in self._sessions.values()))
            self._inbox.close(linger=_CLOSE_GRACE)

    def _receive(self, frames: list[bytes]) -> None:
        peer = frames[0]
        try:
            batch = records.decode(frames[1:])
        except ValueError as error:
            self.dropped.add("malformed", f"dropped a link message: {error}")
            self._start_over(peer)
            return
        if peer not in self._sessions:
            self._sessions[peer] = self._new_session(functools.partial(self._send, peer))
        try:
            self._sessions[peer].receive(batch)
        except Exception:
            log.exception("failed on a message from a PD proxy's link")
            self._start_over(peer)

    def _start_over(self, peer: bytes) -> None:
        # We cannot tell whose records were lost. A hello from no one makes the peer dial again.
        self._end_session(peer)
        self._send(peer, records.encode([records.Hello("")]))

    def _send(self, peer: bytes, message: bytes) -> None:
        if self._socket.closed:
            return
        try:
            self._inbox.send([peer, message])
        except zmq.ZMQError:
            self._end_session(peer)

    def _end_session(self, peer: bytes) -> None:
        if (session := self._sessions.pop(peer, None)) and (aborted := session.abort_all()):
            log.warning("lost the link from a PD proxy; aborted its %d requests", aborted)

    async def _ping_peers(self) -> None:
        while True:
            await asyncio.sleep(_PING_INTERVAL)
            for peer, session in list(self._sessions.items()):
                session.drop_slow_uploads()
                if session.has_requests:
                    session.outbox.add(records.Ping())
                else:
                    session.outbox.flush()
                    self._sessions.pop(peer, None)
