"""Reading and writing server-sent events. What an event means is for proxy_core.api to say."""

import re
from typing import Any

import msgspec

# `data:` at the start of a line. The literal comes first, which makes a search many times faster.
_DATA_FIELD = re.compile(rb"data:(?<![^\r\n]data:) ?")
_NAME = re.compile(rb"event:(?<![^\r\n]event:)([^\r\n]*)")
_PAYLOAD = re.compile(rb"%b([^\r\n]*)" % _DATA_FIELD.pattern)


def split_events(events: bytes) -> list[bytes]:
    """Return each event's own bytes, with the blank line that ends it."""
    pieces, start, end = [], 0, 0
    if b"\r" in events:
        for line in events.splitlines(keepends=True):
            end += len(line)
            if line.isspace():
                pieces.append(events[start:end])
                start = end
    else:
        # One event can have a megabyte of token ids, and only a search for one byte is quick.
        while end := events.find(b"\n", end) + 1:
            if events[end : end + 1] == b"\n":
                pieces.append(events[start : end + 1])
                start = end = end + 1
    return [*pieces, events[start:]] if start < len(events) else pieces


def name_and_payload(event: bytes) -> tuple[bytes, memoryview | None]:
    """Return the event's name, and a view of its data. A comment has neither."""
    if not (field := _DATA_FIELD.search(event)):
        return b"", None
    start = field.end()
    if (end := event.find(b"\n", start)) < 0:
        end = len(event)
    if (carriage_return := event.find(b"\r", start, end)) >= 0:
        end = carriage_return
    named = field.start() and _NAME.search(event, 0, start)
    return named[1].strip() if named else b"", memoryview(event)[start:end]


def payloads(events: bytes) -> list[bytes]:
    return _PAYLOAD.findall(events)


def as_event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def as_named_event(payload: dict[str, Any]) -> bytes:
    """The event is named after the payload's `type`."""
    return b"event: %b\n%b" % (payload["type"].encode(), as_event(payload))


def framed(data: bytes) -> bytes:
    """Return the data as one HTTP chunk."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def unframed(chunk: bytes) -> bytes:
    """Return the data of one whole HTTP chunk."""
    return chunk.partition(b"\r\n")[2][:-2]
