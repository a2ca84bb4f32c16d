"""Reading a field that holds either one prompt or a list of them, in bounded time."""

import msgspec

from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL

MOST_PROMPTS = 1024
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


def prompts_in(field: msgspec.Raw) -> list[msgspec.Raw]:
    """Return each prompt's JSON. For a list over the limit, return MOST_PROMPTS + 1 nulls."""
    if field == NULL:
        return []
    if not _is_list_of_prompts(field):
        return [field]
    try:
        return list(filter(None, msgspec.structs.astuple(_ITEMS.decode(field))))
    except msgspec.ValidationError:
        return [NULL] * (MOST_PROMPTS + 1)
    except RecursionError:
        # How much nesting fits depends on the depth of our stack, so the first parse may pass.
        raise ProxyError(400, "the request body's JSON is nested too deeply") from None


def _is_list_of_prompts(field: msgspec.Raw) -> bool:
    """A list that starts with a number is one prompt, in token ids."""
    text = memoryview(field)
    if text[0] == ord("["):
        # A pattern would take several times as long over a long run of white space.
        for start in range(1, len(text), _SLICE):
            if items := bytes(text[start : start + _SLICE]).lstrip():
                return items.startswith((b'"', b"["))
    return False
