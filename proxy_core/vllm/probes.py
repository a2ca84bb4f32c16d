"""How to learn about a vLLM engine, and what each of its versions can do."""

import msgspec

from proxy_core import api
from proxy_core.api import CHAT, RESPONSES
from proxy_core.api.pooling import Pooling
from proxy_core.api.route import Route
from proxy_core.family.probes import UNKNOWN_VERSION, Ability, Ask, numbers_in
from proxy_core.family.questions import ANY_IDS, SAMPLE_CHAT
from proxy_core.family.requests import RETURN_TOKEN_IDS, Json
from proxy_core.family.traits import Traits
from proxy_core.http import paths
from proxy_core.http.decoding import decode_or_none
from proxy_core.vllm.gauges import VllmMetrics
from proxy_core.vllm.readers import READERS
from proxy_core.vllm.requests import prompt_as_ids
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

# These messages have more tokens than the ids that we send with them.
_OTHER_TEXT = {"messages": [{"role": "user", "content": "one two three four"}]}


class _Version(msgspec.Struct):
    version: str


class _Paused(msgspec.Struct):
    is_paused: bool


class _Detokenized(msgspec.Struct):
    prompt: str


_VERSION, _PAUSED = msgspec.json.Decoder(_Version), msgspec.json.Decoder(_Paused)
_DETOKENIZED = msgspec.json.Decoder(_Detokenized)


OWNER = "vllm"
ARE_TRAITS_DEAR = COUNTS_RANKS = False
CAN_PAUSE_WHEN_IDLE = REPLACES_ADAPTERS = True
# The proxies copy vLLM's routes, so most paths are the same as theirs.
HEALTH_PATH = paths.HEALTH  # passes even while the engine is asleep or paused
TRAITS_PATH = paths.VERSION
METRICS_PATH = "/metrics"
IS_PAUSED_PATH: str | None = paths.IS_PAUSED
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
NEEDED_FOR_HAND_OFF = "--connector matches both engines' --kv-transfer-config"
CURE_FOR_VERSION = f"use a release of vLLM from 0.{_TRANSLATED_SINCE} on"


def read_traits(body: bytes) -> Traits:
    said = decode_or_none(_VERSION, body)
    return Traits(said.version[:100] if said and said.version != UNKNOWN_VERSION else "")


def calls_for(order: str, query: str, traits: Traits) -> list[tuple[str, bytes | None]]:
    return [(paths.with_query(CONTROLS[order][0], query), None)]


def asking_for_text(ids: list[int]) -> Json:
    return {"tokens": ids}


def read_text(detokenized: bytes) -> str | None:
    return said.prompt if (said := decode_or_none(_DETOKENIZED, detokenized)) else None


def read_metrics(page: bytes) -> VllmMetrics:
    return VllmMetrics(page)


def read_is_paused(body: bytes) -> bool | None:
    return said.is_paused if (said := decode_or_none(_PAUSED, body)) else None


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
    fields = prompt_as_ids(CHAT, ANY_IDS, CHAT.smallest_request | _OTHER_TEXT)
    reply = await ask(CHAT, fields | {RETURN_TOKEN_IDS: True})
    if reply.head.status != 200:
        return False
    said = READERS[CHAT].whole(reply.body)
    tokens = said.prompt_id_count or CHAT.prompt_tokens(said.usage)
    return tokens == len(ANY_IDS) if tokens else None


async def has(ask: Ask, ability: Ability) -> bool:
    if ability is Ability.TOOLS:
        return (await ask(CHAT, CHAT.smallest_request | SAMPLE_CHAT)).head.status == 200
    if ability is Ability.IDS_IN_REPLY:
        translator = TRANSLATORS[RESPONSES]
        reply = await ask(RESPONSES, {**RESPONSES.smallest_request, **translator.ASKING_FOR_IDS})
        return translator.read_rendering(reply.body) is not None
    route = api.RENDER_MESSAGES if ability is Ability.RENDER else api.DERENDER
    return (await ask(route, {})).head.status not in (403, 404, 405)


def _may_have(version: str, since: int) -> bool:
    """An engine that tells no version may have anything."""
    numbers = numbers_in(version)
    return len(numbers) < 2 or (numbers[0], numbers[1]) >= (0, since)
