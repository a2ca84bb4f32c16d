"""The ROUTER socket that engines and DP proxies register with."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection

import zmq

from registry import sockets
from registry.counter import ThrottledCounter
from registry.messages import BadMessage, Goodbye, Heartbeat, Role, decode_registration, only_frame

log = logging.getLogger(__name__)

Answer = Callable[[bytes], None]

_ORIGINAL_DP_PROXY = b"dp_proxy_"


class Listener:
    """Receives heartbeats and goodbyes on a register port, and counts the bad ones.

    It binds when it is created, so that a busy port stops start-up. It delivers after `start`.
    """

    def __init__(
        self,
        context: sockets.Context,
        guard: Callable[[sockets.Socket], None],
        host: str,
        port: int,
        roles: Collection[Role],
    ) -> None:
        self.dropped = ThrottledCounter(log, *BadMessage.KINDS)
        self._roles = roles
        self._socket = context.socket(zmq.ROUTER)
        # The original Ascend scripts use fixed socket identities. When one of them restarts, its
        # new connection must displace the old connection that has the same identity.
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        guard(self._socket)
        self.port = sockets.bind(self._socket, host, port)

    def start(self, deliver: Callable[[Heartbeat | Goodbye, Answer], None]) -> sockets.Inbox:
        """Call `deliver` with each message, and a function that answers its sender at any time."""

        def answer(identity: bytes, message: bytes) -> None:
            if not self._socket.closed:
                inbox.send([identity, message])

        def receive(frames: list[bytes]) -> None:
            try:
                message = self._decode(frames[0], frames[1:])
            except BadMessage as bad:
                self.dropped.add(bad.kind, f"dropped a registration, {bad.kind}: {bad}")
            else:
                deliver(message, functools.partial(answer, frames[0]))

        inbox = sockets.Inbox(self._socket, receive)
        return inbox

    def _decode(self, identity: bytes, frames: list[bytes]) -> Heartbeat | Goodbye:
        message = _decode_frame(only_frame(frames))
        if message.role not in self._roles:
            raise BadMessage(
                "unknown",
                f"{message.http_address} sent type {message.role.value} to the wrong proxy "
                "(DP goes to a DP proxy, P and D to a PD proxy)",
            )
        # The original DP proxy puts its register port in the key that holds an engine's KV address.
        if identity.startswith(_ORIGINAL_DP_PROXY) and isinstance(message, Heartbeat):
            return dataclasses.replace(message, zmq_address="")
        return message


@functools.lru_cache(maxsize=512)  # an idle sender repeats the same bytes in every heartbeat
def _decode_frame(frame: bytes) -> Heartbeat | Goodbye:
    return decode_registration([frame])
