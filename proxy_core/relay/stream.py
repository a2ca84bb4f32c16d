"""Waiting for a leg's first output, and copying the rest of its stream into a sink."""

from collections.abc import Callable

from proxy_core.api.events import Ending, follows_a_token, has_output
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.events import count_payloads
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.framer import EventFramer
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import Writer
from proxy_core.vllm.token_ids import split_prompt_ids

_EXCERPT_BYTES = 300
# A longer event, such as one with logprobs, might not fit into a message of the link.
_LONGEST_TOKEN = 4096


class Stream:
    """An event stream that has shown its first output, none of which has been passed on yet."""

    def __init__(self, leg: Leg, head: Head, framer: EventFramer, events: list[bytes]) -> None:
        """`events` has the opening, and is where the framer puts what follows."""
        self.head = head
        self.opening = b"".join(events)  # the events so far
        self.gist, _ = split_prompt_ids(self.opening)  # the same without the prompt's ids
        self.ending: Ending | None = None  # known once `read` has returned nothing
        self._leg = leg
        self._framer = framer
        self._unread = events
        events.clear()

    async def copy_to(self, sink: Writer, lane: Lane | None) -> Ending:
        """Write every event to the sink, or to its lane. The caller finishes the sink."""
        leg, framer, write, check = self._leg, self._framer, sink.write, self._leg.end_check
        unconfirmed: list[bytes] = []

        def emit(events: bytes) -> None:
            if leg.lane and not (events := _past_tokens(leg.lane, events)):
                return
            leg.collect()
            # A keep-alive comment comes from the HTTP server, and says nothing of the model.
            leg.note_events(count_payloads(events))
            if check:
                at = 0 if unconfirmed else check.route.start_of_claim(events)
                if at < len(events):
                    leg.set_lane(None)
                    unconfirmed.append(events[at:])
                    leg.check_size(sum(map(len, unconfirmed)))
                    events = events[:at]
            if events:
                write(events)

        leg.pause_reading()
        await sink.start(self.head, leg)
        leg.resume_reading()
        leg.set_lane(lane)
        emit(self._take_opening(emit))
        try:
            await leg.pump(framer.feed)
        except ProxyError as error:
            ending = self._finish(error)
        else:
            ending = self._finish(None)
        finally:
            leg.set_lane(None)
        if unconfirmed and check:
            await check.confirm()
            write(b"".join(unconfirmed))
        return ending

    async def read(self) -> bytes:
        """Return the next events, or nothing at the end. This is slower than `copy_to`."""
        if self.opening:
            self._unread.append(self._take_opening(self._unread.append))
        while not (self._unread or self.ending):
            try:
                data = await self._leg.read()
            except ProxyError as error:
                self.ending = self._finish(error)
            else:
                if data:
                    self._framer.feed(data)
                else:
                    self.ending = self._finish(None)
        events = b"".join(self._unread)
        self._unread.clear()
        self._leg.note_events(count_payloads(events))
        return events

    def _take_opening(self, emit: Callable[[bytes], None]) -> bytes:
        opening = self.opening
        self._leg.note_streaming()
        self._framer.redirect(emit, self.gist)
        self.opening = self.gist = b""
        return opening

    def _finish(self, error: ProxyError | None) -> Ending:
        """The leg has ended, perhaps in an error. That does not matter after its last event."""
        if ending := self._framer.finish():
            return ending
        message = f"{self._leg.peer} ended its stream before the reply was complete"
        try:
            raise error or ProxyError(502, message, cause=Cause.DIED)
        finally:
            del error  # its traceback has this frame, and the cycle would keep the prompt alive


def _past_tokens(lane: Lane, events: bytes) -> bytes:
    """Give the lane the ordinary tokens at the start of the events, and return the rest."""
    start = 0
    while (end := events.find(b"\n\n", start) + 2) > 1 and end - start <= _LONGEST_TOKEN:
        if not lane.take(events[start:end]):
            break
        start = end
    return events[start:]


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
                check = leg.end_check
                # If the end is the first output, a reply that was cut can still be started again.
                if check and not has_output(events[: check.route.start_of_claim(events)]):
                    await check.confirm()
                return Stream(leg, head, framer, opening)
            if follows_a_token(events):
                leg.note_opening()
        leg.check_size(size)
