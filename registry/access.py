"""Who may connect to a ZeroMQ socket: holders of the cluster key, or hosts that a guard admits."""

import asyncio
import hashlib
import logging
from collections import deque
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from registry import sockets
from registry.counter import ThrottledCounter
from registry.hosts import GRACE, Guard

log = logging.getLogger(__name__)

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_KEY_BYTES = 32
_KEYED_HOSTS_REMEMBERED = 256
# After the last of these a peer gives up for good. After a temporary failure it dials again, so an
# engine that was refused needs no restart once its host is admitted.
_ADMITTED, _TEMPORARY_FAILURE, _REFUSED = b"200", b"300", b"400"


@dataclass(frozen=True)
class ClusterKey:
    """The secret halves of two CURVE key pairs, in Z85: one for listeners, one for diallers."""

    server_secret: bytes = field(repr=False)
    client_secret: bytes = field(repr=False)

    @classmethod
    def derive(cls, passphrase: str) -> "ClusterKey":
        """Every release must derive the same keys, so docs/security.md fixes these parameters."""
        if not passphrase.strip():
            raise ValueError("it is empty")
        if not zmq.has("curve"):
            raise ValueError("this build of ZeroMQ has no CURVE; install pyzmq's own wheel")
        secret = passphrase.strip().encode(errors="surrogateescape")
        keys = hashlib.scrypt(secret, salt=b"lockstep cluster key 1", n=2**14, r=8, p=1, dklen=64)
        return cls(z85.encode(keys[:_KEY_BYTES]), z85.encode(keys[_KEY_BYTES:]))

    def dial_with(self, sock: sockets.Socket) -> None:
        sock.setsockopt(zmq.CURVE_SERVERKEY, zmq.curve_public(self.server_secret))
        sock.setsockopt(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.client_secret))
        sock.setsockopt(zmq.CURVE_SECRETKEY, self.client_secret)


class ZapAuthenticator:
    """Tells ZeroMQ whether to let a peer in, at each handshake on a guarded socket of a context."""

    def __init__(self, context: sockets.Context, key: ClusterKey | None) -> None:
        self.keyed_hosts: deque[str] = deque(maxlen=_KEYED_HOSTS_REMEMBERED)
        self._wrong_keys = ThrottledCounter(log, "key")
        self._key = key
        self._guards: dict[bytes, Guard] = {}
        self._undecided: set[asyncio.Task[None]] = set()
        sock = context.socket(zmq.ROUTER)
        sock.bind(_ZAP_ENDPOINT)
        self._inbox = sockets.Inbox(sock, self._receive)

    def protect(self, sock: sockets.Socket, guard: Guard) -> bool:
        """Call this before binding. Returns whether the socket asks for the cluster key."""
        domain = guard.port.encode()
        self._guards[domain] = guard
        sock.setsockopt(zmq.ZAP_DOMAIN, domain)
        if self._key and guard.takes_key:
            sock.setsockopt(zmq.CURVE_SERVER, 1)
            sock.setsockopt(zmq.CURVE_SECRETKEY, self._key.server_secret)
            return True
        # ZeroMQ may keep a refused connection until its handshake times out.
        sock.setsockopt(zmq.HANDSHAKE_IVL, round(3 * GRACE * 1000))
        return False

    def close(self) -> None:
        for task in self._undecided:
            task.cancel()
        self._inbox.close()

    def _receive(self, frames: list[bytes]) -> None:
        _, _, _, _, domain, address, _, mechanism, *credentials = frames
        host, guard = address.decode(), self._guards[domain]
        if mechanism == b"CURVE":
            self._answer(frames, _ADMITTED if self._has_key(host, credentials) else _REFUSED)
        else:
            self._undecided.add(task := asyncio.create_task(self._ask(guard, host, frames)))
            task.add_done_callback(self._undecided.discard)

    def _has_key(self, host: str, credentials: list[bytes]) -> bool:
        assert self._key is not None
        if credentials != [z85.decode(zmq.curve_public(self._key.client_secret))]:
            self._wrong_keys.add("key", f"refused {host}: it does not have our --cluster-key")
            return False
        if host not in self.keyed_hosts:
            self.keyed_hosts.append(host)
        return True

    async def _ask(self, guard: Guard, host: str, request: list[bytes]) -> None:
        is_admitted = await guard.check_patiently(host)
        self._answer(request, _ADMITTED if is_admitted else _TEMPORARY_FAILURE)

    def _answer(self, request: list[bytes], status: bytes) -> None:
        peer, _, version, request_id = request[:4]
        self._inbox.send([peer, b"", version, request_id, status, b"", b"", b""])
