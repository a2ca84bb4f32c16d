"""Keeping a decoder's KV parameters from the client: they name its host and its blocks. No I/O."""

import re

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event
from proxy_core.errors import ProxyError

_MAY_HAVE_THEM = re.compile(rb'_transfer_params": ?\{')


class HideTransferParams(Filter):
    """Puts null in their place."""

    def on_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            if not event.parsed and _MAY_HAVE_THEM.search(event.raw):
                raise ProxyError(502, "a decoder sent an event that we cannot read")
            event.hide_transfer_params()
        return events

    def on_reply(self, reply: Event) -> None:
        reply.hide_transfer_params()
