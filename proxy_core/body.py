"""A request's JSON body. Top-level fields stay raw, so no value is ever rebuilt or reformatted."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import msgspec

from proxy_core.errors import ProxyError
from proxy_core.relay.http import Parts

T = TypeVar("T")

NULL, TRUE, FALSE = (msgspec.Raw(text) for text in (b"null", b"true", b"false"))
_WORTH_COPYING = 16 * 1024
_TEXT = msgspec.json.Decoder(str)
RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
# What is left when JavaScript cuts a string inside an emoji. msgspec calls it "truncated".
_HALF_A_CHARACTER = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\ud[c-f])", re.IGNORECASE)


class RequestBody:
    __slots__ = ("_fields", "data")

    def __init__(self, data: bytes | bytearray) -> None:
        """Wrap bytes that are known to be a JSON object in UTF-8."""
        self.data = data
        self._fields: dict[str, msgspec.Raw] | None = None

    @classmethod
    def parse(cls, data: bytes | bytearray) -> "RequestBody":
        """Check a client's bytes. Raises a 400 that says what is wrong with them."""
        body = cls(_as_utf8(data))
        if not body.data or body.data.isspace():
            raise ProxyError(400, "the request body is empty; send a JSON object")
        body._fields = decode_client_json(RAW_FIELDS, body.data)
        return body

    @property
    def fields(self) -> Mapping[str, msgspec.Raw]:
        if self._fields is None:
            self._fields = decode_client_json(RAW_FIELDS, self.data)
        return self._fields

    def raw(self, name: str) -> msgspec.Raw:
        """A field's JSON text, uncopied. A missing field reads as null."""
        return self.fields.get(name, NULL)

    @property
    def model(self) -> str:
        """The model that the request names, or "" if it names none that an engine would accept."""
        try:
            return _TEXT.decode(self.raw("model"))
        except ValueError:
            return ""

    def whole(self) -> Parts:
        return [self.data]

    def edited(self, put: Mapping[str, Any], drop: Collection[str] = ()) -> Parts:
        """The body with some fields set or removed. A large value is referred to, not copied."""
        parts: Parts = []
        text, comma = bytearray(b"{"), b""
        for name, value in {**self.fields, **put}.items():
            if name in drop:
                continue
            text += comma + msgspec.json.encode(name) + b":"
            comma = b","
            if isinstance(value, msgspec.Raw) and len(value) > _WORTH_COPYING:
                parts += (text, memoryview(value))
                text = bytearray()
            else:
                text += msgspec.json.encode(value)
        return [*parts, text + b"}"]

    def changed(self, put: Mapping[str, Any], drop: Collection[str] = ()) -> "RequestBody":
        """Like `edited`, as a body of its own."""
        return RequestBody(b"".join(self.edited(put, drop)))


def decode_client_json(
    decoder: msgspec.json.Decoder[T], data: bytes | bytearray | msgspec.Raw
) -> T:
    # Even checked JSON can fail here: how much nesting fits depends on the depth of our stack.
    try:
        return decoder.decode(data)
    except msgspec.ValidationError:
        raise ProxyError(400, "the request body must be a JSON object") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        half = _HALF_A_CHARACTER.search(data)
        cause = f"{half[0].decode()} is half of a surrogate pair" if half else error
        raise ProxyError(400, f"the request body is not valid JSON: {cause}") from None
    except RecursionError:
        raise ProxyError(400, "the request body's JSON is nested too deeply") from None


def _as_utf8(data: bytes | bytearray) -> bytes | bytearray:
    # Windows tools save JSON with a byte-order mark, and some of them as UTF-16.
    encoding = json.detect_encoding(data)
    if encoding == "utf-8":
        return data
    try:
        return data.decode(encoding).encode()
    except UnicodeError:
        raise ProxyError(400, "the request body is not valid JSON: it is not text") from None
