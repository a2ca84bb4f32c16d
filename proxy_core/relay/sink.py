"""Where a reply goes, and the copying of one leg's reply into it."""

from collections.abc import Callable
from typing import Protocol

import msgspec

from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.events import (
    Ending,
    EventFramer,
    count_payloads,
    each_event,
    has_output,
    split_prompt_ids,
)
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.leg import Leg, Source

_EXCERPT_BYTES = 300


class _Response(msgspec.Struct):
    """A reply of /v1/responses, or the event that carries one."""

    status: str | None = None
    response: "_Response | None" = None


class StreamSink(Protocol):
    """As much of a sink as a flow may use."""

    async def start(self, head: Head, source: Source) -> None:
        """Open a stream. From now on the sink pauses `source` while its reader is behind."""

    @property
    def write(self) -> Callable[[bytes], None]:
        """Takes whole events."""

    @property
    def forward_chunk(self) -> Callable[[bytes], None] | None:
        """Like `write`, for events that are framed as an HTTP chunk already, if that is of use."""


class Sink(StreamSink, Protocol):
    """Takes one whole reply, or a stream that is started, written and finished, or a failure."""

    async def send(self, reply: Reply) -> None: ...

    async def finish(self) -> None: ...

    async def fail(self, error: ProxyError) -> None:
        """An error reply or, once a stream has started, its last event."""


class Stream:
    """An event stream that has shown its first output, none of which has been passed on yet."""

    def __init__(self, leg: Leg, head: Head, framer: EventFramer, opening: bytes) -> None:
        self._leg = leg
        self._head = head
        self._framer = framer
        self.opening = opening
        self.gist, _ = split_prompt_ids(opening)  # the same, for searching

    async def copy_to(self, sink: StreamSink) -> Ending:
        """Write all but the finish."""
        leg, framer, write = self._leg, self._framer, sink.write
        unconfirmed: list[bytes] = []

        def emit(events: bytes) -> None:
            # A keep-alive comment comes from the HTTP server, and says nothing of the model.
            leg.heard += count_payloads(events)
            if leg.confirm_end and (unconfirmed or b"response.completed" in events):
                at = 0 if unconfirmed else _start_of_completed(events)
                unconfirmed.extend(filter(None, [events[at:]]))
                leg.check_size(sum(map(len, unconfirmed)))
                events = events[:at]
            if events:
                write(events)

        leg.pause()
        await sink.start(self._head, leg)
        leg.resume()
        leg.is_streaming, framer.emit = True, emit
        emit(self.opening)
        framer.remember_only(self.gist)
        self.opening = self.gist = b""
        try:
            await leg.pump(framer.feed, None if leg.confirm_end else sink.forward_chunk)
        except ProxyError:
            if not (ending := framer.finish()):
                raise
        else:
            if not (ending := framer.finish()):
                message = f"{leg.peer} ended its stream before the reply was complete"
                raise ProxyError(502, message, cause=Cause.DIED)
        if unconfirmed and leg.confirm_end:
            await leg.confirm_end()
            write(b"".join(unconfirmed))
        return ending


async def first_output(leg: Leg) -> Reply | Stream:
    """Wait for a stream's first output, or for the whole of any other reply."""
    head = await leg.head()
    if not head.is_event_stream:
        reply = await leg.reply()
        leg.heard = int(head.status == 200)
        if leg.confirm_end and head.status == 200 and _says_completed(reply.body):
            await leg.confirm_end()
        return reply

    # vLLM says 200 before it has loaded any KV, so only an event shows that it is decoding.
    opening: list[bytes] = []
    framer, size = EventFramer(opening.append, leg.check_size), 0
    while True:
        if not (data := await leg.read()):
            said = b"".join([*opening, framer.partial])[-_EXCERPT_BYTES:].decode(errors="replace")
            message = f"{leg.peer} ended its stream without an event{QUOTE}{said!r}"
            raise ProxyError(502, message, cause=Cause.FAILED)
        events_before, size = len(opening), size + len(data)
        framer.feed(data)
        if len(opening) > events_before:
            events, _ = split_prompt_ids(opening[-1])
            if has_output(events):
                return Stream(leg, head, framer, b"".join(opening))
            leg.has_opened |= any(event.follows_a_token for event in each_event(events))
        leg.check_size(size)


def _start_of_completed(events: bytes) -> int:
    for event in each_event(events):
        if event.name == b"response.completed" and _says_completed(event.payload):
            return event.start
    return len(events)


def _says_completed(payload: bytes) -> bool:
    try:
        said = msgspec.json.decode(payload, type=_Response)
    except (ValueError, RecursionError):
        return False
    return (said.response or said).status == "completed"


async def relay(leg: Leg, sink: StreamSink) -> Reply | Ending:
    """Write an event stream to the sink, all but its finish. Return any other reply whole."""
    output = await first_output(leg)
    return output if isinstance(output, Reply) else await output.copy_to(sink)
