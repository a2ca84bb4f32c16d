"""Taking out of a prompt's JSON what a client adds to it, and the model never sees. No I/O.

These annotations change from one turn of a conversation to the next, so a prefix that included them
would not match. The result is only ever hashed, and need not be JSON.
"""

import itertools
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
# To annotate a message that is a string, a client wraps it in a block, and unwraps it again in a
# later turn. So we take these out wherever they stand.
_STARTS_OF_A_WRAPPER = (b'[{"type":"text","text":', b'[{"type": "text", "text": ')
_IN_EITHER_START = b'"text",'
_END_OF_A_WRAPPER = b'"}]'

_LOOK_BACK = 64
# Taking out more of them would hold up other streams.
_MOST_ANNOTATIONS, _MOST_BLOCKS = 1024, 2**14


def without_annotations(field: memoryview, may_have_header: bool) -> list[bytes | memoryview]:
    """Return the rest in pieces. A field that has no annotation is not copied."""
    if may_have_header:
        field = _without(field, _billing_headers(field))
    field = _without(field, _cache_controls(field))
    if stringzilla.contains(field, _IN_EITHER_START):
        for start in _STARTS_OF_A_WRAPPER:
            if len(pieces := _split(field, start)) > 1:
                field = memoryview(b"".join(pieces))
    pieces = _split(field, _END_OF_A_WRAPPER)
    with_quotes: list[bytes | memoryview] = [b'"'] * (2 * len(pieces) - 1)
    with_quotes[::2] = pieces
    return with_quotes


def places(text: memoryview, needle: bytes) -> Iterator[int]:
    at = -1
    while (at := stringzilla.find(text, needle, at + 1)) >= 0:
        yield at


def _billing_headers(field: memoryview) -> Iterator[tuple[int, int]]:
    for start in itertools.islice(places(field, _HEADER_START), _MOST_ANNOTATIONS):
        is_text = _KEY_OF_A_TEXT.search(field, max(0, start - _LOOK_BACK), start)
        if is_text and (header := _HEADER.match(field, start)):
            yield header.span()


def _cache_controls(field: memoryview) -> Iterator[tuple[int, int]]:
    """An agent moves `cache_control` to its latest message at every turn. A comma goes with it."""
    for start in itertools.islice(places(field, _CACHE_KEY), _MOST_ANNOTATIONS):
        if not (value := _CACHE_VALUE.match(field, start + len(_CACHE_KEY))):
            continue
        if comma := _COMMA_BEFORE.search(field, max(0, start - _LOOK_BACK), start):
            yield comma.start(), value.end()
        else:
            yield start, (_COMMA_AFTER.match(field, value.end()) or value).end()


def _without(field: memoryview, spans: Iterator[tuple[int, int]]) -> memoryview:
    pieces, kept_from = [], 0
    for start, end in spans:
        pieces.append(field[kept_from:start])
        kept_from = max(kept_from, end)
    return memoryview(b"".join([*pieces, field[kept_from:]])) if pieces else field


def _split(field: memoryview, at: bytes) -> list[memoryview]:
    """The pieces are stringzilla's own views, which serve as well."""
    return list(stringzilla.Str(field).split(at, maxsplit=_MOST_BLOCKS))
