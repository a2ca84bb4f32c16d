"""Keeping a decoder's KV parameters from the client: they name its host and its blocks. No I/O."""

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event


class HideTransferParams(Filter):
    """Puts null in their place."""

    def on_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            event.hide_transfer_params()
        return events

    def on_reply(self, reply: Event) -> None:
        reply.hide_transfer_params()
