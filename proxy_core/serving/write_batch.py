"""Writing all of a loop turn's chunks at the end of that turn.

A socket write runs enough of the kernel to push the interpreter out of the processor's caches.
Doing the Python for every stream first, and then every write, takes about a quarter off the cost
of a token. Nothing waits for a timer.
"""

import asyncio
import logging
import operator
from collections import deque
from collections.abc import Callable

log = logging.getLogger(__name__)

Write = Callable[[bytes], None]


class WriteBatch:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._writes: list[Write] = []
        self._chunks: list[bytes] = []

    def writer(self, transport: asyncio.Transport, as_chunk: bool) -> Write:
        """A function that sends its argument, framed as an HTTP chunk if need be."""
        writes, chunks, write = self._writes, self._chunks, transport.write

        def write_later(data: bytes) -> None:
            if not writes:
                self._loop.call_soon(self.flush)
            writes.append(write)
            chunks.append(b"%x\r\n%b\r\n" % (len(data), data) if as_chunk else data)

        return write_later

    def flush(self) -> None:
        # Exhausting a `map` keeps the interpreter out from between the writes, too.
        remaining = map(operator.call, self._writes, self._chunks)
        while self._writes:
            try:
                deque(remaining, maxlen=0)
            except RuntimeError:
                pass  # that client has gone, and its request is about to hear of it
            except Exception:
                log.exception("a write to a client failed; going on with the others")
            else:
                self._writes.clear()
                self._chunks.clear()
