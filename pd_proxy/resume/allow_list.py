"""Which requests give the same reply when they are continued from their token ids. No I/O.

A field that is not listed here may depend on where the output began, so its request is not resumed.
docs/failures.md gives the reason for each of the well-known ones.
"""

import msgspec

from proxy_core.api.route import Route
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.field_values import is_true

_ANY_VALUE = frozenset(
    [
        # These make the prompt, which is then known by its ids.
        *("prompt", "messages", "add_special_tokens", "add_generation_prompt", "documents"),
        *("continue_final_message", "chat_template", "chat_template_kwargs", "reasoning_effort"),
        # These see one token at a time, or the prompt and the output alike.
        *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias"),
        *("allowed_token_ids", "stop_token_ids", "ignore_eos", "skip_special_tokens"),
        # These are adjusted for the continuation.
        *(
            "max_tokens",
            "max_completion_tokens",
            "min_tokens",
            "stream_options",
            "return_token_ids",
        ),
        # These do not touch the text.
        *("model", "stream", "user", "request_id", "priority", "cache_salt", "metadata", "store"),
        *("service_tier", "parallel_tool_calls", "prompt_cache_key", "safety_identifier"),
    ]
)
# What clients send for a feature that they do not use.
_UNUSED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("n", "best_of"), (1,)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "top_logprobs"), (0,)),
    **dict.fromkeys(("echo", "use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("stop", "tools", "bad_words"), ([],)),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}
_LONGEST_UNUSED_VALUE = 64
# About a million tokens. The decoder sends a prompt's ids in one event, which we must hold.
_LARGEST_BODY = 2**22


def is_resumable(route: Route, body: RequestBody) -> bool:
    if not route.token_shape or not is_true(body, "stream") or body.size > _LARGEST_BODY:
        return False
    fields = body.fields
    return all(_is_harmless(name, fields[name], body) for name in fields.keys() - _ANY_VALUE)


def _is_harmless(name: str, raw: msgspec.Raw, body: RequestBody) -> bool:
    if raw == NULL:
        return True
    if name == "seed":
        # A new engine would start the random sequence again. Greedy sampling does not use it.
        return _small_value(body.raw("temperature")) == 0
    if name == "logprobs":
        # On completions, 0 asks for them.
        return _small_value(raw) is False
    return _small_value(raw) in _UNUSED.get(name, ())


def _small_value(raw: msgspec.Raw) -> object:
    try:
        return msgspec.json.decode(raw) if len(raw) <= _LONGEST_UNUSED_VALUE else None
    except ValueError:
        return None
