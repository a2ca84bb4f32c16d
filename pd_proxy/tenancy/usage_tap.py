"""Reading the usage of a stream on its way to the client."""

import re
from collections.abc import Callable

from pd_proxy.tenancy.tally import Tally
from proxy_core.api.route import Route
from proxy_core.http.events import each_event
from proxy_core.relay.sink import StreamSink

_USAGE = re.compile(rb'"usage": ?\{')


class UsageTap:
    """Wraps the client's sink. Ordinary tokens take the lane, and so never pass through here."""

    __slots__ = ("_hides_usage", "_route", "_tally", "_write", "lane", "start")

    def __init__(self, sink: StreamSink, route: Route, tally: Tally, hides_usage: bool) -> None:
        """Set `hides_usage` if it was we who asked for the usage, and not the client."""
        self.start, self.lane = sink.start, sink.lane
        self._write: Callable[[bytes], None] = sink.write
        self._route, self._tally, self._hides_usage = route, tally, hides_usage

    def write(self, events: bytes) -> None:
        if _USAGE.search(events):
            events = self._read(events)
        if events:
            self._write(events)

    def _read(self, events: bytes) -> bytes:
        for event in each_event(events):
            if _USAGE.search(event.payload):
                usage, is_only_usage = self._route.usage_in(event.payload)
                self._tally.note_usage(usage)
                if is_only_usage and self._hides_usage:
                    end = events.index(event.payload, event.start) + len(event.payload)
                    # Only the stream's bare end can follow this event.
                    return events[: event.start] + events[end:].lstrip()
        return events
