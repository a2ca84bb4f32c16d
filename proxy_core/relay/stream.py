"""Waiting for a leg's first output, and reading the rest of its stream as events."""

from collections.abc import Callable

from proxy_core.api.events import Ending, Event
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.framer import EventFramer
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Leg

_EXCERPT_BYTES = 300


class ParsedReply(Reply, frozen=True):
    """A reply with status 200 that is not a stream."""

    event: Event


class Stream:
    """An event stream that has shown its first output, none of which has been passed on yet.

    Ordinary tokens go to the leg's lane, while it has one, and never show here.
    """

    def __init__(self, leg: Leg, head: Head, framer: EventFramer, opening: list[Event]) -> None:
        self.leg, self.head = leg, head
        self.opening = opening  # the events so far
        self._framer = framer

    @property
    def first(self) -> Event:
        """Its first output. Ask before it is read."""
        return next(event for event in self.opening if event.is_output)

    async def pump(self, take: Callable[[list[Event]], None]) -> Ending:
        """Have the transport call `take` with every event, the opening's too."""
        leg, confirm = self.leg, self.leg.confirm_end
        unconfirmed: list[Event] = []

        def pass_on(events: list[Event]) -> None:
            self._count(events)
            at = len(events)
            if confirm:
                at = 0 if unconfirmed else _start_of_doubtful_end(events)
            if at:
                take(events[:at])
            if at < len(events):
                unconfirmed.extend(events[at:])
                leg.set_lane(None)
                leg.check_size(sum(len(event.raw) for event in unconfirmed))

        def feed(data: bytes) -> None:
            if events := self._feed(data):
                pass_on(events)

        pass_on(self._take_opening())
        try:
            await leg.pump(feed)
        except ProxyError as error:
            ending = self._finish(pass_on, error)
        else:
            ending = self._finish(pass_on, None)
        finally:
            leg.set_lane(None)
        if unconfirmed and confirm:
            await confirm()
            take(unconfirmed)
        return ending

    async def read(self, lane: Callable[[], Lane | None]) -> list[Event] | Ending:
        """Return the next events, for a caller that must wait before it passes them on.

        Until they come, tokens take the lane that `lane` returns.
        """
        leg, events = self.leg, self._take_opening()
        try:
            while not events:
                leg.set_lane(lane())
                try:
                    data = await leg.read()
                except ProxyError as error:
                    ending = self._finish(events.extend, error)
                    return events or ending
                if not data:
                    ending = self._finish(events.extend, None)
                    return events or ending
                leg.set_lane(lane())
                events = self._feed(data)
        finally:
            leg.set_lane(None)
        self._count(events)
        return events

    def _feed(self, data: bytes) -> list[Event]:
        events = self._framer.feed(data, self.leg.lane)
        if self._framer.partial:
            self.leg.check_size(len(self._framer.partial))
        return events

    def _count(self, events: list[Event]) -> None:
        # A keep-alive comment comes from the HTTP server, and says nothing of the model.
        self.leg.note_events(len([event for event in events if not event.is_comment]))

    def _take_opening(self) -> list[Event]:
        self.leg.note_streaming()
        opening, self.opening = self.opening, []
        return opening

    def _finish(self, take: Callable[[list[Event]], None], error: ProxyError | None) -> Ending:
        """The leg has ended, perhaps in an error. That does not matter after its last event."""
        if events := self._framer.finish():
            take(events)
        if ending := self._framer.ending:
            return ending
        message = f"{self.leg.peer} ended its stream before the reply was complete"
        try:
            raise error or ProxyError(502, message, cause=Cause.DIED)
        finally:
            del error  # its traceback has this frame, and the cycle would keep the prompt alive


async def first_output(leg: Leg) -> Reply | Stream:
    """Wait for a stream's first output, or for the whole of any other reply."""
    head = await leg.head()
    if not head.is_event_stream:
        return await _whole_reply(leg)
    # An engine says 200 before it has loaded any KV, so only an event shows that it is decoding.
    opening: list[Event] = []
    framer, size = EventFramer(leg.reader), 0
    while data := await leg.read():
        opening += (events := framer.feed(data))
        for at, event in enumerate(events):
            if event.is_output:
                # If the end is the first output, a reply that was cut can still be started again.
                if leg.confirm_end and _start_of_doubtful_end(events) == at:
                    await leg.confirm_end()
                return Stream(leg, head, framer, opening)
        if any(map(leg.reader.follows_a_token, events)):
            leg.note_opening()
        leg.check_size(size := size + len(data))
    so_far = b"".join([*(event.raw for event in opening), framer.partial])
    said = so_far[-_EXCERPT_BYTES:].decode(errors="replace")
    message = f"{leg.peer} ended its stream without an event{QUOTE}{said!r}"
    raise ProxyError(502, message, cause=Cause.FAILED)


async def _whole_reply(leg: Leg) -> Reply:
    reply = await leg.reply()
    if reply.head.status != 200:
        return reply
    leg.note_events(1)
    event = leg.reader.whole(reply.body)
    if leg.confirm_end and event.parsed and event.parsed.may_be_cut_short():
        await leg.confirm_end()
    return ParsedReply(reply.head, reply.body, event)


def _start_of_doubtful_end(events: list[Event]) -> int:
    """Find the event that may wrongly claim the reply to be whole, or else the end."""
    for at, event in enumerate(events):
        if event.parsed and event.parsed.may_be_cut_short():
            return at
    return len(events)
