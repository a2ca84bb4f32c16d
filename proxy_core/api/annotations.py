"""Taking out of a prompt's JSON what a client adds to it, and the model never sees. No I/O.

These marks change from one turn of a conversation to the next, so a prefix that included them would
not match. The result is only ever hashed, and need not be JSON.
"""

import re
from collections.abc import Iterator

# Python's own search would take longer than the rest of a routing decision.
import stringzilla

# Claude Code's billing header is a text that vLLM leaves out of a system prompt.
_HEADER_START = b'"x-anthropic-billing-header'
_HEADER = re.compile(rb'"(?:[^"\\]|\\.){0,512}+"')
_KEY_OF_A_TEXT = re.compile(rb'"(?:text|content)":\s*\Z')

# In a JSON string these quotes would be escaped, so only a key matches.
_CACHE_KEY = b'"cache_control":'
_CACHE_VALUE = re.compile(rb"\s{0,8}(?:\{[^{}]{0,256}\}|null)")
_COMMA_BEFORE, _COMMA_AFTER = re.compile(rb",\s*\Z"), re.compile(rb"\s{0,64},\s{0,64}")
# To mark a message that is a string, a client wraps it in a block, but only while it is marked. So
# we take these out wherever they stand.
_STARTS_OF_A_WRAPPER = (b'[{"type":"text","text":', b'[{"type": "text", "text": ')
_END_OF_A_WRAPPER = b'"}]'

_LOOK_BACK = 64
# Taking out more of them would hold up other streams.
_MOST_MARKS, _MOST_BLOCKS = 1024, 2**14


def without_billing_header(field: memoryview) -> list[memoryview]:
    pieces, kept_from = [], 0
    for start in _places(field, _HEADER_START):
        is_text = _KEY_OF_A_TEXT.search(field, max(kept_from, start - _LOOK_BACK), start)
        if is_text and (header := _HEADER.match(field, start)):
            pieces.append(field[kept_from:start])
            kept_from = header.end()
    return [*pieces, field[kept_from:]]


def without_cache_control(text: bytes) -> bytes:
    """Leave out each `cache_control`, which an agent moves to its latest message at every turn."""
    view, pieces, kept_from = memoryview(text), [], 0
    for start in _places(view, _CACHE_KEY):
        if start < kept_from or not (value := _CACHE_VALUE.match(text, start + len(_CACHE_KEY))):
            continue
        end = value.end()
        if comma := _COMMA_BEFORE.search(text, max(kept_from, start - _LOOK_BACK), start):
            start = comma.start()
        elif comma := _COMMA_AFTER.match(text, end):
            end = comma.end()
        pieces.append(view[kept_from:start])
        kept_from = end
    if pieces:
        text = b"".join([*pieces, view[kept_from:]])
    for wrapper in _STARTS_OF_A_WRAPPER:
        text = _replaced(text, wrapper, b"")
    return _replaced(text, _END_OF_A_WRAPPER, b'"')


def _replaced(text: bytes, old: bytes, new: bytes) -> bytes:
    pieces = stringzilla.Str(text).split(old, maxsplit=_MOST_BLOCKS)
    return new.join(pieces) if len(pieces) > 1 else text


def _places(text: memoryview, needle: bytes) -> Iterator[int]:
    at = -1
    for _ in range(_MOST_MARKS):
        if (at := stringzilla.find(text, needle, at + 1)) < 0:
            return
        yield at
