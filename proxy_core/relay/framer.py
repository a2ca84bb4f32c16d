"""Cutting a byte stream at the ends of server-sent events.

A client is only ever sent whole events. It could not use half of one any sooner, and when
the engine dies in the middle of an event, our error event still starts on a clean line.
"""

from collections.abc import Callable

from proxy_core.api.events import DONE_LINE, Ending, find_error, has_end

_BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
_LONGEST_DONE = 64


class EventFramer:
    """Passes on whole events. `check_size` is told how much of an unfinished one it is keeping."""

    __slots__ = ("_check_size", "_emit", "_latest", "_partial", "_previous")

    def __init__(self, emit: Callable[[bytes], None], check_size: Callable[[int], None]) -> None:
        self._emit = emit
        self._check_size = check_size
        self._partial = bytearray()
        self._previous = self._latest = b""

    def feed(self, data: bytes) -> None:
        # An engine nearly always writes whole events.
        if self._partial or not data.endswith(b"\n\n"):
            data = self._take_whole_events(data)
            self._check_size(len(self._partial))
            if not data:
                return
        self._previous, self._latest = self._latest, data
        self._emit(data)

    def finish(self) -> Ending | None:
        """Say how the stream ended, once no more bytes will come. None means that it was cut."""
        if len(self._partial) < _LONGEST_DONE and DONE_LINE.fullmatch(self._partial.strip()):
            self._previous, self._latest = self._latest, self.partial
            self._emit(self._latest)
        if find_error(self._latest):
            return Ending.ERROR
        if has_end(self._latest):
            return Ending.ERROR if find_error(self._previous) else Ending.DONE
        return None

    def redirect(self, emit: Callable[[bytes], None], gist: bytes) -> None:
        """Send further events to `emit`, and keep only the gist of those so far.

        Ordinary tokens bypass the framer, so a large opening would otherwise stay in memory.
        """
        self._emit, self._previous, self._latest = emit, b"", gist

    @property
    def partial(self) -> bytes:
        return bytes(self._partial)

    def _take_whole_events(self, data: bytes) -> bytes:
        unsearched = max(0, len(self._partial) - 2)
        self._partial += data
        if data.find(b"\n") < 0 and data.find(b"\r") < 0:
            return b""
        end = 0
        for boundary in _BOUNDARIES:
            if (found := self._partial.rfind(boundary, max(unsearched, end - 2))) >= 0:
                end = max(end, found + len(boundary))
        whole = bytes(self._partial[:end])
        del self._partial[:end]
        return whole
