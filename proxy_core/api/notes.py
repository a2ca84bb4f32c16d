"""What each event has shown the client, with its token ids. A resume is planned from these."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import msgspec

REASONING_KEYS = ("reasoning", "reasoning_content")  # the second is its older name
_KNOWN_KEYS = frozenset(["role", "content", "tool_calls", *REASONING_KEYS])
# What reading an event raises if it has not the shape that we expect.
ODD_EVENT = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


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


class Shown(msgspec.Struct, array_like=True, gc=False):
    """The start of a `Note`, which is cheaper to unpack."""

    kind: int
    text: str


pack_note = msgspec.msgpack.Encoder().encode
unpack_note = msgspec.msgpack.Decoder(Note).decode
unpack_shown = msgspec.msgpack.Decoder(Shown).decode
_START_OF_NOTHING = pack_note((Kind.NOTHING, "", None))[:2]
_STARTS_OF_CALLS = tuple(pack_note((one, "", None))[:2] for one in (Kind.CALL_NAME, Kind.ARGUMENTS))
_ARRAY_32 = b"\xdd"  # in msgpack, the start of an array
_NOTES = msgspec.msgpack.Decoder(list[Note])


def unpack_notes(packed: bytes | bytearray, count: int) -> list[Note]:
    """Read notes that stand one after another. Raises ValueError if they are not `count` notes."""
    return _NOTES.decode(b"".join([_ARRAY_32, count.to_bytes(4), packed]))


def showed_something(packed_note: bytes) -> bool:
    return not packed_note.startswith(_START_OF_NOTHING)


def is_of_call(packed_note: bytes) -> bool:
    return packed_note.startswith(_STARTS_OF_CALLS)


def ids_of(notes: Sequence[Note]) -> list[int]:
    return [one for note in notes for one in note.ids or ()]


def notes_of(delta: dict[str, Any], text: object, ids: list[int] | None) -> list[Note]:
    """Return a note for each thing that a chat's delta, or a completion's text, shows.

    The last one has the ids. Raises one of ODD_EVENT for output that we could not continue.
    """
    if not _KNOWN_KEYS.issuperset(delta) and any(delta[key] for key in delta.keys() - _KNOWN_KEYS):
        raise ValueError("an unknown kind of output")
    notes = []
    if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
        notes.append(Note(Kind.REASONING, str(reasoning), []))
    if text := delta.get("content") or text:
        notes.append(Note(Kind.CONTENT, str(text), []))
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        kind = Kind.CALL_NAME if function.get("name") else Kind.ARGUMENTS
        notes.append(Note(kind, str(function.get("arguments") or ""), []))
    if not notes:
        return [Note(Kind.NOTHING, "", ids)] if ids else []
    notes[-1].ids = ids
    return notes
