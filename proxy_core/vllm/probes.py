"""How to learn about a vLLM engine, and what each of its versions can do."""

from typing import Any
from urllib.parse import parse_qsl, urlencode

import msgspec

from proxy_core import api
from proxy_core.api import CHAT, COMPLETIONS, RESPONSES
from proxy_core.api.pooling import Pooling
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.family.probes import ABORT, KEEP, UNKNOWN_VERSION, WAIT, Ability, Ask, numbers_in
from proxy_core.http import paths
from proxy_core.http.decoding import decode_or_none
from proxy_core.vllm.gauges import VllmMetrics
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.requests import CACHE_SALT, RETURN_TOKEN_IDS, prompt_as_ids
from proxy_core.vllm.translation import TRANSLATORS
from proxy_core.vllm.versions import is_at_least, is_older_than

# The minor version since which vLLM has had each of these.
_CHAT_IDS_SINCE = 27
_TRANSLATED_SINCE = _LOWERS_LIMIT_SINCE = 32
_RANK_HEADER_SINCE: dict[Route, int] = {RESPONSES: 33}
_SALT_SINCE: dict[Route, int] = {
    **dict.fromkeys(api.ROUTES.values(), 11),
    **{route: 26 for route in api.ROUTES.values() if isinstance(route, Pooling)},
    api.MESSAGES: 27,
    api.GENERATIVE_SCORING: 32,
    api.EMBED_V2: 36,
}
# Before `mode`, /pause had this instead. From 0.32 on it is ignored.
_OLD_WAIT = "wait_for_inflight_requests"

# Every vocabulary has these ids, and the messages have more tokens than that.
_IDS = [41, 42, 43]
_OTHER_TEXT = {"messages": [{"role": "user", "content": "one two three four"}]}
_NO_STRING = [0]
# It has all that a template may treat in its own way.
_SAMPLE_CHAT = {
    "messages": [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ],
    "tools": [{"type": "function", "function": {"name": "d", "parameters": {"type": "object"}}}],
}


class _Models(msgspec.Struct):
    data: list[dict[str, Any]]


class _Version(msgspec.Struct):
    version: str


class _Paused(msgspec.Struct):
    is_paused: bool


class _Tokenized(msgspec.Struct):
    tokens: list[int]


_MODELS, _VERSION = msgspec.json.Decoder(_Models), msgspec.json.Decoder(_Version)
_PAUSED, _TOKENIZED = msgspec.json.Decoder(_Paused), msgspec.json.Decoder(_Tokenized)


# The proxies copy vLLM's routes, so most paths are the same as theirs.
HEALTH_PATH = paths.HEALTH  # passes even while the engine is asleep or paused
MODELS_PATH = paths.MODELS
VERSION_PATH = paths.VERSION
METRICS_PATH = "/metrics"
IS_PAUSED_PATH = paths.IS_PAUSED
TOKENIZER_INFO = paths.TOKENIZER_INFO, "vLLM needs --enable-tokenizer-info-endpoint"
_DEV_MODE, _PROFILER = "vLLM needs VLLM_SERVER_DEV_MODE=1", "vLLM needs --profiler-config"
_RUNTIME_LORA = "vLLM needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
CONTROLS = {
    **{path: (path, _DEV_MODE) for path in (paths.PAUSE, paths.UNPAUSE, paths.RESET_PREFIX_CACHE)},
    **{path: (path, _PROFILER) for path in (paths.START_PROFILE, paths.STOP_PROFILE)},
    **{path: (path, _RUNTIME_LORA) for path in (paths.LOAD_ADAPTER, paths.UNLOAD_ADAPTER)},
}
CURES = {
    Ability.CHAT_IDS: (
        "start vLLM 0.36 or later with --enable-prompt-token-ids; 0.27 to 0.35 need no flag"
    ),
    Ability.DERENDER: "start one engine with --enable-scale-out",
    Ability.RENDER: "start the prefillers, or at least one engine, with --enable-scale-out",
    Ability.IDS_IN_REPLY: "no flag of vLLM's changes that",
    Ability.CACHED_TOKENS: "start vLLM with --enable-prompt-tokens-details",
    Ability.METRICS: "start vLLM without --disable-log-stats",
    Ability.PULLED_TOKENS: (
        "that takes a vLLM whose /metrics has vllm:prompt_tokens_by_source_total"
    ),
    Ability.PAUSE: "start vLLM with VLLM_SERVER_DEV_MODE=1",
}
CURE_FOR_VERSION = f"use a release of vLLM from 0.{_TRANSLATED_SINCE} on"


def read_models(body: bytes) -> list[dict[str, Any]] | None:
    return said.data if (said := decode_or_none(_MODELS, body)) else None


