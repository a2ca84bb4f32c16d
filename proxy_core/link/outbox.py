"""Sending records to one peer: tokens in batches, and bodies no faster than they are taken."""

import asyncio
from collections.abc import Callable

from proxy_core.link.records import WINDOW, Credit, Data, Record, encode
from proxy_core.relay.http import Parts

# All ranks of a node finish a step together, so a short wait collects the step's tokens.
_BATCH_DELAY = 0.001
# A loop that is busy reading tokens runs no timer, so a large batch leaves by its size.
_BATCH_RECORDS = 64
_PART = WINDOW // 2


class Outbox:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._batch: list[Record] = []
        self._flush_call: asyncio.Handle | None = None
        self._flushing_soon = False

    def add(self, record: Record) -> None:
        """Send within this turn of the loop."""
        self._batch.append(record)
        if not self._flushing_soon:
            self._cancel_flush()
            self._flush_call, self._flushing_soon = self._loop.call_soon(self.flush), True

    def add_tokens(self, record: Data) -> None:
        """Send with whatever else comes within the batch delay."""
        batch = self._batch
        batch.append(record)
        if len(batch) >= _BATCH_RECORDS:
            self.flush()
        elif self._flush_call is None:
            self._flush_call = self._loop.call_later(_BATCH_DELAY, self.flush)

    def flush(self) -> None:
        self._cancel_flush()
        if batch := self._batch:
            self._batch = []
            self._send(encode(batch))

    def _cancel_flush(self) -> None:
        if self._flush_call:
            self._flush_call.cancel()
        self._flush_call, self._flushing_soon = None, False


class SendWindow:
    """How much more of one body the peer will take."""

    __slots__ = ("_closed", "_id", "_opened", "_outbox", "room")

    def __init__(self, outbox: Outbox, request_id: int) -> None:
        self.room = WINDOW
        self._outbox = outbox
        self._id = request_id
        self._closed = False
        self._opened: asyncio.Future[None] | None = None

    async def send(self, body: Parts) -> None:
        """Send in parts, so that other requests' records pass in between."""
        pieces = (whole[at : at + _PART] for whole in body for at in range(0, len(whole), _PART))
        for part in map(bytes, pieces):
            while self.room <= 0 and not self._closed:
                self._opened = asyncio.get_running_loop().create_future()
                await self._opened
            if self._closed:
                return
            self.room -= len(part)
            self._outbox.add(Data(self._id, part))
            if len(part) == _PART:
                self._outbox.flush()

    def credit(self, size: int) -> None:
        self.room += size
        if self._opened and not self._opened.done():
            self._opened.set_result(None)

    def close(self) -> None:
        """The request has ended: let a waiting `send` return."""
        self._closed = True
        self.credit(0)


class ReceiveWindow:
    """Acknowledges a body's bytes, unless its reader is behind."""

    __slots__ = ("_id", "_outbox", "_unacknowledged", "paused")

    def __init__(self, outbox: Outbox, request_id: int) -> None:
        self.paused = False
        self._outbox = outbox
        self._id = request_id
        self._unacknowledged = 0

    def took(self, size: int) -> None:
        self._unacknowledged += size
        if self._unacknowledged >= _PART and not self.paused:
            self._outbox.add(Credit(self._id, self._unacknowledged))
            self._unacknowledged = 0
