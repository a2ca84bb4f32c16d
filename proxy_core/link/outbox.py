"""Sending records to one peer: tokens in batches, and everything else promptly."""

import asyncio
from collections.abc import Callable

from proxy_core.link.records import Record, encode

# All ranks of a node finish a step together, so a short wait collects the step's tokens.
_BATCH_DELAY = 0.001
# A loop that is busy reading tokens runs no timer, so a large batch leaves by its size.
_BATCH_RECORDS = 128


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

    def add_tokens(self, record: Record) -> None:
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
