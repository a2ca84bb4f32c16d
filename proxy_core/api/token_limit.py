"""The most tokens that a request can generate."""

import math

from proxy_core.api import CHAT, COMPLETIONS, RESPONSES
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import is_true, whole_number

# The first that is set counts.
_FIELDS = {CHAT: ("max_completion_tokens", "max_tokens"), RESPONSES: ("max_output_tokens",)}
_COMPLETIONS_DEFAULT = 16
_BEYOND_ANY_CONTEXT = 2**32


def stated_limit(path: str, body: RequestBody) -> tuple[str, int] | None:
    """The field that limits each sequence, and its value. Raises ValueError if it is no number."""
    for name in _FIELDS.get(path, ("max_tokens",)):
        if (limit := whole_number(body, name)) is not None:
            return name, limit
    return ("max_tokens", _COMPLETIONS_DEFAULT) if path == COMPLETIONS else None


def token_limit(path: str, body: RequestBody) -> float:
    """For each sequence. Infinite if the request does not say, or not as an engine would accept."""
    try:
        stated = stated_limit(path, body)
    except ValueError:
        return math.inf
    return stated[1] if stated and 0 < stated[1] < _BEYOND_ANY_CONTEXT else math.inf


def unseen_tokens(path: str, body: RequestBody) -> float:
    """The most that an engine can generate for the request without our seeing any."""
    return 0 if is_true(body, "stream") else token_limit(path, body)
