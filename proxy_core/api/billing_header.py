"""Finding the system block that Claude Code puts first, and that vLLM leaves out. No I/O.

The block's text can change with each request, so a prefix that included it would never match.
"""

import re

import msgspec

_START_OF_TEXT = "x-anthropic-billing-header"
# The block has about 100 bytes. A system prompt may have megabytes, which we do not search.
_SEARCHED_BYTES = 4096
# An object's strings may hold braces, and its `cache_control` is an object too.
_FIRST_BLOCK = re.compile(rb'\[\s*+(\{(?:"(?:[^"\\]++|\\.)*+"|\{[^{}]*+\}|[^"{}])*+\})\s*+,?\s*+')


class _Block(msgspec.Struct, gc=False):
    type: str = ""
    text: str = ""


_BLOCK = msgspec.json.Decoder(_Block)


def end_of_billing_header(system: msgspec.Raw) -> int:
    """Return where the list of system blocks goes on after that block, or 0 if it has none."""
    if not (first := _FIRST_BLOCK.match(memoryview(system)[:_SEARCHED_BYTES])):
        return 0
    try:
        block = _BLOCK.decode(first[1])
    except (ValueError, RecursionError):
        return 0
    return first.end() if block.type == "text" and block.text.startswith(_START_OF_TEXT) else 0
