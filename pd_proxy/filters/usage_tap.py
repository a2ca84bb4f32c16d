"""Reading a reply's usage on its way to the client, for metering. No I/O."""

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event, Usage


class UsageTap(Filter):
    """Collects what the client is told of its usage, or would be told if it had asked."""

    def __init__(self) -> None:
        self.usage: Usage = {}
        self._hides_usage = False

    def hide_usage(self) -> None:
        """It was we who asked for the stream's usage, and not the client."""
        self._hides_usage = True

    def on_events(self, events: list[Event]) -> list[Event]:
        shown = []
        for event in events:
            self.usage |= event.usage
            if not (
                self._hides_usage and event.usage and event.parsed and event.parsed.is_only_usage()
            ):
                shown.append(event)
        return shown

    def on_reply(self, reply: Event) -> None:
        self.usage |= reply.usage
