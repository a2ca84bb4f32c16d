"""A prompt's token ids, kept as JSON in the bytes that brought them. No I/O.

A list of 100,000 takes milliseconds to build, and even a copy of its JSON takes 700 KB.
"""

import msgspec
import stringzilla

from proxy_core.http.decoding import decode

_WELL_FORMED = msgspec.json.Decoder(msgspec.Raw)
_SPACE = b" \t\r\n"
_BETWEEN_BRACKETS = b"0123456789-," + _SPACE


class PromptIds:
    """Raises ValueError unless it is given a list of whole numbers."""

    def __init__(self, json: bytes | memoryview) -> None:
        text = memoryview(decode(_WELL_FORMED, json))
        items = stringzilla.Str(text[1:-1])
        if text[0] != ord("[") or items.find_first_not_of(_BETWEEN_BRACKETS) >= 0:
            raise ValueError("not a list of whole numbers")
        is_empty = items.find_first_not_of(_SPACE) < 0
        self._items = memoryview(b"") if is_empty else text[1:-1]
        self._count = 0 if is_empty else items.count(b",") + 1

    def __len__(self) -> int:
        return self._count

    def last(self, count: int) -> list[int]:
        pieces = stringzilla.Str(self._items).rsplit(b",", count) if self._count else []
        return [int(str(one)) for one in list(pieces)[-count:]]

    def followed_by(self, output: list[int]) -> msgspec.Raw:
        comma = b"," if self._count and output else b""
        rest = msgspec.json.encode(output)[1:]
        return msgspec.Raw(b"".join([b"[", self._items, comma, rest]))

    def share_bytes_with(self, json: msgspec.Raw) -> None:
        """If that has a copy of the ids, refer to it from now on, and let the old bytes go."""
        text = memoryview(json)
        if self._count and (start := stringzilla.find(text, self._items)) >= 0:
            self._items = text[start : start + len(self._items)]


def are_same_ids(ours: msgspec.Raw, theirs: bytes | memoryview) -> bool:
    """Only the white space can differ between equal lists. May raise ValueError."""
    return ours == msgspec.Raw(theirs) or _compact(ours) == _compact(decode(_WELL_FORMED, theirs))


def _compact(json: msgspec.Raw) -> bytes:
    return bytes(json).translate(None, _SPACE)
