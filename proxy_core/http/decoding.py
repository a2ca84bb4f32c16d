"""Decoding JSON that others wrote. msgspec raises RecursionError if it is nested too deeply."""

from typing import Any, TypeVar

import msgspec

T = TypeVar("T")

Json = bytes | bytearray | memoryview | str | msgspec.Raw

ANY_JSON: msgspec.json.Decoder[Any] = msgspec.json.Decoder()
_RAW = msgspec.json.Decoder(msgspec.Raw)


def decode(decoder: msgspec.json.Decoder[T], data: Json) -> T:
    """Raise ValueError for anything that the decoder cannot read."""
    try:
        return decoder.decode(data)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def is_whole_json(data: Json) -> bool:
    return decode_or_none(_RAW, data) is not None


def decode_or_none(decoder: msgspec.json.Decoder[T], data: Json) -> T | None:
    try:
        return decoder.decode(data)
    except (ValueError, RecursionError):
        return None
