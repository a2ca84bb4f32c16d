"""A request's JSON body. Top-level fields stay raw, so no value is ever rebuilt or reformatted."""

import codecs
import functools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import msgspec

from proxy_core.errors import ProxyError
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.fields import Fields, read_fields
from proxy_core.http.messages import Parts

T = TypeVar("T")

NULL, FALSE = msgspec.Raw(b"null"), msgspec.Raw(b"false")
RAW_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TEXT = msgspec.json.Decoder(str)
# An edit copies values up to this many bytes in all. Beyond that it copies only very short values.
_WORTH_COPYING = 16 * 1024
_ALWAYS_COPIED = 64
# Converting a body takes several times its size in memory, and stops every stream meanwhile.
_LARGEST_UTF16 = 16 * 2**20


class RequestBody:
    """A JSON object whose fields can be read or replaced without decoding the other fields."""

    def __init__(self, data: bytes | bytearray, fields: Fields | None = None) -> None:
        """Wrap bytes that are known to be a JSON object in UTF-8."""
        self._data = data  # empty in a body that `changed` made
        self.size = len(data)  # in a body that `changed` made, without any escapes in its names
        if fields is not None:
            self.fields = fields
        self._readings: dict[object, tuple[msgspec.Raw, object]] = {}

    @classmethod
    def parse(cls, data: bytes | bytearray, forwarded: bool = False) -> "RequestBody":
        """Check a body from a client, or one `forwarded` by a PD proxy. Raises a 400 if bad."""
        # Windows tools save JSON with a byte-order mark, and some of them as UTF-16.
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = _as_utf8(data, encoding)
        if not data or data.isspace():
            raise ProxyError(400, "the request body is empty; send a JSON object")
        return cls(data, read_fields(data, forwarded))

    @property
    def data(self) -> bytes | bytearray:
        """The body's bytes. This copies a body that `changed` made; `size` and `whole` do not."""
        return self._data or b"".join(self.whole())

    @functools.cached_property
    def fields(self) -> Mapping[str, msgspec.Raw]:
        return read_fields(self._data, forwarded=True)

    def raw(self, name: str) -> msgspec.Raw:
        """A field's JSON text, uncopied. A missing field reads as null."""
        return self.fields.get(name, NULL)

    def read(self, name: str, reader: Callable[[msgspec.Raw], T]) -> T:
        """Apply `reader` to a field. The result is cached for all bodies that share the value."""
        raw, known = self.raw(name), self._readings.get((name, reader))
        if known is None or known[0] is not raw:
            known = self._readings[name, reader] = raw, reader(raw)
        return cast(T, known[1])

    @property
    def model(self) -> str:
        """The model that the request names, or "" if it names none that an engine would accept."""
        return decode_or_none(_TEXT, self.raw("model")) or ""

    def whole(self) -> Parts:
        return [self._data] if self._data else self.edited({})

    def edited(self, put: Mapping[str, Any], drop: Collection[str] = ()) -> Parts:
        """The body with some fields set or removed. A large value is referred to, not copied."""
        fields = {**self.fields, **put}
        for name in drop:
            fields.pop(name, None)
        if self.size <= _WORTH_COPYING:
            return [msgspec.json.encode(fields)]
        parts: Parts = []
        text, comma, room = bytearray(b"{"), b"", _WORTH_COPYING
        for name, value in fields.items():
            text += comma + msgspec.json.encode(name) + b":"
            comma = b","
            if not isinstance(value, msgspec.Raw):
                text += msgspec.json.encode(value)
            elif (size := len(value)) <= room or size <= _ALWAYS_COPIED:
                text += value
                room -= size
            else:
                parts += (text, memoryview(value))
                text = bytearray()
        return [*parts, text + b"}"]

    def changed(self, put: Mapping[str, Any], drop: Collection[str] = ()) -> "RequestBody":
        """Like `edited`, but return a new body, which shares the unchanged values' bytes."""
        body = RequestBody(b"", fields := {**self.fields})
        for name, value in put.items():
            is_raw = type(value) is msgspec.Raw
            fields[name] = value if is_raw else msgspec.Raw(msgspec.json.encode(value))
        for name in drop:
            fields.pop(name, None)
        # Each field has two quotes, a colon, and a comma or the last brace.
        body.size = sum(map(len, fields.values())) + len("".join(fields)) + 4 * len(fields) + 1
        body._readings = self._readings
        return body


def _as_utf8(data: bytes | bytearray, encoding: str) -> bytes | bytearray:
    if encoding == "utf-8-sig":
        return data.removeprefix(codecs.BOM_UTF8)
    if len(data) > _LARGEST_UTF16:
        limit = f"the limit of {_LARGEST_UTF16} bytes for one that is not in UTF-8"
        raise ProxyError(413, f"the request body is over {limit}")
    try:
        return data.decode(encoding).encode()
    except UnicodeError:
        raise ProxyError(400, "the request body is not valid JSON: it is not text") from None
