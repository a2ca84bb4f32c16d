"""The fields of vLLM's own with which a request can be continued, and derendering. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from proxy_core.api.choices import stop_strings
from proxy_core.api.nested import SAMPLING
from proxy_core.api.route import Route
from proxy_core.family.requests import Json
from proxy_core.family.resumes import ANY_VALUE, DEFAULTS, WITH_PARSERS, ResumeRules
from proxy_core.http.body import RequestBody
from proxy_core.http.decoding import decode
from proxy_core.vllm.requests import has_token_ids

_ANY_VALUE = ANY_VALUE | {
    # These make the prompt.
    *("add_special_tokens", "add_generation_prompt", "documents", "continue_final_message"),
    "chat_template",
    # These see one token at a time, or the prompt and the output alike.
    *("repetition_penalty", "allowed_token_ids"),
    # It is counted from the last opening delimiter, even if that is in the prompt.
    "thinking_token_budget",
    # These do not touch the text. `length_penalty` is only for a beam search.
    *("request_id", "session_id", "stream_interval", "length_penalty"),
}
_WITH_PARSERS = WITH_PARSERS | {"structured_outputs"}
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
_DEFAULTS: dict[str, tuple[object, ...]] = {
    **DEFAULTS,
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "return_prompt_text"), (False,)),
    **dict.fromkeys(("return_token_offsets", "return_weight_versions"), (False,)),
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens"), (True,)),
    **dict.fromkeys(("vllm_xargs", "extra_args"), ({},)),
    "bad_words": ([],),
    "output_mode": ("tokens",),
    "routed_experts_prompt_start": (0,),
}


class _Choice(msgspec.Struct):
    delta: Json


class _Chunk(msgspec.Struct):
    choices: tuple[_Choice]


class _Derendered(msgspec.Struct):
    chunk: _Chunk


_DERENDERED = msgspec.json.Decoder(_Derendered)


class _Rules(ResumeRules):
    MATCHED_STOP = "stop_reason"
    HIDES_TEXT_FOR_STOPS, SHOWS_PART_OF_TOKEN = True, False
    any_value, with_parsers, defaults = _ANY_VALUE, _WITH_PARSERS, _DEFAULTS

    def needs_prompt_text(self, body: RequestBody) -> bool:
        names = body.fields.keys() - _WITHOUT_PROMPT_TEXT
        return not all(self._is_default(name, body) for name in names)

    def derender_fields(
        self,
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

    def derendered_delta(self, answer: bytes) -> Json:
        [choice] = decode(_DERENDERED, answer).chunk.choices
        delta: Json = _without_nulls(choice.delta)
        return {key: value for key, value in delta.items() if value}

    def _obstacles(self, route: Route, body: RequestBody) -> list[str]:
        if not route.streams_ids:
            return super()._obstacles(route, body)
        sampling = route.sampling(body)
        obstacles = self._harmful(body, _BESIDE_IDS) + self._harmful(sampling, _IN_SAMPLING)
        # Without the text, we could not see a stop string that spans the cut.
        has_stops = "stop" not in obstacles and stop_strings(sampling)
        return [*obstacles, "stop"] if has_stops else obstacles


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


RESUMES = _Rules(has_token_ids)
