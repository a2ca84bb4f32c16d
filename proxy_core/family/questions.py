"""The questions that engines of every family answer alike. None means that it shows nothing."""

import msgspec

from proxy_core.api import COMPLETIONS, TOKENIZE
from proxy_core.api.reader import Reader
from proxy_core.api.route import Route
from proxy_core.family.probes import Ask
from proxy_core.family.requests import CACHE_SALT
from proxy_core.http.decoding import decode_or_none

ANY_IDS = [41, 42, 43]  # every vocabulary has these
_NO_STRING = [0]
# It has all that a template may treat in its own way.
SAMPLE_CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "d", "parameters": {"type": "object"}}}],
}


class _Tokenized(msgspec.Struct):
    tokens: list[int]


_TOKENIZED = msgspec.json.Decoder(_Tokenized)
_READER = Reader(COMPLETIONS)


async def keeps_salt(ask: Ask, route: Route) -> bool | None:
    """An engine refuses a field that it knows if that has the wrong type, and drops others."""
    reply = await ask(route, route.smallest_request | {CACHE_SALT: _NO_STRING})
    if reply.head.status in (400, 422) and CACHE_SALT.encode() in reply.body:
        return True
    if reply.head.status == 200:
        # That shows nothing of an engine that checks no field at all.
        control = await ask(route, route.smallest_request | {"model": _NO_STRING})
        if control.head.status in (400, 422):
            return False
    return None


async def counts_cached_tokens(ask: Ask) -> bool:
    # Older versions leave a count of 0 out, so the second request must hit the cache.
    for _ in range(2):
        reply = await ask(COMPLETIONS, COMPLETIONS.smallest_request | {"prompt": ANY_IDS * 48})
        if COMPLETIONS.cached_tokens(_READER.whole(reply.body).usage) is not None:
            return True
    return reply.head.status != 200


async def render_sample(ask: Ask) -> list[int]:
    """Return the prompt that the engine makes of one fixed chat, or [] if it does not say."""
    said = decode_or_none(_TOKENIZED, (await ask(TOKENIZE, SAMPLE_CHAT)).body)
    return said.tokens if said else []