def read_version(body: bytes) -> str:
    said = decode_or_none(_VERSION, body)
    return said.version[:100] if said and said.version != UNKNOWN_VERSION else ""


def read_metrics(page: bytes) -> VllmMetrics:
    return VllmMetrics(page)


def read_is_paused(body: bytes) -> bool | None:
    return said.is_paused if (said := decode_or_none(_PAUSED, body)) else None


def pause_mode(query: str) -> str:
    fields = dict(parse_qsl(query, keep_blank_values=True))
    waits = fields.get(_OLD_WAIT, "true").lower() not in ("false", "f", "0", "no", "n", "off")
    mode = fields.get("mode", WAIT if waits else ABORT)
    if mode not in (ABORT, WAIT, KEEP):
        raise ProxyError(400, f"mode is {mode!r:.60}, not {WAIT}, {KEEP} or {ABORT}", "mode")
    return mode


def pause_query(query: str) -> str:
    fields = [one for one in parse_qsl(query, keep_blank_values=True) if one[0] != _OLD_WAIT]
    # Without a `mode`, the engines would abort every open request.
    if "mode" not in dict(fields):
        fields.append(("mode", pause_mode(query)))
    return urlencode(fields)


def ignores_rank_header(version: str, route: Route) -> bool:
    return route in _RANK_HEADER_SINCE and is_older_than(version, _RANK_HEADER_SINCE[route])


def head_shows_receipt(version: str, counts_tokens: bool) -> bool:
    # vLLM sends the head as it hands the request to its scheduler. Either fact shows that the
    # engine really is vLLM.
    return bool(version) or counts_tokens


def may_take_chat_ids(version: str) -> bool:
    return _may_have(version, _CHAT_IDS_SINCE)


def can_translate(version: str) -> bool:
    return is_at_least(version, _TRANSLATED_SINCE)


def lowers_limit(version: str) -> bool:
    return is_at_least(version, _LOWERS_LIMIT_SINCE)


def may_keep_salt(version: str, route: Route) -> bool:
    return _may_have(version, _SALT_SINCE[route])


def may_lack_salt(route: Route) -> bool:
    return route is api.MESSAGES


def cure_for_salt(route: Route) -> str:
    return f"use vLLM 0.{_SALT_SINCE[route]} or later"


async def takes_chat_ids(ask: Ask) -> bool | None:
    fields = prompt_as_ids(CHAT, _IDS, CHAT.smallest_request | _OTHER_TEXT)
    reply = await ask(CHAT, fields | {RETURN_TOKEN_IDS: True})
    if reply.head.status != 200:
        return False
    said = READERS[CHAT].whole(reply.body)
    tokens = said.prompt_id_count or CHAT.prompt_tokens(said.usage)
    return tokens == len(_IDS) if tokens else None


async def keeps_salt(ask: Ask, route: Route) -> bool | None:
    """vLLM refuses a field that it knows if that has the wrong type, and drops any other."""
    reply = await ask(route, route.smallest_request | {CACHE_SALT: _NO_STRING})
    if reply.head.status in (400, 422) and CACHE_SALT.encode() in reply.body:
        return True
    if reply.head.status == 200:
        # That shows nothing of an engine that checks no field at all.
        control = await ask(route, route.smallest_request | {"model": _NO_STRING})
        if control.head.status in (400, 422):
            return False
    return None


async def has(ask: Ask, ability: Ability) -> bool:
    if ability is Ability.TOOLS:
        return (await ask(CHAT, CHAT.smallest_request | _SAMPLE_CHAT)).head.status == 200
    if ability is Ability.IDS_IN_REPLY:
        translator = TRANSLATORS[RESPONSES]
        reply = await ask(RESPONSES, {**RESPONSES.smallest_request, **translator.ASKING_FOR_IDS})
        return translator.read_rendering(reply.body) is not None
    route = api.RENDER_MESSAGES if ability is Ability.RENDER else api.DERENDER
    return (await ask(route, {})).head.status not in (403, 404, 405)


async def counts_cached_tokens(ask: Ask) -> bool:
    # Older versions leave a count of 0 out, so the second request must hit the cache.
    for _ in range(2):
        reply = await ask(COMPLETIONS, COMPLETIONS.smallest_request | {"prompt": _IDS * 48})
        if COMPLETIONS.cached_tokens(READERS[COMPLETIONS].whole(reply.body).usage) is not None:
            return True
    return reply.head.status != 200


async def render_sample(ask: Ask) -> list[int]:
    said = decode_or_none(_TOKENIZED, (await ask(api.TOKENIZE, _SAMPLE_CHAT)).body)
    return said.tokens if said else []


def _may_have(version: str, since: int) -> bool:
    """An engine that tells no version may have anything."""
    numbers = numbers_in(version)
    return len(numbers) < 2 or (numbers[0], numbers[1]) >= (0, since)
