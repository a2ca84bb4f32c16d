"""Passing a request's ASGI messages from Hypercorn to Quart, with no task to carry them."""

import asyncio
from collections.abc import Callable

from hypercorn.typing import ASGIReceiveEvent

Listener = Callable[[ASGIReceiveEvent], None]

# An upload in tiny pieces must not keep the event loop from other clients.
_MESSAGES_PER_TURN = 10


class Inbox:
    """Takes the place of ASGI's `receive`. It calls its listener as each message arrives."""

    __slots__ = ("_count", "_early", "_listener")

    def __init__(self) -> None:
        self._early: list[ASGIReceiveEvent] = []
        self._listener: Listener = self._early.append
        self._count = 0

    async def put(self, message: ASGIReceiveEvent) -> None:
        self._listener(message)
        self._count += 1
        if not self._count % _MESSAGES_PER_TURN and message["type"] != "http.disconnect":
            await asyncio.sleep(0)

    def listen(self, listener: Listener) -> None:
        """The listener first gets the messages that have already come."""
        self._listener = listener
        for message in self._early:
            listener(message)
        self._early.clear()

    def close(self) -> None:
        self.listen(_ignore)


def _ignore(message: ASGIReceiveEvent) -> None:
    pass
