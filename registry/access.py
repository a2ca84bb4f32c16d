"""Who may connect to a ZeroMQ socket: holders of the cluster key, or hosts in listed networks."""

import hashlib
import ipaddress
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import zmq
from zmq.utils import z85

from registry import sockets
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_ZAP_ENDPOINT = "inproc://zeromq.zap.01"
_KEY_BYTES = 32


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


def is_allowed(host: str, networks: Sequence[Network]) -> bool:
    """An empty list of networks allows every host."""
    if not networks:
        return True
    try:
        address = ipaddress.ip_address(host.partition("%")[0])
    except ValueError:
        return False
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in networks)


class ZapAuthenticator:
    """Tells ZeroMQ whether to let a peer in, at each handshake on a guarded socket of a context."""

    def __init__(
        self, context: sockets.Context, key: ClusterKey | None, networks: Sequence[Network]
    ) -> None:
        self.refused = ThrottledCounter(log, "network", "key")
        self._key = key
        self._networks = networks
        sock = context.socket(zmq.ROUTER)
        sock.bind(_ZAP_ENDPOINT)
        self._inbox = sockets.Inbox(sock, self._answer)

    def require_key(self, sock: sockets.Socket) -> None:
        """Admit only holders of the cluster key, if there is one. Call this before binding."""
        if self._key:
            sock.setsockopt(zmq.CURVE_SERVER, 1)
            sock.setsockopt(zmq.CURVE_SECRETKEY, self._key.server_secret)
            _ask_us(sock)

    def require_network(self, sock: sockets.Socket) -> None:
        """Admit only hosts in the allowed networks, if any are listed. Call this before binding."""
        if self._networks:
            _ask_us(sock)

    def close(self) -> None:
        self._inbox.close()

    def _answer(self, frames: list[bytes]) -> None:
        peer, _, version, request_id, _, address, _, mechanism, *credentials = frames
        host = address.decode()
        if mechanism == b"CURVE":
            assert self._key is not None
            ours = z85.decode(zmq.curve_public(self._key.client_secret))
            if not (allowed := credentials == [ours]):
                self.refused.add("key", f"refused {host}: it does not have our --cluster-key")
        elif not (allowed := is_allowed(host, self._networks)):
            self.refused.add("network", f"refused {host}: it is in no --allow-network")
        status = b"200" if allowed else b"400"
        self._inbox.send([peer, b"", version, request_id, status, b"", b"", b""])


def _ask_us(sock: sockets.Socket) -> None:
    sock.setsockopt(zmq.ZAP_DOMAIN, b"lockstep")
