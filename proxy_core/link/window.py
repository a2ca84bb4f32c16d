"""Sending one body over the link, no faster than the peer takes it.

The sender counts the bytes, and asks for credit after each half window. This spares the PD proxy,
which receives every token of the cluster, from counting them.
"""

import asyncio
from collections.abc import Callable

from proxy_core.http.messages import Parts
from proxy_core.link.outbox import Outbox
from proxy_core.link.records import WINDOW, Ask, Data, Record
from proxy_core.relay.leg import Source

_PART = WINDOW // 2


class SendWindow:
    """Sends one body, and waits while too many of its bytes are waiting for credit."""

    __slots__ = ("_asked", "_closed", "_id", "_opened", "_outbox", "_source", "_unasked")

    def __init__(self, outbox: Outbox, request_id: int) -> None:
        self._source: Source | None = None
        self._outbox = outbox
        self._id = request_id
        self._unasked = self._asked = 0
        self._closed = False
        self._opened: asyncio.Future[None] | None = None

    def throttle(self, source: Source) -> None:
        """From now on, throttle this source while the window is full."""
        self._source = source

    def note_sent(self, size: int) -> None:
        """Count bytes that have been put into the outbox for this body."""
        self._unasked += size
        if self._unasked >= _PART:
            self._ask()

    def write(self, events: bytes) -> None:
        # An event that carries a prompt's logprobs can exceed the limit on a ZeroMQ frame.
        for start in range(0, len(events), _PART):
            self._send_part(events[start : start + _PART], self._outbox.add_tokens)

    async def send(self, body: Parts) -> None:
        """Send a whole body in parts, so that other requests' records pass in between."""
        for piece in body:
            for start in range(0, len(piece), _PART):
                while self._asked >= WINDOW and not self._closed:
                    self._opened = asyncio.get_running_loop().create_future()
                    await self._opened
                if self._closed:
                    return
                self._send_part(bytes(piece[start : start + _PART]), self._outbox.add)

    def credit(self, size: int) -> None:
        self._asked -= size
        if self._asked < WINDOW and self._source:
            self._source.resume_reading()
        if self._opened and not self._opened.done():
            self._opened.set_result(None)

    def close(self) -> None:
        """The request has ended: let a waiting `send` return."""
        self._closed = True
        self.credit(0)

    def _send_part(self, part: bytes, add: Callable[[Record], None]) -> None:
        add(Data(self._id, part))
        self.note_sent(len(part))

    def _ask(self) -> None:
        self._outbox.add(Ask(self._id, self._unasked))
        self._outbox.flush()
        self._asked, self._unasked = self._asked + self._unasked, 0
        if self._asked >= WINDOW and self._source:
            self._source.pause_reading()
