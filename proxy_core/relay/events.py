"""Cutting a byte stream at the ends of server-sent events, without parsing them.

A client is only ever sent whole events. It could not use half of one any sooner, and when
the engine dies in the middle of an event, our error event still starts on a clean line.
"""

import re
from collections.abc import Callable

_BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
# The engine's own last word: `[DONE]`, or an error.
_FINAL_EVENT = re.compile(rb'(?:^|[\r\n])data: ?(?:\[DONE\]|\{\s*"error"\s*:)')
_UNTERMINATED_DONE = re.compile(rb"\s*data: ?\[DONE\]\s*")


class EventFramer:
    __slots__ = ("_latest", "_partial", "emit")

    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self.emit = emit
        self._partial = bytearray()
        self._latest = b""

    def feed(self, data: bytes) -> None:
        # This runs once per token. An engine nearly always writes whole events.
        if self._partial or not data.endswith(b"\n\n"):
            data = self._take_whole_events(data)
            if not data:
                return
        self._latest = data
        self.emit(data)

    def finish(self) -> bool:
        """No more bytes will come. Tell whether the stream ended, as opposed to being cut."""
        if _UNTERMINATED_DONE.fullmatch(self._partial):
            self.emit(self.partial)
            return True
        return _FINAL_EVENT.search(self._latest) is not None

    @property
    def partial(self) -> bytes:
        return bytes(self._partial)

    def _take_whole_events(self, data: bytes) -> bytes:
        unsearched = max(0, len(self._partial) - 2)
        self._partial += data
        end = 0
        for boundary in _BOUNDARIES:
            if (found := self._partial.rfind(boundary, unsearched)) >= 0:
                end = max(end, found + len(boundary))
        whole = bytes(self._partial[:end])
        del self._partial[:end]
        return whole
