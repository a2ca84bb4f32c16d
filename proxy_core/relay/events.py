"""Cutting a byte stream at the ends of server-sent events, without parsing them.

A client is only ever sent whole events. It could not use half of one any sooner, and when
the engine dies in the middle of an event, our error event still starts on a clean line.
"""

import re
from collections.abc import Callable
from enum import Enum

import msgspec

DONE_EVENT = b"data: [DONE]\n\n"

_BOUNDARIES = (b"\n\n", b"\n\r\n", b"\r\r")
# `data:` at the start of a line. The literal comes first, which makes a search many times faster.
_DATA = re.compile(rb"data:(?<![^\r\n]data:)")
_PAYLOAD = re.compile(rb"(%b ?)([^\r\n]*)" % _DATA.pattern)
_NAME = rb"event:(?<![^\r\n]event:) ?"
_DONE = re.compile(_DATA.pattern + rb" ?\[DONE\]")
_ERROR = re.compile(_DATA.pattern + rb' ?\{\s*"error"\s*:')
# Responses and messages name their events, and have no `[DONE]`.
_NAMED_DONE = re.compile(_NAME + rb"(?:message_stop|response\.(?:completed|incomplete))[\r\n]")
_NAMED_ERROR = re.compile(_NAME + rb"(?:error|response\.failed)[\r\n]")
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
_PREAMBLES = (
    re.compile(_NAME + rb"(?:response\.(?:created|in_progress)|message_start)[\r\n]"),
    re.compile(rb'"delta": ?\{"role": ?"\w+"(?:, ?"content": ?"")?\}'),
)


class Ending(Enum):
    """The engine's own last word."""

    DONE = "stream"
    ERROR = "stream that ended in an error event"


def split_prompt_ids(events: bytes) -> tuple[bytes, bytes]:
    """The events with null for a prompt's token ids, and those ids.

    They can be megabytes of digits, which no other search should have to wade through.
    """
    if (found := _PROMPT_IDS.search(events)) and (end := events.find(b"]", found.end()) + 1):
        start = found.end() - 1
        return b"%bnull%b" % (events[:start], events[end:]), events[start:end]
    return events, b""


def count_payloads(events: bytes) -> int:
    return len(_DATA.findall(events))


def has_output(events: bytes) -> bool:
    """False for comments, and for the events with which a reply opens even if it is to fail."""
    return count_payloads(events) > sum(len(one.findall(events)) for one in _PREAMBLES)


def edit_payloads(events: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """The events, with what follows each `data:` replaced by its edit."""
    return _PAYLOAD.sub(lambda line: line[1] + edit(line[2]), events)


def as_event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def payloads(events: bytes) -> list[bytes]:
    return [payload for _, payload in _PAYLOAD.findall(events)]


def find_error(events: bytes) -> int:
    """Where the first error event starts, or -1."""
    found = _NAMED_ERROR.search(events) or _ERROR.search(events)
    return found.start() if found else -1


def _has_error(events: bytes) -> bool:
    return find_error(events) >= 0


class EventFramer:
    __slots__ = ("_latest", "_partial", "_previous", "emit")

    def __init__(self, emit: Callable[[bytes], None]) -> None:
        self.emit = emit
        self._partial = bytearray()
        self._previous = self._latest = b""

    def feed(self, data: bytes) -> None:
        # An engine nearly always writes whole events.
        if self._partial or not data.endswith(b"\n\n"):
            data = self._take_whole_events(data)
            if not data:
                return
        self._previous, self._latest = self._latest, data
        self.emit(data)

    def finish(self) -> Ending | None:
        """No more bytes will come. None means that the stream was cut."""
        if _DONE.fullmatch(self._partial.strip()):
            self._previous, self._latest = self._latest, self.partial
            self.emit(self._latest)
        if _has_error(self._latest):
            return Ending.ERROR
        if _DONE.search(self._latest) or _NAMED_DONE.search(self._latest):
            return Ending.ERROR if _has_error(self._previous) else Ending.DONE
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
