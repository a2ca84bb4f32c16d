"""Where a reply goes: to an HTTP client, or over the link to a front door."""

from collections.abc import Callable
from typing import Protocol

from proxy_core.api.reader import Sift
from proxy_core.api.route import StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Headers, Reply
from proxy_core.relay.lane import Lane, Rewrite
from proxy_core.relay.leg import Source


class Sink(Protocol):
    """Takes one whole reply, or a stream that is begun, written and finished, or a failure."""

    # Whether its lane passes notes on, to a front door that wants them in place of token ids.
    takes_notes: bool

    def add_headers(self, headers: Headers) -> None: ...

    async def send(self, reply: Reply) -> None: ...

    def begin(self, head: Head, source: Source) -> None:
        """Open a stream. From now on the sink throttles `source` while its reader is behind."""

    def write(self, events: bytes) -> None: ...

    def lane(
        self, sift: Sift, on_notes: Callable[[list[bytes]], None], rewrite: Rewrite | None
    ) -> Lane | None: ...

    async def finish(self) -> None: ...

    async def fail(self, error: ProxyError, sent: StreamSoFar) -> None:
        """Send an error reply or, once a stream has begun, an error event."""
