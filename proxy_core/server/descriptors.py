"""Sharing out the process's file descriptors, so that clients cannot take them all. No I/O."""

from dataclasses import dataclass

from proxy_core.errors import Cause, ProxyError

# A request connects to a prefiller and to a decoder. The first connection stays open in the pool.
PER_REQUEST = 2


class OutOfDescriptors(ProxyError):
    """A refusal whose reply also closes the connection, which frees one descriptor."""


@dataclass(slots=True)
class Descriptors:
    """A snapshot of descriptor use, which says how much more work the process can take."""

    limit: int
    connections: int  # from clients
    requests: int

    @property
    def room_for_connections(self) -> int:
        return self._for_clients - self.connections - PER_REQUEST * self.requests

    @property
    def for_requests(self) -> int:
        """How many descriptors requests and their connections can have, if no others are open."""
        return self._for_clients - self._spare

    @property
    def has_room_for_request(self) -> bool:
        return self.room_for_connections - PER_REQUEST >= self._spare

    @property
    def shortfall(self) -> int:
        """How many connections must close before new requests are admitted freely again."""
        return max(0, 2 * self._spare - self.room_for_connections)

    @property
    def _for_clients(self) -> int:
        # The rest is for our listeners, links, and probes of engines.
        return self.limit - 32 - self.limit // 16

    @property
    def _spare(self) -> int:
        """Descriptors that requests may not use, so that we can answer probes and send 429s."""
        return self.limit // 8

    def refusal(self) -> ProxyError:
        message = (
            f"this proxy is at its limit of {self.limit} file descriptors (ulimit -n), "
            f"with {self.connections} connections and {self.requests} requests open"
        )
        return OutOfDescriptors(429, message, cause=Cause.UNSENT)
