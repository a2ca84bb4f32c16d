"""The client's side of one request, which any number of legs may feed."""

import math
from collections.abc import Callable

from proxy_core.api.events import Event
from proxy_core.api.reader import Sift
from proxy_core.api.route import StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.family.translation import Writer
from proxy_core.http.messages import Head, Headers
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import Sink
from registry import clock

OnNotes = Callable[[list[bytes]], None]


class Outlet:
    """Writes events to a sink, and throttles the legs while the client is behind."""

    __slots__ = (
        "_count",
        "_identity",
        "_legs",
        "_open_sink",
        "_writer",
        "has_begun",
        "throttled_at",
    )

    def __init__(self, sink: Sink | None) -> None:
        """A request of the proxy's own has no sink, and must get a whole reply."""
        self.has_begun = False  # the client has been sent the head of a stream
        self.throttled_at = math.inf  # since when it has been behind in reading
        self._open_sink = sink
        self._legs: set[Leg] = set()
        self._count = 0
        self._writer: Writer | None = None
        self._identity: dict[str, object] = {}

    @property
    def _sink(self) -> Sink:
        if not self._open_sink:
            raise ProxyError(502, "an engine streamed a reply that was to come whole")
        return self._open_sink

    @property
    def takes_notes(self) -> bool:
        return self._sink.takes_notes

    def add_headers(self, headers: Headers) -> None:
        """These go into the reply's head, in place of any others of the same names."""
        self._sink.add_headers(headers)

    def begin(self, head: Head) -> None:
        """Send the head of a stream, unless one has been sent."""
        if not self.has_begun:
            self.has_begun = True
            self._sink.begin(head, self)

    def attach(self, leg: Leg) -> None:
        self._legs.add(leg)
        if self.throttled_at < math.inf:
            leg.pause_reading()

    def detach(self, leg: Leg) -> None:
        self._legs.discard(leg)

    def write(self, events: list[Event]) -> None:
        for event in events:
            if not event.is_comment:
                if not self._count and event.parsed:
                    self._identity = event.parsed.identity()
                self._count += 1
        self._sink.write(b"".join([event.to_bytes() for event in events]))

    def lane(
        self, sift: Sift, on_notes: OnNotes | None = None, writer: Writer | None = None
    ) -> Lane | None:
        """Return a fast path for the tokens that `sift` lets through, if the sink has one.

        With a `writer`, the client gets what that makes of each token's note.
        """
        self._writer = writer

        def note(notes: list[bytes]) -> None:
            self._count += len(notes)
            if on_notes:
                on_notes(notes)

        return self._sink.lane(sift, note, writer.write_token if writer else None)

    def so_far(self) -> StreamSoFar:
        return StreamSoFar(
            self._writer.events_written if self._writer else self._count, self._identity
        )

    def close(self) -> None:
        # The sink refers to us, and the cycle would keep the prompt until a full GC.
        self._open_sink = None

    def pause_reading(self) -> None:
        self.throttled_at = min(self.throttled_at, clock.now())
        for leg in self._legs:
            leg.pause_reading()

    def resume_reading(self) -> None:
        self.throttled_at = math.inf
        for leg in self._legs:
            leg.resume_reading()
