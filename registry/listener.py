"""The ROUTER socket that engines and DP proxies register with."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Collection

import zmq

from registry import sockets
from registry.access import ZapAuthenticator
from registry.counter import ThrottledCounter
from registry.hosts import Guard, Trust
from registry.messages import BadMessage, Goodbye, Heartbeat, Role, decode_registration, only_frame

log = logging.getLogger(__name__)

Answer = Callable[[bytes], None]
Deliver = Callable[[Heartbeat | Goodbye, Answer, Trust], None]

_ORIGINAL_DP_PROXY = b"dp_proxy_"


class Listener:
    """Receives heartbeats and goodbyes on a register port, and counts the bad ones.

    It binds when it is created, so that a busy port stops start-up. It delivers after `start`.
    """

    def __init__(
        self,
        context: sockets.Context,
        authenticator: ZapAuthenticator,
        guard: Guard,
        host: str,
        port: int,
        roles: Collection[Role],
    ) -> None:
        self.dropped = ThrottledCounter(log, *BadMessage.KINDS)
        self.guard = guard
        self._roles = roles
        self._socket = context.socket(zmq.ROUTER)
        # The original Ascend scripts use fixed socket identities. When one of them restarts, its
        # new connection must displace the old connection that has the same identity.
        self._socket.setsockopt(zmq.ROUTER_HANDOVER, 1)
        self._asks_for_key = authenticator.protect(self._socket, guard)
        self.port = sockets.bind(self._socket, host, port)

    def start(self, deliver: Deliver) -> sockets.Inbox:
        """Call `deliver` with each message that is admitted.

        It also gets a function that answers the sender at any time, and the trust that the
        message's address deserves.
        """
        hosts = self.guard.hosts

        def answer(identity: bytes, message: bytes) -> None:
            if not self._socket.closed:
                inbox.send([identity, message])

        def admit(sender: str, message: Heartbeat | Goodbye, reply: Answer) -> None:
            advertised = message.http_address.host
            if not self._socket.closed and self.guard.check_registration(sender, advertised):
                deliver(message, reply, hosts.trust_in(advertised))

        def receive(frames: list[bytes]) -> None:
            sender, identity = frames[0].decode(), frames[1]
            try:
                message = self._decode(identity, frames[2:])
            except BadMessage as bad:
                self.dropped.add(bad.kind, f"dropped a registration, {bad.kind}: {bad}")
                return
            reply = functools.partial(answer, identity)
            if self._asks_for_key:
                deliver(message, reply, Trust.KEYED)
            else:
                judge = functools.partial(admit, sender, message, reply)
                hosts.names.when_known(message.http_address.host, judge)

        inbox = sockets.InboxWithHosts(self._socket, receive)
        return inbox

    def _decode(self, identity: bytes, frames: list[bytes]) -> Heartbeat | Goodbye:
        message = _decode_frame(only_frame(frames))
        if message.role not in self._roles:
            raise BadMessage(
                "unknown",
                f"{message.http_address} sent type {message.role.value} to the wrong proxy "
                "(DP goes to a DP proxy, P and D to a PD proxy)",
            )
        # The original DP proxy puts its register port in the key that has an engine's KV address.
        if identity.startswith(_ORIGINAL_DP_PROXY) and isinstance(message, Heartbeat):
            return dataclasses.replace(message, zmq_address="")
        return message


@functools.lru_cache(maxsize=512)  # an idle sender repeats the same bytes in every heartbeat
def _decode_frame(frame: bytes) -> Heartbeat | Goodbye:
    return decode_registration([frame])
