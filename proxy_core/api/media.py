"""The images, sounds and files in a conversation. No I/O.

Only a content part can be one. A tool call's input may have the same keys, and is text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

# An image is of the order of a thousand tokens, whatever its size in bytes.
_TEXT_BYTES_FOR_A_FILE = 4000
# Looking at more than this would hold up other streams, for the sake of an estimate.
_MOST_MARKS, _MOST_OBJECTS, _MOST_VISITS = 2**20, 2**17, 2**14
_MARKS = b'{[,"\\'
_NOT_MARKS = bytes(set(range(256)) - set(_MARKS))
_SLICE = 2**16
# A turn has parts, and a part that is a tool's result has parts of its own.
_DEEPEST_PART = 2

# A part with a `uuid` and no data stands for a file that the engine has cached.
_LINKS = ("image_url", "audio_url", "video_url", "file_url", "file_id", "source", "file", "uuid")
_ENCODED = ("image_embeds", "audio_embeds", "video_embeds", "input_audio", "file_data")
_ABSENT = msgspec.Raw()
_NULL = msgspec.Raw(b"null")
_Part = msgspec.defstruct(
    "_Part",
    [(name, msgspec.Raw, _ABSENT) for name in ("content", "output", *_LINKS, *_ENCODED)],
    gc=False,
)
_PARTS = msgspec.json.Decoder(list[_Part])  # type: ignore[valid-type]

# In a JSON string these quotes would be escaped, so only a key matches.
_CANDIDATE = re.compile(b'"(?:%b)"' % "|".join(_LINKS + _ENCODED).encode())
_LARGEST_SEARCH = 2**20
_BASE64 = re.compile(b"base64")
_LABEL_BYTES = 256


@dataclass(frozen=True, slots=True)
class Media:
    """What was found in a conversation."""

    may_be_present: bool = False  # also when the conversation was too intricate to tell
    excess_bytes: int = 0  # how much longer its files are than text of as many tokens


class _TooIntricate(Exception):
    pass


def find_media(turns: msgspec.Raw) -> Media:
    """`turns` is a request's `messages` or `input`."""
    # For a large conversation, parsing is faster than this quick check would be.
    if not _is_list(turns) or (len(turns) <= _LARGEST_SEARCH and not _CANDIDATE.search(turns)):
        return Media()
    try:
        _check_marks(turns)
        excesses = list(_excesses(turns))
    except (_TooIntricate, ValueError, RecursionError):
        return Media(may_be_present=True)
    return Media(bool(excesses), sum(excesses))


def _check_marks(turns: msgspec.Raw) -> None:
    """Give up on a conversation with so much punctuation that it would be slow to parse."""
    view, marks, objects = memoryview(turns), 0, 0
    for start in range(0, len(view), _SLICE):
        piece = bytes(view[start : start + _SLICE])
        # Inside a file there are none, and looking for one is much faster than counting.
        if not any(mark in piece for mark in _MARKS):
            continue
        found = piece.translate(None, _NOT_MARKS)
        marks, objects = marks + len(found), objects + found.count(b"{")
        if marks > _MOST_MARKS or objects > _MOST_OBJECTS:
            raise _TooIntricate


def _excesses(turns: msgspec.Raw) -> Iterator[int]:
    lists, visits = [(turns, 0)], 0
    while lists:
        text, depth = lists.pop()
        parts = _PARTS.decode(text)
        if (visits := visits + 1 + len(parts)) > _MOST_VISITS:
            raise _TooIntricate
        for part in parts:
            content, output, *values = msgspec.structs.astuple(part)
            if depth < _DEEPEST_PART:
                lists += [(inner, depth + 1) for inner in (content, output) if _is_list(inner)]
            if depth and any(values):
                named = zip(_LINKS + _ENCODED, values, strict=True)
                yield from (_excess(*pair) for pair in named if pair[1] and pair[1] != _NULL)


def _excess(name: str, value: msgspec.Raw) -> int:
    # A data URL says "base64" at its start, and Anthropic's `source` before or after its data.
    ends = (memoryview(value)[:_LABEL_BYTES], memoryview(value)[-_LABEL_BYTES:])
    is_encoded = name in _ENCODED or any(map(_BASE64.search, ends))
    return max(0, len(value) - _TEXT_BYTES_FOR_A_FILE) if is_encoded else 0


def _is_list(value: msgspec.Raw) -> bool:
    return bytes(memoryview(value)[:1]) == b"["
