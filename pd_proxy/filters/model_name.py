"""Naming in a reply the model that the client asked for, which may be an alias. No I/O."""

import msgspec

from pd_proxy.filters.base import Filter
from proxy_core.api.events import Event


class ModelName(Filter):
    """An engine names the model by the first of its own names."""

    def __init__(self, name: str) -> None:
        self._name = msgspec.Raw(msgspec.json.encode(name))

    def on_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            event.set_model(self._name)
        return events

    def on_reply(self, reply: Event) -> None:
        reply.set_model(self._name)
