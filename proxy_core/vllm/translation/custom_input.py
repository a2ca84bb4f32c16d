"""Getting a custom tool's input out of its call's arguments, as they come. No I/O.

To the model, a custom tool is a function with one string. The client wants that string itself.
"""

import re

import msgspec

from proxy_core.http.decoding import decode_or_none

_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_START = 256
# Whole characters only: an escape, or both halves of a surrogate pair, may span two tokens.
_CHARACTERS = re.compile(
    r'(?:[^"\\]++|\\[^u]|\\u(?i:d[89ab]\w\w\\u\w{4}|(?!d[89ab])\w{4}))*+', re.ASCII
)


class _Arguments(msgspec.Struct):
    input: str


_ARGUMENTS, _STRING = msgspec.json.Decoder(_Arguments), msgspec.json.Decoder(str)


class CustomInput:
    """What it cannot tell early, it gives at the end."""

    _has_started = _has_stopped = False

    def __init__(self) -> None:
        self._unread, self._given = "", bytearray()

    def add(self, arguments: str) -> str:
        """Return what they add to the input."""
        if self._has_stopped:
            return ""
        unread = self._unread = self._unread + arguments
        if not self._has_started:
            if not (start := _START.match(unread)):
                self._has_stopped = len(unread) > _LONGEST_START
                return ""
            unread, self._has_started = unread[start.end() :], True
        # As in vLLM, space at the end waits for what follows it.
        whole = _CHARACTERS.match(unread.rstrip())
        end = whole.end() if whole else 0
        text, self._unread = decode_or_none(_STRING, f'"{unread[:end]}"'), unread[end:]
        self._has_stopped = text is None or self._unread.startswith('"')
        self._given += (text or "").encode()
        return text or ""

    def finish(self, arguments: str) -> tuple[str, str]:
        """Return a last delta, and the whole input. Arguments of another shape are the input."""
        whole = said.input if (said := decode_or_none(_ARGUMENTS, arguments)) else arguments
        return whole.removeprefix(self._given.decode()), whole
