"""A filter, and passing events through a list of them. No I/O."""

from collections.abc import Sequence

from proxy_core.api.events import Event


class Filter:
    """Sees one reply on its way to the client. Override only what you need.

    If it raises, the reply ends in an error, and is not resumed. It never sees a refusal, our own
    error events or keep-alive comments, and it sees an embedding only if that is metered. A stream
    that fails or loses its client ends without a last event.
    """

    # Ordinary tokens take the lane, past all filters. While this is true they come to `on_events`.
    needs_tokens = False

    def on_events(self, events: list[Event]) -> list[Event]:
        """Given one event or more, return those that go on. It may change, drop or delay them."""
        return events

    def on_notes(self, notes: list[bytes]) -> None:
        """Tokens have taken the lane. Each has left a packed `Note`, or else empty bytes."""

    def on_cut(self) -> None:
        """The leg has failed, and a resume may follow from what the transcript has seen.

        So only a filter that stands before the transcript must drop the events that it has delayed.
        """

    def on_reply(self, reply: Event) -> None:
        """See or change a reply that is not a stream."""


def filtered(filters: Sequence[Filter], events: list[Event]) -> list[Event]:
    for one in filters:
        if not events:
            break
        events = one.on_events(events)
    return events
