"""Refusing what only a decoder would refuse, before a prefill is spent on it. No I/O.

A prefill leg replaces these fields, so a prefiller never sees what is wrong with them.
"""

import re
from collections.abc import Callable

from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.api.token_limit import stated_limit
from proxy_core.errors import ProxyError
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.field_values import is_true, whole_number

_FILLED_OBJECT = re.compile(rb'\{\s*"')
# No model's context is shorter, so most requests need no look at the engines.
_SHORTEST_CONTEXT = 32


def check_for_decoder(path: str, body: RequestBody, max_model_len: Callable[[], float]) -> None:
    """Raises a 400. `max_model_len` gives the longest context of any decoder."""
    if path not in (COMPLETIONS, CHAT):
        return
    if body.raw("stream") in (NULL, FALSE) and _FILLED_OBJECT.match(body.raw("stream_options")):
        message = "Stream options can only be defined when `stream=True`."
        raise ProxyError(400, message, "stream_options")
    try:
        stated, least = stated_limit(path, body), whole_number(body, "min_tokens")
    except ValueError:
        return  # vLLM reads a few more spellings than we do
    if stated is None:
        return
    name, limit = stated
    # With `echo`, 0 asks for the prompt alone.
    if limit < 1 - is_true(body, "echo"):
        raise ProxyError(400, f"{name} must be at least 1, got {limit}.", name)
    if least and least > limit:
        message = f"min_tokens must be less than or equal to {name}={limit}, got {least}."
        raise ProxyError(400, message, "min_tokens")
    if limit > _SHORTEST_CONTEXT and limit > (most := max_model_len()):
        raise ProxyError(400, f"{name}={limit} cannot be greater than max_model_len={most}.", name)
