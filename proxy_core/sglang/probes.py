"""How to learn about an SGLang engine. It tells its settings, so we need few questions."""

from typing import Annotated

import msgspec

from proxy_core.api.route import Route
from proxy_core.family.gauges import Metrics
from proxy_core.family.pause_query import ABORT, KEEP, clears_cache, pause_mode
from proxy_core.family.probes import Ability, Ask, numbers_in
from proxy_core.family.requests import Json
from proxy_core.family.traits import UNKNOWN, WHOLE, Traits
from proxy_core.http import paths
from proxy_core.http.decoding import decode_or_none
from proxy_core.sglang.loads import Loads

# These look for one pair of delimiters, and begin in reasoning whenever the model is to reason.
# So a new one can pick up a reply. Others keep state that only the reply's start gives them.
_PLAIN_PARSERS = frozenset(
    [
        *(None, "deepseek-r1", "deepseek-v3", "deepseek-v4", "deepseek-v41", "dots", "glm45"),
        *("interns1", "kimi_k2", "mimo", "minimax", "nanbeige", "nemotron_3", "qwen3"),
        *("qwen3-thinking", "step3", "step3p5"),
    ]
)
# These constrain a reply by a grammar although no request has asked for one.
_CONSTRAINING_PARSERS = ("glm47", "flint", "ling3", "iquest_q1", "inkling", "kimi_k3", "ergo")


class _Settings(msgspec.Struct):
    version: str
    model_path: str = ""
    disaggregation_mode: str | None = None
    disaggregation_bootstrap_port: Annotated[int, msgspec.Meta(ge=0, le=65535)] | None = None
    disable_radix_cache: bool = False
    disaggregation_decode_enable_radix_cache: bool = False
    enable_priority_scheduling: bool = False
    schedule_low_priority_values_first: bool = False
    enable_cache_report: bool = False
    incremental_streaming_output: bool = False
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None
    enable_strict_thinking: bool = False
    chat_template: str | None = None

    @property
    def can_continue_chats(self) -> bool:
        # A chat that is given as ids loses the stop strings of a built-in template.
        has_own_stops = self.chat_template and not self.chat_template.endswith(".jinja")
        constrains = self.enable_strict_thinking or self.tool_call_parser in _CONSTRAINING_PARSERS
        return self.reasoning_parser in _PLAIN_PARSERS and not (has_own_stops or constrains)


class _Detokenized(msgspec.Struct):
    text: str


_SETTINGS, _DETOKENIZED = msgspec.json.Decoder(_Settings), msgspec.json.Decoder(_Detokenized)

OWNER = "sglang"
# Its /health runs a token, and marks a paused engine as broken.
HEALTH_PATH = paths.READY
TRAITS_PATH, ARE_TRAITS_DEAR = "/server_info", True
METRICS_PATH, COUNTS_RANKS = "/v1/loads?include=core,disagg", True
IS_PAUSED_PATH: str | None = None
CAN_PAUSE_WHEN_IDLE = False
REPLACES_ADAPTERS = False
TOKENIZER_INFO = "", "SGLang has none"
_ADMIN_KEY = "SGLang needs an --admin-api-key that equals this proxy's --engine-api-key"
CONTROLS = {
    paths.PAUSE: ("/pause_generation", _ADMIN_KEY),
    paths.UNPAUSE: ("/continue_generation", _ADMIN_KEY),
    paths.RESET_PREFIX_CACHE: ("/flush_cache", _ADMIN_KEY),
    paths.START_PROFILE: ("/start_profile", _ADMIN_KEY),
    paths.STOP_PROFILE: ("/stop_profile", _ADMIN_KEY),
    paths.LOAD_ADAPTER: ("/load_lora_adapter", _ADMIN_KEY),
    paths.UNLOAD_ADAPTER: ("/unload_lora_adapter", _ADMIN_KEY),
}
CURE_FOR_VERSION = "use SGLang 1.0 or later"
NEEDED_FOR_HAND_OFF = "the decoder can reach the prefiller's bootstrap port; see its ,kv="
CURES = {
    Ability.CHAT_IDS: f"{CURE_FOR_VERSION}, with parsers and a template that docs/sglang.md allows",
    Ability.CACHED_TOKENS: "start SGLang with --enable-cache-report",
    Ability.PULLED_TOKENS: "that takes an SGLang whose /server_info we can read",
    Ability.METRICS: "use an SGLang that has /v1/loads",
}


def read_traits(body: bytes) -> Traits:
    if not (said := decode_or_none(_SETTINGS, body)):
        return UNKNOWN
    role = said.disaggregation_mode if said.disaggregation_mode in ("prefill", "decode") else WHOLE
    has_cache = role != "decode" or said.disaggregation_decode_enable_radix_cache
    sign = 1 if said.schedule_low_priority_values_first else -1
    has = {
        Ability.CACHED_TOKENS: said.enable_cache_report,
        Ability.CHAT_IDS: said.can_continue_chats,
    }
    return Traits(
        version=said.version[:100],
        root=said.model_path,
        role=role,
        bootstrap_port=said.disaggregation_bootstrap_port or 0,
        caches_prefixes=has_cache and not said.disable_radix_cache,
        priority_sign=sign if said.enable_priority_scheduling else 0,
        streams_deltas=said.incremental_streaming_output,
        lacks=frozenset(ability.name for ability, has_it in has.items() if not has_it),
    )


def read_metrics(page: bytes) -> Metrics:
    return Loads(page)


def read_is_paused(body: bytes) -> bool | None:
    return None


def calls_for(order: str, query: str, traits: Traits) -> list[tuple[str, bytes | None]]:
    path, _ = CONTROLS[order]
    if order != paths.PAUSE:
        return [(path, b"{}" if order == paths.UNPAUSE else None)]
    mode, clears = pause_mode(query), clears_cache(query)
    # After `retract`, open requests compute their KV again. A decoder would have its prefiller do
    # that in the same room, and without the request's adapter.
    if mode == KEEP and not (clears and traits.role == WHOLE):
        return [(path, b'{"mode":"in_place"}')]
    pause = path, b'{"mode":"abort"}' if mode == ABORT else b'{"mode":"retract"}'
    return [pause, *calls_for(paths.RESET_PREFIX_CACHE, "", traits)] if clears else [pause]


def asking_for_text(ids: list[int]) -> Json:
    return {"tokens": ids, "skip_special_tokens": False}


def read_text(detokenized: bytes) -> str | None:
    return said.text if (said := decode_or_none(_DETOKENIZED, detokenized)) else None


def ignores_rank_header(version: str, route: Route) -> bool:
    return False


def head_shows_receipt(version: str, counts_tokens: bool) -> bool:
    return True  # it sends the head only with the first token


def may_take_chat_ids(version: str) -> bool:
    return _is_new(version)


def can_translate(version: str) -> bool:
    return False


def lowers_limit(version: str) -> bool:
    return False


def may_keep_salt(version: str, route: Route) -> bool:
    return route.generates and _is_new(version)


def may_lack_salt(route: Route) -> bool:
    return False


def cure_for_salt(route: Route) -> str:
    return CURE_FOR_VERSION if route.generates else "start SGLang with --disable-radix-cache"


async def takes_chat_ids(ask: Ask) -> bool | None:
    return None  # its version and its settings tell


async def has(ask: Ask, ability: Ability) -> bool:
    return False


def _is_new(version: str) -> bool:
    return numbers_in(version) >= [1]
