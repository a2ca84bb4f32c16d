"""Giving a client the events of its own API, while its stream runs on the chat route. No I/O."""

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event
from proxy_core.api.notes import ODD_EVENT
from proxy_core.api.reader import Reader
from proxy_core.errors import ProxyError
from proxy_core.family.translation import Writer


class Writing(Filter):
    """The filters before it see a chat, and those after it see what the client gets.

    Ordinary tokens stay on the lane, which hands them to the same writer.
    """

    def __init__(self, writer: Writer, reader: Reader) -> None:
        """`reader` is that of the client's API."""
        self.writer, self._reader = writer, reader

    def on_events(self, events: list[Event]) -> list[Event]:
        write = self.writer.write
        try:
            written = b"".join([one.raw if one.is_comment else write(one) for one in events])
        except ODD_EVENT:
            raise ProxyError(502, "a decoder sent an event that we cannot read") from None
        return self._reader.events(written)
