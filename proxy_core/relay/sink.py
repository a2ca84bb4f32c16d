"""Where a reply goes, and the copying of one leg's reply into it."""

from collections.abc import Callable
from typing import Protocol

from proxy_core.errors import ProxyError
from proxy_core.relay.events import Ending, EventFramer, has_data
from proxy_core.relay.http import Head, Reply
from proxy_core.relay.leg import Leg, Source

_EXCERPT_BYTES = 300


class Sink(Protocol):
    """Takes one whole reply, or a stream that is started, written and finished, or a failure."""

    async def send(self, reply: Reply) -> None: ...

    async def start(self, head: Head, source: Source) -> None:
        """Open a stream. From now on the sink pauses `source` while its reader is behind."""

    @property
    def write(self) -> Callable[[bytes], None]:
        """Takes whole events."""

    @property
    def forward_chunk(self) -> Callable[[bytes], None] | None:
        """Like `write`, for events that are framed as an HTTP chunk already, if that is of use."""

    async def finish(self) -> None: ...

    async def fail(self, error: ProxyError) -> None:
        """An error reply or, once a stream has started, its last event."""


async def relay(leg: Leg, sink: Sink) -> Reply | Ending:
    """Write an event stream to the sink, all but its finish. Return any other reply whole."""
    head = await leg.head()
    if not head.is_event_stream:
        return await leg.reply()

    # vLLM says 200 before it has loaded any KV, so only an event shows that it is decoding.
    opening: list[bytes] = []
    framer = EventFramer(opening.append)
    while not (opening and has_data(opening[-1])):
        if not (data := await leg.read()):
            said = b"".join([*opening, framer.partial])[-_EXCERPT_BYTES:].decode(errors="replace")
            raise ProxyError(502, f"{leg.peer} ended its stream without an event: {said!r}")
        framer.feed(data)

    leg.pause()
    await sink.start(head, leg)
    leg.resume()
    framer.emit = sink.write
    sink.write(b"".join(opening))
    opening.clear()
    try:
        await leg.pump(framer.feed, sink.forward_chunk)
    except ProxyError:
        if ending := framer.finish():
            return ending
        raise
    if ending := framer.finish():
        return ending
    raise ProxyError(502, f"{leg.peer} ended its stream before the reply was complete")
