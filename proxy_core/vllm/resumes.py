"""Which requests give the same reply when they are continued from their token ids. No I/O.

A field that is not listed here may depend on where the output began, so its request is not resumed.
docs/failures.md gives the reason for each of the well-known ones.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from proxy_core.api.choices import stop_strings
from proxy_core.api.nested import SAMPLING
from proxy_core.api.route import Route
from proxy_core.family.requests import Grammar, Json
from proxy_core.http.body import FALSE, NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode, decode_or_none
from proxy_core.http.field_values import is_true
from proxy_core.vllm.requests import has_token_ids

TOKEN_IDS, MATCHED_STOP = "token_ids", "stop_reason"
_ANY_VALUE = frozenset(
    [
        # These make the prompt, which is then known by its ids.
        *("prompt", "messages", "add_special_tokens", "add_generation_prompt", "documents"),
        *("continue_final_message", "chat_template", "chat_template_kwargs", "reasoning_effort"),
        # These see one token at a time, or the prompt and the output alike.
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
        *("allowed_token_ids", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
        # It is counted from the last opening delimiter, even if that is in the prompt.
        "thinking_token_budget",
        # These are adjusted for the continuation.
        *("max_tokens", "max_completion_tokens", "min_tokens", "stream_options"),
        "return_token_ids",
        # These are labels, or do not touch the text. `length_penalty` is only for a beam search.
        *("model", "stream", "user", "request_id", "priority", "cache_salt", "metadata", "store"),
        *("service_tier", "prompt_cache_key", "prompt_cache_retention", "safety_identifier"),
        *("session_id", "stream_interval", "length_penalty", "parallel_tool_calls"),
    ]
)
# With these, it depends on where the stream is cut. `grammar_of` says how.
_WITH_PARSERS = frozenset(["tools", "tool_choice", "response_format", "structured_outputs"])
# These depend on where the output began, but not on how the prompt was given.
_WITHOUT_PROMPT_TEXT = {
    *(_ANY_VALUE | _WITH_PARSERS),
    *("seed", "stop", "presence_penalty", "frequency_penalty", "bad_words", "logprobs"),
    *("top_logprobs", "include_stop_str_in_output", "return_tokens_as_token_ids"),
    *("include_reasoning", "spaces_between_special_tokens"),
}
# On a route whose output is token ids, no text has to be joined, and each id has its own logprobs.
_BESIDE_IDS = frozenset(
    ["token_ids", "token_offsets", SAMPLING, "reasoning_ended", "reasoning_parser_kwargs"]
)
_IN_SAMPLING = frozenset(
    [
        *("logprobs", "logprob_token_ids", "flat_logprobs", "detokenize", "output_kind"),
        *("spaces_between_special_tokens", "include_stop_str_in_output", "skip_clone"),
        *("skip_reading_prefix_cache", "output_text_buffer_length"),
    ]
)
# What clients send for a feature that they do not use.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("return_token_offsets", "return_weight_versions"), (False,)),
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("tools", "bad_words"), ([],)),
    **dict.fromkeys(("vllm_xargs", "extra_args"), ({},)),
    "output_mode": ("tokens",),
    "routed_experts_prompt_start": (0,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}
_LONGEST_DEFAULT = _LONGEST_NAME = 64
# About a million tokens. The decoder sends a prompt's ids in one event, which we must hold.
_LARGEST_BODY = 2**22
# A resume may ask the tokenizer once for each character of the longest stop string.
_LONGEST_STOP, _MOST_STOPS = 64, 64


class _Function(msgspec.Struct, gc=False):
    strict: bool | None = None


class _Tool(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Choice(msgspec.Struct):
    delta: Json


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice]


class _Derendered(msgspec.Struct):
    chunk: _Chunk


_TOOLS = msgspec.json.Decoder(list[_Tool] | None)
_DERENDERED = msgspec.json.Decoder(_Derendered)


def is_resumable(route: Route, body: RequestBody) -> bool:
    return is_true(body, "stream") and not why_not_resumable(route, body)


def why_not_resumable(route: Route, body: RequestBody) -> str:
    if not has_token_ids(route):
        return f"{route.path} has no token ids"
    if why := why_too_large(body):
        return why
    names = body.fields.keys() - _ANY_VALUE
    if route.has_parsers:
        names -= _WITH_PARSERS
    if route.streams_ids:
        names -= _BESIDE_IDS
    obstacles = [name for name in names if not _is_harmless(name, body)]
    if route.streams_ids:
        obstacles += _obstacles_in(route.sampling(body))
    if not obstacles:
        return ""
    return f"it sets `{min(obstacles)[:_LONGEST_NAME]}`"


def why_too_large(body: RequestBody) -> str:
    return f"its body is over {_LARGEST_BODY} bytes" if body.size > _LARGEST_BODY else ""


def needs_prompt_text(body: RequestBody) -> bool:
    return not all(_is_default(name, body) for name in body.fields.keys() - _WITHOUT_PROMPT_TEXT)


def grammar_of(body: RequestBody) -> Grammar:
    if not all(_is_default(name, body) for name in _WITH_PARSERS - {"tools"}):
        return Grammar.ALL_BUT_REASONING
    try:
        tools = decode(_TOOLS, body.raw("tools")) or ()
    except ValueError:
        return Grammar.CALLS
    is_strict = any(tool.function and tool.function.strict for tool in tools)
    is_limited_to_one = tools and body.raw("parallel_tool_calls") == FALSE
    return Grammar.CALLS if is_strict or is_limited_to_one else Grammar.NOTHING


def derender_fields(
    chat: msgspec.Raw,
    prompt: msgspec.Raw,
    earlier: Sequence[list[int]],
    call_ids: Sequence[str],
    ids: list[int],
    finish_reason: str | None,
) -> Json:
    state = {
        "output_token_ids": [one for chunk in earlier for one in chunk],
        "output_chunk_lens": list(map(len, earlier)),
        "role_sent": True,
        "tools_streamed": bool(call_ids),
        "last_tool_call_ids": call_ids,
    }
    choice = {"index": 0, "token_ids": ids, "finish_reason": finish_reason}
    return {
        "stream": True,
        "chat_request": chat,
        "prompt_token_ids": prompt,
        "stream_state": state,
        "generate_chunk": {"request_id": "resume", "choices": [choice]},
    }


def derendered_delta(answer: bytes) -> Json:
    [choice] = decode(_DERENDERED, answer).chunk.choices
    delta: Json = _without_nulls(choice.delta)
    return {key: value for key, value in delta.items() if value}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _obstacles_in(sampling: RequestBody) -> list[str]:
    names = sampling.fields.keys() - _ANY_VALUE - _IN_SAMPLING
    obstacles = [name for name in names if not _is_harmless(name, sampling)]
    # Without the text, we could not see a stop string that spans the cut.
    has_stops = "stop" in names and "stop" not in obstacles and stop_strings(sampling)
    return [*obstacles, "stop"] if has_stops else obstacles


def _is_harmless(name: str, body: RequestBody) -> bool:
    if body.raw(name) == NULL:
        return True
    if name == "stop":
        return _has_short_stops(body)
    if name == "seed":
        # A new engine would start the random sequence again. Greedy sampling does not use it.
        return _small_value(body.raw("temperature")) == 0
    if name == "logprobs":
        # On completions, 0 asks for them.
        return _small_value(body.raw(name)) is False
    return _is_default(name, body)


def _has_short_stops(body: RequestBody) -> bool:
    # JSON can take twelve bytes for a character.
    if len(body.raw("stop")) > 12 * _LONGEST_STOP * _MOST_STOPS:
        return False
    try:
        stops = stop_strings(body)
    except ValueError:
        return False
    return len(stops) <= _MOST_STOPS and all(0 < len(stop) <= _LONGEST_STOP for stop in stops)


def _is_default(name: str, body: RequestBody) -> bool:
    raw = body.raw(name)
    return raw == NULL or _small_value(raw) in _DEFAULTS.get(name, ())


def _small_value(raw: msgspec.Raw) -> object:
    return decode_or_none(ANY_JSON, raw) if len(raw) <= _LONGEST_DEFAULT else None
