"""Waiting for a leg's first output, and copying the rest of its stream into a sink."""

from proxy_core.api.events import Ending, follows_a_token, has_output
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.events import count_payloads
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.framer import EventFramer
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import StreamSink
from proxy_core.vllm.token_ids import split_prompt_ids

_EXCERPT_BYTES = 300


class Stream:
    """An event stream that has shown its first output, none of which has been passed on yet."""

    def __init__(self, leg: Leg, head: Head, framer: EventFramer, opening: bytes) -> None:
        self._leg = leg
        self._head = head
        self._framer = framer
        self.opening = opening  # the events so far
        self.gist, _ = split_prompt_ids(opening)  # the same without the prompt's ids, for searching

    async def copy_to(self, sink: StreamSink) -> Ending:
        """Write every event to the sink. The caller finishes the sink."""
        leg, framer, write, check = self._leg, self._framer, sink.write, self._leg.end_check
        unconfirmed: list[bytes] = []

        def emit(events: bytes) -> None:
            # A keep-alive comment comes from the HTTP server, and says nothing of the model.
            leg.note_events(count_payloads(events))
            if check:
                at = 0 if unconfirmed else check.route.start_of_claim(events)
                if at < len(events):
                    unconfirmed.append(events[at:])
                    leg.check_size(sum(map(len, unconfirmed)))
                    events = events[:at]
            if events:
                write(events)

        leg.pause()
        await sink.start(self._head, leg)
        leg.resume()
        leg.note_streaming()
        framer.redirect(emit, self.gist)
        emit(self.opening)
        self.opening = self.gist = b""
        try:
            await leg.pump(framer.feed, None if check else sink.shortcut())
        except ProxyError:
            if not (ending := framer.finish()):
                raise
        else:
            if not (ending := framer.finish()):
                message = f"{leg.peer} ended its stream before the reply was complete"
                raise ProxyError(502, message, cause=Cause.DIED)
        if unconfirmed and check:
            await check.confirm()
            write(b"".join(unconfirmed))
        return ending


async def first_output(leg: Leg) -> Reply | Stream:
    """Wait for a stream's first output, or for the whole of any other reply."""
    head = await leg.head()
    if not head.is_event_stream:
        reply = await leg.reply()
        if head.status == 200:
            leg.note_events(1)
            if (check := leg.end_check) and check.route.claims_to_be_whole(reply.body):
                await check.confirm()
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
            if follows_a_token(events):
                leg.note_opening()
        leg.check_size(size)
