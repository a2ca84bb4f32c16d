"""Reading a field that holds either one prompt or a list of them, in bounded time."""

import re

import msgspec

from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL

MOST_PROMPTS = 1024
_TEXT_OR_LIST = (b'"', b"[")
_TOKEN_IDS = re.compile(rb"[\[\s]{1,256}+\d")
# Beyond this many bytes, token ids are taken to be as long as those before.
_COUNTED_BYTES = 2**21
_SLICE = 4096
# Unlike a list, this stops the parser at the first item too many.
_ITEMS = msgspec.json.Decoder(
    msgspec.defstruct(
        "_Items",
        [(f"item{index}", msgspec.Raw, msgspec.Raw()) for index in range(MOST_PROMPTS)],
        array_like=True,
        forbid_unknown_fields=True,
    )
)


def prompts_in(field: msgspec.Raw, starts: tuple[bytes, ...] = _TEXT_OR_LIST) -> list[msgspec.Raw]:
    """Return each prompt's JSON. For a list over the limit, return MOST_PROMPTS + 1 nulls.

    A list holds several prompts only if its first item begins with one of `starts`.
    """
    if field == NULL:
        return []
    if not _is_list_of(field, starts):
        return [field]
    try:
        return list(filter(None, msgspec.structs.astuple(_ITEMS.decode(field))))
    except msgspec.ValidationError:
        return [NULL] * (MOST_PROMPTS + 1)
    except RecursionError:
        # How much nesting fits depends on the depth of our stack, so the first parse may pass.
        raise ProxyError(400, "the request body's JSON is nested too deeply") from None


def count_inputs(field: msgspec.Raw) -> int:
    """Count the prompts of a field in which an object is one too."""
    return len(prompts_in(field, (*_TEXT_OR_LIST, b"{")))


def has_token_ids(field: msgspec.Raw) -> bool:
    return _TOKEN_IDS.match(field) is not None


def count_ids(field: msgspec.Raw) -> int:
    counted = bytes(memoryview(field)[:_COUNTED_BYTES])
    return counted.count(b",") * len(field) // max(1, len(counted)) + 1


def _is_list_of(field: msgspec.Raw, starts: tuple[bytes, ...]) -> bool:
    text = memoryview(field)
    if text[0] == ord("["):
        # A pattern would take several times as long over a long run of white space.
        for start in range(1, len(text), _SLICE):
            if items := bytes(text[start : start + _SLICE]).lstrip():
                return items.startswith(starts)
    return False
