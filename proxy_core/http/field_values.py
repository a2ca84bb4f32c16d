"""Reading a request's small fields as vLLM does: "6" and 6.0 both mean 6, and 1 means true."""

import msgspec

from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode_or_none

_LONGEST_VALUE = 64
_NUMBER = msgspec.json.Decoder(int | bool | None, strict=False)
_TRUE = frozenset([b"true", b"1", b"1.0", b'"true"', b'"1"', b'"yes"', b'"on"', b'"y"', b'"t"'])


def is_true(body: RequestBody, name: str) -> bool:
    raw = body.raw(name)
    return raw is not NULL and len(raw) <= _LONGEST_VALUE and bytes(raw).lower() in _TRUE


def is_word(body: RequestBody, name: str, word: str) -> bool:
    raw = body.raw(name)
    return raw is not NULL and len(raw) <= _LONGEST_VALUE and decode_or_none(ANY_JSON, raw) == word


def whole_number(body: RequestBody, name: str) -> int | None:
    """None if the field is missing or null. Raises ValueError if it is not a whole number."""
    if (raw := body.raw(name)) is NULL:
        return None
    if len(raw) > _LONGEST_VALUE:
        raise ValueError(f"{name} is too long to be a number")
    number: int | None = _NUMBER.decode(raw)
    return number if number is None else int(number)


def positive_number(body: RequestBody, name: str) -> int:
    """Return 0 unless the field is a whole number above that."""
    try:
        return max(0, whole_number(body, name) or 0)
    except ValueError:
        return 0
