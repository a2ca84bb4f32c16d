"""Keeping each tenant's entries in the engines' caches apart from every other's. No I/O.

Both keys that a client can choose are hashed with their owner's name: `cache_salt`, for the prefix
cache, and a media part's `uuid` or hash, for the caches of encoded media. That is done for tenants
that share their caches too, or else one of them could send a private tenant's key.
"""

import functools
import hashlib

import msgspec
import stringzilla

from proxy_core.api import ROUTES
from proxy_core.api.nested import inner
from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL, RAW_FIELDS, RequestBody

_UUID = "uuid"
# The key as it is written, and each of its letters as JSON can escape it.
_SPELLINGS = (b'"uuid"', rb"\u0075", rb"\u0069", rb"\u0064")
# The fields that can hold content parts, on any route.
_WITH_PARTS = frozenset(name for route in ROUTES.values() for name in route.fields_with_parts)
_PARTS = ("content", "output")
# Beside token ids, media come as a bare list of parts, or as features under their hashes.
_BARE_PARTS, _FEATURES, _HASHES = "content_parts", "features", "mm_hashes"
_ITEMS = msgspec.json.Decoder(list[msgspec.Raw])
_MOST_VALUES, _DEEPEST = 2**15, 8
_MOST_BYTES_OF_HASHES = 2**16


def private_fields(body: RequestBody, owner: str, salt_field: str | None) -> dict[str, object]:
    """Return the fields to replace.

    `owner` is "" for the tenants that share their caches. Only a model's routes take a salt.
    """
    put: dict[str, object] = {}
    fields = body.fields
    if salt_field and (given := fields.get(salt_field, NULL)) != NULL:
        put[salt_field] = _key(owner, given)
    elif salt_field and owner:
        put[salt_field] = _usual_salt(owner)
    for name in _WITH_PARTS.intersection(fields):
        text = stringzilla.Str(memoryview(fields[name]))
        if any(map(text.contains, _SPELLINGS)):
            put[name] = _Renamer(owner, name).renamed(fields[name], is_part=False, depth=0)
    if _BARE_PARTS in fields:
        renamer = _Renamer(owner, _BARE_PARTS)
        put[_BARE_PARTS] = renamer.renamed(fields[_BARE_PARTS], is_part=True, depth=0)
    if _FEATURES in fields and _HASHES in (features := inner(body, _FEATURES)).fields:
        hashes = _Renamer(owner, _FEATURES).renamed_hashes(inner(features, _HASHES))
        put[_FEATURES] = msgspec.Raw(features.changed({_HASHES: hashes}).data)
    return put


@functools.cache
def _usual_salt(owner: str) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(_key(owner, NULL)))


def _key(owner: str, given: msgspec.Raw) -> str:
    return hashlib.sha256(b"%b\0%b" % (owner.encode(), given)).hexdigest()


class _Renamer:
    """Walks only through content parts, since a tool call's input may have a `uuid` of its own."""

    def __init__(self, owner: str, field: str) -> None:
        self._owner, self._field, self._values = owner, field, 0

    def renamed(self, value: msgspec.Raw, is_part: bool, depth: int) -> msgspec.Raw:
        """Return the same object if nothing in it has changed."""
        self._values += 1
        if self._values > _MOST_VALUES or depth > _DEEPEST:
            why = f"it has a `uuid`, and over {_MOST_VALUES} parts or {_DEEPEST} levels of them"
            raise ProxyError(400, f"`{self._field}` is too intricate: {why}", self._field)
        try:
            match bytes(memoryview(value)[:1]):
                case b"[":
                    return self._of_list(value, is_part, depth)
                case b"{":
                    return self._of_object(value, is_part, depth)
        except ValueError as error:
            raise ProxyError(400, f"cannot read `{self._field}`: {error}", self._field) from None
        return value

    def renamed_hashes(self, by_modality: RequestBody) -> dict[str, list[str]]:
        lists = by_modality.fields
        if sum(map(len, lists.values())) > _MOST_BYTES_OF_HASHES:
            why = f"is over the limit of {_MOST_BYTES_OF_HASHES} bytes"
            raise ProxyError(400, f"`{_HASHES}` {why}", self._field)
        try:
            return {
                modality: [_key(self._owner, one) for one in _ITEMS.decode(hashes)]
                for modality, hashes in lists.items()
            }
        except (ValueError, RecursionError) as error:
            raise ProxyError(400, f"cannot read `{_HASHES}`: {error}", self._field) from None

    def _of_list(self, value: msgspec.Raw, is_part: bool, depth: int) -> msgspec.Raw:
        before = _ITEMS.decode(value)
        after = [self.renamed(item, is_part, depth + 1) for item in before]
        is_same = all(one is other for one, other in zip(before, after, strict=True))
        return value if is_same else msgspec.Raw(msgspec.json.encode(after))

    def _of_object(self, value: msgspec.Raw, is_part: bool, depth: int) -> msgspec.Raw:
        fields = RAW_FIELDS.decode(value)
        put: dict[str, object] = {}
        for name in filter(fields.__contains__, _PARTS):
            if (inner := self.renamed(fields[name], True, depth + 1)) is not fields[name]:
                put[name] = inner
        if is_part and fields.get(_UUID, NULL) != NULL:
            put[_UUID] = _key(self._owner, fields[_UUID])
        return msgspec.Raw(msgspec.json.encode(fields | put)) if put else value
