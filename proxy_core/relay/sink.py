"""Where a reply goes: to an HTTP client, or over the link to a front door."""

from collections.abc import Callable
from typing import Protocol

from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Source
from proxy_core.vllm.sifting import Sift


class Writer(Protocol):
    """Something to which a stream can be copied."""

    async def start(self, head: Head, source: Source) -> None:
        """Open a stream. From now on the sink pauses `source` while its reader is behind."""

    @property
    def write(self) -> Callable[[bytes], None]:
        """Takes whole events."""


class StreamSink(Writer, Protocol):
    """The part of a sink that a request's handler may use."""

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane | None:
        """Return a fast path for the tokens that `sift` lets through, if this sink has one."""


class Sink(StreamSink, Protocol):
    """Takes one whole reply, or a stream that is started, written and finished, or a failure."""

    async def send(self, reply: Reply) -> None: ...

    async def finish(self) -> None: ...

    async def fail(self, error: ProxyError) -> None:
        """Send an error reply or, once a stream has started, an error event."""
