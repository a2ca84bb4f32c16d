"""A prompt's token ids, kept as JSON. A list of 100,000 takes milliseconds to build. No I/O."""

from dataclasses import dataclass

import msgspec

from proxy_core.http.decoding import decode

_IDS = msgspec.json.Decoder(list[int])
_WELL_FORMED = msgspec.json.Decoder(msgspec.Raw)
_BETWEEN_BRACKETS = b"0123456789-, \t\r\n"


@dataclass(frozen=True, slots=True)
class PromptIds:
    """Make one with `read`."""

    _items: bytes  # the list without its brackets
    _count: int

    @classmethod
    def read(cls, json: bytes | memoryview) -> "PromptIds":
        """Raises ValueError unless it is a list of whole numbers."""
        text = bytes(decode(_WELL_FORMED, json))
        if text.translate(None, _BETWEEN_BRACKETS) != b"[]":
            raise ValueError("not a list of whole numbers")
        items = text[1:-1].strip()
        return cls(items, items.count(b",") + 1 if items else 0)

    def __len__(self) -> int:
        return self._count

    def last(self, count: int) -> list[int]:
        return [int(one) for one in self._items.rsplit(b",", count)[-count:] if one]

    def followed_by(self, output: list[int]) -> msgspec.Raw:
        parts = self._items, msgspec.json.encode(output)[1:-1]
        return msgspec.Raw(b"[%b]" % b",".join(filter(None, parts)))


def are_same_ids(ours: msgspec.Raw, theirs: bytes | memoryview) -> bool:
    """Only the white space can differ between equal lists. May raise ValueError."""
    return ours == msgspec.Raw(theirs) or _IDS.decode(ours) == decode(_IDS, theirs)
