"""Reading a reply's usage on its way to the client, for metering. No I/O."""

from collections.abc import Callable

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event, Usage


class UsageTap(Filter):
    """Collects what the client is told of its usage, or would be told if it had asked."""

    has_ended = False  # the client has been given a stream's last event

    def __init__(self, hides_usage: bool = False, on_end: Callable[[], None] | None = None) -> None:
        """With `hides_usage`, it was we who asked for the stream's usage, and not the client."""
        self.usage: Usage = {}
        self._hides_usage, self._on_end = hides_usage, on_end

    def on_events(self, events: list[Event]) -> list[Event]:
        shown = []
        for event in events:
            if event.is_last and not self.has_ended:
                self.has_ended = True
                if self._on_end:
                    self._on_end()
            if event.usage:
                self.usage |= event.usage
                if self._hides_usage and event.parsed and event.parsed.is_only_usage():
                    continue
            shown.append(event)
        return shown

    def on_reply(self, reply: Event) -> None:
        self.usage |= reply.usage
