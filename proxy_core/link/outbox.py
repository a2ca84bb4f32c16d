"""Sending records to one peer: tokens in batches, and everything else promptly."""

import asyncio
from collections.abc import Callable

from proxy_core.link.records import Record, Tokens, encode

# All ranks of a node finish a step together, so a short wait collects the step's tokens.
_BATCH_DELAY = 0.001
# Timers do not fire while the loop is busy reading tokens, so a batch this large is sent at once.
_BATCH_RECORDS = 256


class Outbox:
    """Collects the records for one peer, and sends each batch as one message."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._batch: list[Record] = []
        self._columns: Tokens | None = None  # the last record of the batch, while it can grow
        self._flushing_soon = False
        self._timer: asyncio.TimerHandle | None = None

    def add(self, record: Record) -> None:
        """Send the record within this turn of the loop, along with any waiting tokens."""
        self._batch.append(record)
        self._columns = None
        if not self._flushing_soon:
            self._flushing_soon = True
            self._loop.call_soon(self.flush)

    def add_tokens(self, record: Record) -> None:
        """Send the record with any others that arrive within the batch delay."""
        self._batch.append(record)
        self._columns = record if type(record) is Tokens else None
        if len(self._batch) >= _BATCH_RECORDS:
            self.flush()
        elif not (self._timer or self._flushing_soon):
            self._timer = self._loop.call_later(_BATCH_DELAY, self.flush)

    def add_token(self, request_id: int, chunk: bytes, note: bytes) -> None:
        """Like `add_tokens`, for one row of a `Tokens` record."""
        # This runs once per token.
        if columns := self._columns:
            columns.ids.append(request_id)
            columns.chunks.append(chunk)
            columns.notes.append(note)
            if len(columns.ids) >= _BATCH_RECORDS:
                self.flush()
        else:
            self.add_tokens(Tokens([request_id], [chunk], [note]))

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._flushing_soon = None, False
        if batch := self._batch:
            self._batch, self._columns = [], None
            self._send(encode(batch))
