"""Showing the client nothing more while a suspension is prepared. No I/O."""

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event


class Withholding(Filter):
    """Lets everything pass, except between `begin` and `end`."""

    def __init__(self) -> None:
        self._events: list[Event] = []

    def begin(self) -> None:
        self.needs_tokens = True

    def end(self) -> list[Event]:
        """Return the events that have come meanwhile."""
        events, self._events, self.needs_tokens = self._events, [], False
        return events

    @property
    def has_the_end(self) -> bool:
        """Whether the reply has ended among them."""
        return any(map(_ends_reply, self._events))

    def on_events(self, events: list[Event]) -> list[Event]:
        if not self.needs_tokens:
            return events
        self._events += events
        return []

    def on_cut(self) -> None:
        self.end()


def _ends_reply(event: Event) -> bool:
    sequences = event.parsed.sequences(event.name) if event.parsed else {}
    return event.is_error or event.is_last or any(sequences.values())
