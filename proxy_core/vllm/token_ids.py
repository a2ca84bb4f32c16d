"""Taking the token ids out of an ordinary token's HTTP chunk, without parsing it. No I/O.

vLLM ends the event of a token that has text, and is not the last, in always the same way: a
marker, the ids, and a tail. Any other chunk is left for a parser, which is only slower.
"""

from collections.abc import Callable
from typing import Protocol

from proxy_core.api import CHAT, COMPLETIONS

Write = Callable[[bytes], None]

_UNFINISHED = b',"logprobs":null,"finish_reason":null,'
_MARKERS = {
    COMPLETIONS: b'"%b"stop_reason":null,"prompt_token_ids":null,"token_ids":' % _UNFINISHED,
    CHAT: b'"}%b"token_ids":' % _UNFINISHED,
}
_TAIL = b"}]}\n\n\r\n"
_CONTENT = b'"delta":{"content":"'
_QUOTE = ord('"')
# By the length of the ids and what follows them, an ending with none that is just as long. So the
# size at the start of the chunk still holds.
_ENDINGS = {
    len(b"]" + _TAIL) + digits: b"null".ljust(digits + 2) + _TAIL for digits in range(2, 48)
}

# How such a chunk ends when no ids were asked for.
ENDINGS_WITHOUT_IDS = {path: marker + b"null" + _TAIL for path, marker in _MARKERS.items()}


class Trail(Protocol):
    token_ids: bytearray  # each event's, as they were written, with their closing bracket
    last_token: bytes  # the chunk that was forwarded for the latest of them


class IdSplitter:
    """Leaves an ordinary token's ids on the trail, and forwards the rest."""

    __slots__ = (
        "_forward",
        "_is_chat",
        "_last_letter",
        "_marker",
        "_otherwise",
        "_too_long",
        "_trail",
    )

    def __init__(self, path: str, trail: Trail, forward: Write, otherwise: Write) -> None:
        self._trail, self._forward, self._otherwise = trail, forward, otherwise
        self._is_chat, self._marker = path == CHAT, _MARKERS[path]
        self._last_letter = -len(self._marker) - 1  # of the text, counted from the ids
        self._too_long = 0  # to be a single event; known once a token has shown how they look

    def forward_chunk(self, chunk: bytes) -> None:
        # This runs once per token, so it searches as little as it can.
        start, _, rest = chunk.rpartition(b"[")
        if (
            (ending := _ENDINGS.get(len(rest)))
            and len(chunk) < self._too_long
            and start.endswith(self._marker)
            and start[self._last_letter] != _QUOTE
            and (not self._is_chat or start.rfind(_CONTENT) > 0)
        ):
            trail = self._trail
            trail.token_ids += rest[:-7]
            trail.last_token = chunk = start + ending
            self._forward(chunk)
            return
        if not self._too_long and start.endswith(self._marker) and rest.endswith(b"]" + _TAIL):
            envelope = chunk.rfind(b'"choices":') - chunk.rfind(b"\ndata:")
            self._too_long = 2 * (envelope + len(self._marker))
        self._otherwise(chunk)


def unframed(chunk: bytes) -> bytes:
    """The data of one whole HTTP chunk."""
    return chunk.partition(b"\r\n")[2][:-2]


def with_ids(chunk: bytes, ids: bytes) -> bytes:
    """The chunk as it was before it was split."""
    return b"%b[%b%b" % (chunk.rpartition(b"null")[0], ids, _TAIL)
