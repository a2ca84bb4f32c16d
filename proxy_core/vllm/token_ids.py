"""Taking the token ids out of vLLM's stream without parsing it.

A token is ordinary if it has text and is not the last. vLLM always ends the event of such a token
in the same way: a marker, the ids, and a tail. Any other chunk goes to a parser, which is slower
but gives the same result.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from proxy_core.http.events import NAME_FIELD

Write = Callable[[bytes], None]
# Takes a chunk without its ids, and those ids as vLLM wrote them, with their closing bracket.
WriteToken = Callable[[bytes, bytes], None]

_UNFINISHED = b',"logprobs":null,"finish_reason":null,'
_TAIL = b"}]}\n\n\r\n"
_QUOTE = ord('"')
# By the length of the ids and the tail, a replacement with null that is just as long. The size at
# the start of the chunk then still holds.
_ENDINGS = {
    len(b"]" + _TAIL) + digits: b"null".ljust(digits + 2) + _TAIL for digits in range(2, 48)
}
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')


class TokenShape(NamedTuple):
    """How vLLM writes the event of an ordinary token on one route."""

    marker: bytes  # what stands between the token's text and its ids
    text_key: bytes = b""  # what must stand before the text, where a delta can be something else

    @property
    def end_without_ids(self) -> bytes:
        """How the chunk ends when no ids were asked for."""
        return self.marker + b"null" + _TAIL


COMPLETION_TOKEN = TokenShape(
    b'"%b"stop_reason":null,"prompt_token_ids":null,"token_ids":' % _UNFINISHED
)
CHAT_TOKEN = TokenShape(b'"}%b"token_ids":' % _UNFINISHED, b'"delta":{"content":"')


class IdSplitter:
    """Splits the chunk of an ordinary token from its ids. Other chunks go to `otherwise`."""

    __slots__ = ("_last_letter", "_marker", "_on_token", "_otherwise", "_text_key", "_too_long")

    def __init__(self, shape: TokenShape, on_token: WriteToken, otherwise: Write) -> None:
        self._marker, self._text_key = shape
        self._on_token, self._otherwise = on_token, otherwise
        self._last_letter = -len(self._marker) - 1  # of the text, counted back from the ids
        # A chunk of this length may hold two events. The first token shows how long one is.
        self._too_long = 0

    def forward_chunk(self, chunk: bytes) -> None:
        # This runs once per token, so it searches as little as it can.
        start, _, rest = chunk.rpartition(b"[")
        if (
            (ending := _ENDINGS.get(len(rest)))
            and len(chunk) < self._too_long
            and start.endswith(self._marker)
            and start[self._last_letter] != _QUOTE
            and (not self._text_key or start.rfind(self._text_key) > 0)
        ):
            self._on_token(start + ending, rest[:-7])
            return
        if not self._too_long and start.endswith(self._marker) and rest.endswith(b"]" + _TAIL):
            envelope = chunk.rfind(b'"choices":') - chunk.rfind(b"\ndata:")
            self._too_long = 2 * (envelope + len(self._marker))
        self._otherwise(chunk)


def unframed(chunk: bytes) -> bytes:
    """Return the data of one whole HTTP chunk."""
    return chunk.partition(b"\r\n")[2][:-2]


def with_ids(chunk: bytes, ids: bytes) -> bytes:
    """Return the chunk as it was before it was split."""
    return b"%b[%b%b" % (chunk.rpartition(b"null")[0], ids, _TAIL)


def split_prompt_ids(events: bytes) -> tuple[bytes, bytes]:
    """Return the events with null in place of the prompt's token ids, and those ids.

    The ids can be megabytes of digits, which no later search should have to wade through.
    """
    found = _PROMPT_IDS.search(events)
    # A named event has no ids of its own, but it can echo a client's JSON.
    if not found or NAME_FIELD.search(events, 0, found.start()):
        return events, b""
    if end := events.find(b"]", found.end()) + 1:
        start = found.end() - 1
        return b"%bnull%b" % (events[:start], events[end:]), events[start:end]
    return events, b""
