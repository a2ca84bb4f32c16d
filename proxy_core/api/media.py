"""The images, sounds and files in a conversation. No I/O.

Only a content part can be one. A tool call's input may have the same keys, and is text.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import stringzilla

from proxy_core.api.annotations import places
from proxy_core.http.body import RequestBody

BYTES_PER_TOKEN = 4  # about right for English in JSON
# An image is of the order of a thousand tokens, whatever its size in bytes.
TEXT_BYTES_FOR_A_FILE = 1000 * BYTES_PER_TOKEN
# A file that matters has thousands of bytes of base64, so a look at every 1,900th byte finds it.
_FILE = re.compile(rb"(?:.{1900})*?[\w+/\\-]{100}", re.DOTALL)
# Looking at more than this would hold up other streams, for the sake of an estimate.
_MOST_PUNCTUATION, _MOST_OBJECTS, _MOST_VISITS = 2**20, 2**17, 2**14
_PUNCTUATION = b'{[,"\\'
_NOT_PUNCTUATION = bytes(set(range(256)) - set(_PUNCTUATION))
_SLICE = 2**16
# A turn has parts, and a part that is a tool's result has parts of its own.
_DEEPEST_PART = 2

# A part with a `uuid` and no data stands for a file that the engine has cached.
_LINKS = ("image_url", "audio_url", "video_url", "file_url", "file_id", "source", "file", "uuid")
_ENCODED = ("image_embeds", "audio_embeds", "video_embeds", "input_audio", "file_data")
_EMBEDS = msgspec.Raw(b'"prompt_embeds"')  # this is a part's type, and it has its file in `data`
_ABSENT = msgspec.Raw()
_NULL = msgspec.Raw(b"null")
_Part = msgspec.defstruct(
    "_Part",
    [
        (name, msgspec.Raw, _ABSENT)
        for name in ("content", "output", "type", "data", *_LINKS, *_ENCODED)
    ],
    gc=False,
)
# A text can stand in place of a part, and embeddings take a list of conversations.
_PARTS = msgspec.json.Decoder(_Part | list[_Part | str | list[_Part]])  # type: ignore[valid-type]

# In a JSON string these quotes would be escaped, so only a key matches.
_CANDIDATE = re.compile(b'"(?:%b|prompt_embeds)"' % "|".join(_LINKS + _ENCODED).encode())
# Each of those keys has one of these. A search for them all takes a third of the pattern's time.
_FRAGMENTS = (b'_url"', b'"source"', b'"file', b'"uuid"', b'_embeds"', b'"input_audio"')
_LONGEST_KEY = max(map(len, _LINKS + _ENCODED)) + 2
_SHORT, _LARGEST_SEARCH, _MOST_FALSE_ALARMS = 2**13, 2**23, 1024
_BASE64 = re.compile(b"base64")
_URL = re.compile(rb'"url"')
_LABEL_BYTES = 256


class Media(NamedTuple):
    """What was found in a conversation."""

    may_be_present: bool = False  # also when the conversation was too intricate to tell
    excess_bytes: int = 0  # how much longer its files are than text of as many tokens


def excess_bytes(body: RequestBody, name: str) -> int:
    """Return how much longer the field is than it would be with a page of text for each file."""
    # Most conversations have no file, and this is the cheapest way to see that.
    if _FILE.match(turns := body.raw(name)) or stringzilla.contains(memoryview(turns), b'url"'):
        return body.read(name, find_media).excess_bytes
    return 0


def find_media(turns: msgspec.Raw) -> Media:
    """`turns` is one of a route's `fields_with_parts`."""
    if not (bytes(memoryview(turns)[:1]) in b"[{" and _may_have_key(turns)):
        return Media()
    try:
        _check_punctuation(turns)
        excesses = list(_excesses(turns))
    except (ValueError, RecursionError):
        return Media(may_be_present=True)
    return Media(bool(excesses), sum(excesses))


def _may_have_key(turns: msgspec.Raw) -> bool:
    if len(view := memoryview(turns)) <= _SHORT:
        return _CANDIDATE.search(view) is not None
    if len(view) > _LARGEST_SEARCH:
        return True
    found = (at for fragment in _FRAGMENTS for at in places(view, fragment))
    for number, at in enumerate(found):
        around = max(0, at - _LONGEST_KEY), at + _LONGEST_KEY
        if number == _MOST_FALSE_ALARMS or _CANDIDATE.search(view, *around):
            return True
    return False


def _check_punctuation(turns: msgspec.Raw) -> None:
    """Give up on a conversation with so much punctuation that it would be slow to parse."""
    view, count, objects = memoryview(turns), 0, 0
    for start in range(0, len(view), _SLICE):
        piece = bytes(view[start : start + _SLICE])
        # Inside a file there are none, and looking for one is much faster than counting.
        if not any(byte in piece for byte in _PUNCTUATION):
            continue
        found = piece.translate(None, _NOT_PUNCTUATION)
        count, objects = count + len(found), objects + found.count(b"{")
        if count > _MOST_PUNCTUATION or objects > _MOST_OBJECTS:
            raise ValueError("too intricate")


def _excesses(turns: msgspec.Raw) -> Iterator[int]:
    lists, visits = [(turns, 0)], 0
    while lists:
        text, depth = lists.pop()
        parts = list(_parts_in(_PARTS.decode(text)))
        if (visits := visits + 1 + len(parts)) > _MOST_VISITS:
            raise ValueError("too intricate")
        for part in parts:
            content, output, kind, data, *values = msgspec.structs.astuple(part)
            if depth < _DEEPEST_PART:
                lists += [(inner, depth + 1) for inner in (content, output) if _is_list(inner)]
            if depth and kind == _EMBEDS:
                yield max(0, len(data) - TEXT_BYTES_FOR_A_FILE)
            elif depth and any(values):
                named = zip(_LINKS + _ENCODED, values, strict=True)
                yield from (_excess(*pair) for pair in named if pair[1] and pair[1] != _NULL)


def _parts_in(decoded: Any) -> Iterator[Any]:
    for item in decoded if isinstance(decoded, list) else [decoded]:
        if isinstance(item, list):
            yield from item
        elif not isinstance(item, str):
            yield item


def _excess(name: str, value: msgspec.Raw) -> int:
    # A data URL says "base64" at its start, and Anthropic's `source` before or after its data.
    ends = (memoryview(value)[:_LABEL_BYTES], memoryview(value)[-_LABEL_BYTES:])
    if name in _ENCODED or any(map(_BASE64.search, ends)):
        return max(0, len(value) - TEXT_BYTES_FOR_A_FILE)
    is_link = name.endswith("_url") or (name == "source" and _URL.search(ends[0]))
    return min(0, len(value) - TEXT_BYTES_FOR_A_FILE) if is_link else 0


def _is_list(value: msgspec.Raw) -> bool:
    return bytes(memoryview(value)[:1]) == b"["
