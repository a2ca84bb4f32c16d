"""Reading and writing server-sent events. What an event means is for proxy_core.api to say."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec

# `data:` at the start of a line. The literal comes first, which makes a search many times faster.
DATA_FIELD = re.compile(rb"data:(?<![^\r\n]data:)")
NAME_FIELD = re.compile(rb"event:(?<![^\r\n]event:) ?")
_PAYLOAD = re.compile(rb"(%b ?)([^\r\n]*)" % DATA_FIELD.pattern)


class Event(NamedTuple):
    start: int  # its offset in the bytes that it was read from
    name: bytes
    payload: bytes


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


def split_events(events: bytes) -> list[bytes]:
    """Return each event's own bytes, with the blank line that ends it."""
    pieces, start, end = [], 0, 0
    for line in events.splitlines(keepends=True):
        end += len(line)
        if line.isspace() or end == len(events):
            pieces.append(events[start:end])
            start = end
    return pieces


def count_payloads(events: bytes) -> int:
    return len(DATA_FIELD.findall(events))


def edit_payloads(events: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """Replace what follows each `data:` by its edit."""
    return _PAYLOAD.sub(lambda line: line[1] + edit(line[2]), events)


def as_event(payload: object) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def as_named_event(payload: dict[str, Any]) -> bytes:
    """The event is named after the payload's `type`."""
    return b"event: %b\n%b" % (payload["type"].encode(), as_event(payload))


def payloads(events: bytes) -> list[bytes]:
    return [payload for _, payload in _PAYLOAD.findall(events)]


def framed(data: bytes) -> bytes:
    """Return the data as one HTTP chunk."""
    return b"%x\r\n%b\r\n" % (len(data), data)


def unframed(chunk: bytes) -> bytes:
    """Return the data of one whole HTTP chunk."""
    return chunk.partition(b"\r\n")[2][:-2]
