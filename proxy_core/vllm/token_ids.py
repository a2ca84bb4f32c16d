"""The token ids in vLLM's streams, and the notes that we keep of them for a resume."""

import re
from collections.abc import Sequence
from enum import IntEnum

import msgspec

from proxy_core.http.events import NAME_FIELD

NO_IDS = b'"token_ids":null'
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')


class Kind(IntEnum):
    """What some token ids showed the client. A reply goes through these in order, as a rule."""

    NOTHING = 0
    REASONING = 1
    CONTENT = 2
    CALL_NAME = 3  # the start of a tool call
    ARGUMENTS = 4


class Note(msgspec.Struct, array_like=True, gc=False):
    """One event of a stream. In msgpack it takes about a dozen bytes."""

    kind: Kind
    text: str  # for a tool call, a piece of its arguments
    ids: list[int] | None  # None if the engine gave none


pack_note = msgspec.msgpack.Encoder().encode
_START_OF_NOTHING = pack_note((Kind.NOTHING, "", None))[:2]
_ARRAY_32 = b"\xdd"  # in msgpack, the start of an array
_NOTE = msgspec.msgpack.Decoder(Note)
_NOTES = msgspec.msgpack.Decoder(list[Note])


def unpack_notes(packed: bytes | bytearray, count: int) -> list[Note]:
    """Read notes that stand one after another. Raises ValueError if they are not `count` notes."""
    return _NOTES.decode(b"".join([_ARRAY_32, count.to_bytes(4), packed]))


def showed_something(packed_note: bytes) -> bool:
    return not packed_note.startswith(_START_OF_NOTHING)


def ids_of(notes: Sequence[Note]) -> list[int]:
    return [one for note in notes for one in note.ids or ()]


def with_ids(event: bytes, packed_note: bytes) -> bytes:
    """Undo the taking out of an event's ids. `event` is empty if it had nothing else."""
    if not packed_note or (ids := _NOTE.decode(packed_note).ids) is None:
        return event
    event = event or b'data: {"choices":[{"index":0,"delta":{},%b}]}\n\n' % NO_IDS
    before, _, after = event.rpartition(NO_IDS)
    return b'%b"token_ids":%b%b' % (before, msgspec.json.encode(ids), after)


def count_prompt_ids(events: bytes) -> int:
    """Return how many token ids the prompt has, or 0 if the events do not give them."""
    start, end = _prompt_ids_span(events)
    return events.count(b",", start, end) + 1 if end - start > len(b"[]") else 0


def split_prompt_ids(events: bytes) -> tuple[bytes, bytes]:
    """Return the events with null in place of the prompt's token ids, and those ids.

    The ids can be megabytes of digits, which no later search should have to wade through.
    """
    start, end = _prompt_ids_span(events)
    if not end:
        return events, b""
    return b"%bnull%b" % (events[:start], events[end:]), events[start:end]


def _prompt_ids_span(events: bytes) -> tuple[int, int]:
    found = _PROMPT_IDS.search(events)
    # A named event has no ids of its own, but it can echo a client's JSON.
    if not found or NAME_FIELD.search(events, 0, found.start()):
        return 0, 0
    end = events.find(b"]", found.end()) + 1
    return (found.end() - 1, end) if end else (0, 0)
