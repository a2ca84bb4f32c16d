"""The most tokens that a request can generate."""

import math

import msgspec

from proxy_core.api import CHAT, COMPLETIONS, RESPONSES
from proxy_core.body import TRUE, RequestBody

# The first that is set counts.
_FIELDS = {CHAT: ("max_completion_tokens", "max_tokens"), RESPONSES: ("max_output_tokens",)}
_COMPLETIONS_DEFAULT = 16
_LIMIT = msgspec.json.Decoder(int | None)
_BEYOND_ANY_CONTEXT = 2**32


def token_limit(path: str, body: RequestBody) -> float:
    """For each sequence. Infinite if the request does not say, or not as an engine would accept."""
    if path == COMPLETIONS and "max_tokens" not in body.fields:
        return _COMPLETIONS_DEFAULT
    for name in _FIELDS.get(path, ("max_tokens",)):
        try:
            limit = _LIMIT.decode(body.raw(name))
        except ValueError:
            break
        if limit is not None:
            return limit if 0 < limit < _BEYOND_ANY_CONTEXT else math.inf
    return math.inf


def unseen_tokens(path: str, body: RequestBody) -> float:
    """The most that an engine can generate for the request without our seeing any."""
    return 0 if body.raw("stream") == TRUE else token_limit(path, body)
