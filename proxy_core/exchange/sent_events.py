"""What the last events of a failed stream must know about those before them. No I/O."""

import functools
from collections.abc import Callable

from proxy_core.api.route import Route, StreamSoFar
from proxy_core.http.events import count_payloads

Write = Callable[[bytes], None]
OnNotes = Callable[[list[bytes]], None]


class SentEvents:
    """Counts the events that one client has been sent, on a route that numbers its events.

    On other routes the functions given to it are returned as they are, so it costs nothing.
    """

    __slots__ = ("_count", "_identity", "_route")

    def __init__(self, route: Route) -> None:
        self._route = route
        self._count = 0
        self._identity: dict[str, object] = {}

    def counting(self, write: Write) -> Write:
        return functools.partial(self._write, write) if self._route.numbers_events else write

    def counting_notes(self, on_notes: OnNotes) -> OnNotes:
        """Events that take a lane do not pass the sink's `write`, but each leaves a note."""
        return functools.partial(self._note, on_notes) if self._route.numbers_events else on_notes

    def so_far(self) -> StreamSoFar:
        return StreamSoFar(self._count, self._identity)

    def _write(self, write: Write, events: bytes) -> None:
        if not self._count:
            self._identity = self._route.identity_in(events)
        self._count += count_payloads(events)
        write(events)

    def _note(self, on_notes: OnNotes, notes: list[bytes]) -> None:
        self._count += len(notes)
        on_notes(notes)
