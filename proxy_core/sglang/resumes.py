"""The fields of SGLang's own with which a request can be continued. No I/O."""

from collections.abc import Mapping

import msgspec

from proxy_core.api import CHAT, NATIVE
from proxy_core.api.nested import inner
from proxy_core.api.notes import Kind
from proxy_core.api.route import Route
from proxy_core.family.requests import RETURN_TOKEN_IDS, Json
from proxy_core.family.resumes import ANY_VALUE, DEFAULTS, ResumeRules
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import is_true
from proxy_core.sglang.requests import has_token_ids

_ASKING_FOR_LAST_IDS = {"return_input_ids_in_sglext": True, "return_output_ids_in_sglext": True}
_DEFAULTS: dict[str, tuple[object, ...]] = {
    **DEFAULTS,
    # Unlike vLLM's, it sees only the output.
    "repetition_penalty": (1,),
    **dict.fromkeys(("no_stop_trim", "continue_final_message", "return_hidden_states"), (False,)),
    **dict.fromkeys(("separate_reasoning", "stream_reasoning"), (True,)),
    "logprob_start_len": (-1,),
    **dict.fromkeys(
        ("return_routed_experts", "return_sampling_mask", "require_reasoning"), (False,)
    ),
}
# On /generate: in the body, and in its `sampling_params`.
_NATIVE = frozenset(
    [
        *("text", "sampling_params", "return_prompt_token_ids", "log_metrics", "no_logs"),
        *("return_logprob", "top_logprobs_num", "token_ids_logprob", "return_text_in_logprobs"),
    ]
)
_NATIVE_SAMPLING = frozenset(
    [
        *("max_new_tokens", "min_new_tokens", "stream_interval"),
        *("no_stop_trim", "spaces_between_special_tokens"),
    ]
)


class _Rules(ResumeRules):
    MATCHED_STOP = "matched_stop"
    HIDES_TEXT_FOR_STOPS, SHOWS_PART_OF_TOKEN = False, True
    any_value = ANY_VALUE | {"extra_key", "custom_labels", "input_ids"}
    defaults = _DEFAULTS

    def asking_for_ids(self, route: Route) -> Mapping[str, object]:
        if route is NATIVE:
            return {}
        return _ASKING_FOR_LAST_IDS if route is CHAT else super().asking_for_ids(route)

    def ids_come_last(self, route: Route) -> bool:
        return route is CHAT

    def fields_to_go_on(self, route: Route, body: RequestBody, state: Kind) -> Json:
        if route is CHAT and state is Kind.REASONING:
            # The first event's count then shows whether the new leg has begun in reasoning.
            options = inner(body, "stream_options").changed({"continuous_usage_stats": True})
            return {"stream_options": msgspec.Raw(options.data)}
        # Its reasoning parser ignores the prompt, and would take the rest for reasoning.
        return {"separate_reasoning": False} if route is CHAT and state >= Kind.CONTENT else {}

    def _obstacles(self, route: Route, body: RequestBody) -> list[str]:
        if route is NATIVE:
            return self._harmful(body, _NATIVE) + self._harmful(
                route.sampling(body), _NATIVE_SAMPLING
            )
        is_refused = route is CHAT and is_true(body, RETURN_TOKEN_IDS)
        return [RETURN_TOKEN_IDS] if is_refused else super()._obstacles(route, body)


RESUMES = _Rules(has_token_ids)
