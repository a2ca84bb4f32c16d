"""Cutting a byte stream into server-sent events, and telling how it has ended. No I/O.

A client is only ever sent whole events. It could not use half of one any sooner, and when
the engine dies in the middle of an event, our error event still starts on a clean line.
"""

import re

from proxy_core.api.events import Ending, Event
from proxy_core.api.reader import Reader
from proxy_core.http.events import split_events
from proxy_core.relay.lane import Lane

_BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
_BARE_DONE = re.compile(rb"\s{0,32}data: ?\[DONE\]\s{0,32}")
# A longer event, such as one with logprobs, might not fit into a message of the link.
_LONGEST_TOKEN = 4096


class EventFramer:
    """Gives the ordinary tokens to a lane, and has the other events read."""

    __slots__ = ("_is_over", "_reader", "ending", "partial")

    def __init__(self, reader: Reader) -> None:
        self.ending: Ending | None = None  # None if the stream would count as cut, were it to stop
        self.partial = bytearray()
        self._reader = reader
        self._is_over = False

    def feed(self, data: bytes, lane: Lane | None = None) -> list[Event]:
        # An engine nearly always writes whole events.
        if self.partial or not data.endswith(b"\n\n"):
            data = self._take_whole_events(data)
        events: list[Event] = []
        for raw in split_events(data):
            # A token must not overtake an earlier event.
            may_be_token = len(raw) <= _LONGEST_TOKEN and raw != self._reader.turned_down
            if events or not (lane and may_be_token and lane.take(raw)):
                events.append(self._read(raw))
        return events

    def finish(self) -> list[Event]:
        """No more bytes will come. Return a last `[DONE]` that lacks its blank line."""
        if not _BARE_DONE.fullmatch(self.partial):
            return []
        raw, self.partial = bytes(self.partial), bytearray()
        return [self._read(raw)]

    def _read(self, raw: bytes) -> Event:
        event = self._reader.event(raw)
        if event.is_error:
            self.ending = Ending.ERROR
        elif event.is_last:
            self.ending, self._is_over = self.ending or Ending.DONE, True
        elif event.is_output and not self._is_over:
            self.ending = None
        return event

    def _take_whole_events(self, data: bytes) -> bytes:
        partial = self.partial
        unsearched = max(0, len(partial) - 2)
        partial += data
        if data.find(b"\n") < 0 and data.find(b"\r") < 0:
            return b""
        end = 0
        for boundary in _BOUNDARIES:
            if (found := partial.rfind(boundary, max(unsearched, end - 2))) >= 0:
                end = max(end, found + len(boundary))
        whole = bytes(partial[:end])
        del partial[:end]
        return whole
