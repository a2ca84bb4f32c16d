"""Cutting a byte stream at the ends of server-sent events, and telling their kinds apart.

A client is only ever sent whole events. It could not use half of one any sooner, and when
the engine dies in the middle of an event, our error event still starts on a clean line.
"""

import re
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import msgspec

DONE = b"[DONE]"
DONE_EVENT = b"data: [DONE]\n\n"

_BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
# `data:` at the start of a line. The literal comes first, which makes a search many times faster.
_DATA = re.compile(rb"data:(?<![^\r\n]data:)")
_PAYLOAD = re.compile(rb"(%b ?)([^\r\n]*)" % _DATA.pattern)
_NAME = re.compile(rb"event:(?<![^\r\n]event:) ?")
_DONE = re.compile(_DATA.pattern + rb" ?\[DONE\]")
# Responses and messages name their events, and have no `[DONE]`.
_NAMED_DONE = re.compile(
    _NAME.pattern + rb"(?:message_stop|response\.(?:completed|incomplete))[\r\n]"
)
_LONGEST_DONE = 64
_ERROR_NAMES = (b"error", b"response.failed")
_PREAMBLE_NAMES = (b"response.created", b"response.in_progress", b"message_start", b"ping")
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')


class _Choice(msgspec.Struct):
    delta: dict[str, Any] = {}
    finish_reason: Any = None


class _Chunk(msgspec.Struct):
    error: Any = None
    object: Any = None
    choices: list[_Choice] = []


_CHUNK = msgspec.json.Decoder(_Chunk)


class Event(NamedTuple):
    start: int
    name: bytes
    payload: bytes

    @property
    def is_error(self) -> bool:
        if self.name:
            return self.name in _ERROR_NAMES
        chunk = self._chunk_with(b'"error"')
        return bool(chunk.error) or chunk.object == "error"

    @property
    def is_preamble(self) -> bool:
        """Whether a reply opens with it even if it is to fail."""
        if self.name:
            return self.name in _PREAMBLE_NAMES
        choices = self._chunk_with(b'"role"').choices
        return bool(choices) and all(
            [key for key, value in choice.delta.items() if value] == ["role"]
            and not choice.finish_reason
            for choice in choices
        )

    @property
    def follows_a_token(self) -> bool:
        """Of a preamble: vLLM opens a chat or a message only once it has decoded something."""
        return self.name in (b"", b"message_start")

    def _chunk_with(self, key: bytes) -> _Chunk:
        """The payload is parsed only if it can have the key."""
        try:
            return _CHUNK.decode(self.payload) if key in self.payload else _Chunk()
        except (ValueError, RecursionError):
            return _Chunk()


class Ending(Enum):
    """The engine's own last word."""

    DONE = "stream"
    ERROR = "stream that ended in an error event"


def split_prompt_ids(events: bytes) -> tuple[bytes, bytes]:
    """The events with null for a prompt's token ids, and those ids.

    They can be megabytes of digits, which no other search should have to wade through.
    """
    found = _PROMPT_IDS.search(events)
    # A named event has no ids of its own, but can echo a client's JSON.
    if not found or _NAME.search(events, 0, found.start()):
        return events, b""
    if end := events.find(b"]", found.end()) + 1:
        start = found.end() - 1
        return b"%bnull%b" % (events[:start], events[end:]), events[start:end]
    return events, b""


def each_event(events: bytes) -> Iterator[Event]:
    start, end, name = 0, 0, b""
    for line in events.splitlines(keepends=True):
        end += len(line)
        if line.startswith(b"data:"):
            yield Event(start, name, line[5:].strip())
        elif line.startswith(b"event:"):
            name = line[6:].strip()
        elif line.isspace():
            start, name = end, b""


def count_payloads(events: bytes) -> int:
    return len(_DATA.findall(events))


def has_output(events: bytes) -> bool:
    """False for comments, and for the events with which a reply opens even if it is to fail."""
    return not all(event.is_preamble for event in each_event(events))


def edit_payloads(events: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """The events, with what follows each `data:` replaced by its edit."""
    return _PAYLOAD.sub(lambda line: line[1] + edit(line[2]), events)


def as_event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def payloads(events: bytes) -> list[bytes]:
    return [payload for _, payload in _PAYLOAD.findall(events)]


def find_error(events: bytes) -> Event | None:
    if b"error" not in events and b"response.failed" not in events:
        return None
    return next((event for event in each_event(events) if event.is_error), None)


class EventFramer:
    """Passes on whole events. `check_size` is told how much of an unfinished one it is keeping."""

    __slots__ = ("_check_size", "_latest", "_partial", "_previous", "emit")

    def __init__(self, emit: Callable[[bytes], None], check_size: Callable[[int], None]) -> None:
        self.emit = emit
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
        self.emit(data)

    def finish(self) -> Ending | None:
        """No more bytes will come. None means that the stream was cut."""
        if len(self._partial) < _LONGEST_DONE and _DONE.fullmatch(self._partial.strip()):
            self._previous, self._latest = self._latest, self.partial
            self.emit(self._latest)
        if find_error(self._latest):
            return Ending.ERROR
        if _DONE.search(self._latest) or _NAMED_DONE.search(self._latest):
            return Ending.ERROR if find_error(self._previous) else Ending.DONE
        return None

    def remember_only(self, gist: bytes) -> None:
        """Of the events so far. Ordinary tokens pass us by, so they would stay for good."""
        self._previous, self._latest = b"", gist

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
