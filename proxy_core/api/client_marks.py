"""Taking out of a prompt's JSON what a client adds to it, and the model never sees. No I/O.

These marks change from one turn of a conversation to the next, so a prefix that included them would
not match. The result is only ever hashed, and need not be JSON.
"""

import re

# Claude Code's billing header is a text that vLLM leaves out of a system prompt.
_BILLING_HEADER = re.compile(
    rb'("(?:text|content)":\s{0,8})"x-anthropic-billing-header(?:[^"\\]|\\.){0,512}+"'
)
_START_OF_HEADER, _LONGEST_HEADER = b"x-anthropic-billing-header", 1024
# It stands near the start of a field, and to search the rest would take longer than to hash it.
_SEARCHED_FOR_HEADER = 2**15

# In a JSON string these quotes would be escaped, so only a key matches.
_CACHE_KEY = b'"cache_control":'
_CACHE_VALUE = re.compile(rb"\s{0,8}(?:\{[^{}]{0,256}\}|null)")
_COMMA_BEFORE, _COMMA_AFTER = re.compile(rb",\s*\Z"), re.compile(rb"\s*,\s*")
_LONGEST_INDENT = 64
_MOST_CACHE_MARKS = 1024
# To mark a message that is a string, a client wraps it in a block, but only while it is marked.
_COMPACT_BLOCK, _SPACED_BLOCK = b'[{"type":"text","text":', b'[{"type": "text", "text": '
_MOST_BLOCKS = 2**14


def without_billing_header(field: memoryview) -> list[bytes | memoryview]:
    if (last := bytes(field[:_SEARCHED_FOR_HEADER]).rfind(_START_OF_HEADER)) < 0:
        return [field]
    end = last + _LONGEST_HEADER
    return [_BILLING_HEADER.sub(rb"\1", bytes(field[:end])), field[end:]]


def without_cache_marks(text: bytes) -> bytes:
    """Leave out each `cache_control`, which an agent moves to its latest message at every turn."""
    view, pieces, kept_from, at, block = memoryview(text), [], 0, 0, b""
    for _ in range(_MOST_CACHE_MARKS):
        if (start := text.find(_CACHE_KEY, at)) < 0:
            break
        at = start + len(_CACHE_KEY)
        if not (value := _CACHE_VALUE.match(text, at)):
            continue
        block = _SPACED_BLOCK if text.startswith(b" ", at) else _COMPACT_BLOCK
        at = value.end()
        if comma := _COMMA_BEFORE.search(text, max(kept_from, start - _LONGEST_INDENT), start):
            start = comma.start()
        elif comma := _COMMA_AFTER.match(text, at):
            at = comma.end()
        pieces.append(view[kept_from:start])
        kept_from = at
    if not pieces:
        return text
    # This is faster than `replace`, which searches twice.
    return b"".join(b"".join([*pieces, view[kept_from:]]).split(block, _MOST_BLOCKS))
