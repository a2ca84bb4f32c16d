"""A filter, and passing events through a list of them. No I/O."""

from collections.abc import Sequence

from proxy_core.api.events import Event


class Filter:
    """Sees a reply on its way to the client. Override only what you need.

    A filter belongs to one reply. If it raises a ProxyError, the stream ends with that error.
    """

    # Ordinary tokens take the lane, past all filters. While this is true they come to `on_events`.
    needs_tokens = False

    def on_events(self, events: list[Event]) -> list[Event]:
        """Return the events that go on. It may change them, drop them, or keep them for later."""
        return events

    def on_tokens(self, notes: list[bytes]) -> None:
        """Tokens have taken the lane. Each has left a packed `Note`, or else empty bytes."""

    def on_cut(self) -> None:
        """Another leg will carry on from what the client has had. Drop what you have kept back."""

    def on_reply(self, reply: Event) -> None:
        """See or change a reply that is not a stream."""


def filtered(filters: Sequence[Filter], events: list[Event]) -> list[Event]:
    for one in filters:
        events = events and one.on_events(events)
    return events
