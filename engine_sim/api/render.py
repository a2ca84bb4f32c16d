"""The reply of /v1/messages/render: a Messages request as the engine core would get it."""

from engine_sim.api.fields import field
from engine_sim.api.messages_request import in_chat_terms
from engine_sim.api.shapes import Json, nulls
from engine_sim.api.validation import Job
from engine_sim.template import Thinking
from engine_sim.vocabulary import END_THINK

PATH = "/v1/messages/render"

_DELTAS, _FINAL_ONLY = 1, 2


def answer(job: Job, body: Json) -> Json:
    [prompt], has_parser = job.prompts, bool(job.features.parser)
    parser_kwargs = {"chat_template_kwargs": _template_kwargs(job, body)}
    usage = {"include_usage": True, "continuous_usage_stats": True}
    return {
        "request_id": job.id,
        "token_ids": prompt,
        **nulls("token_offsets", "features", "content_parts"),
        "sampling_params": _sampling_params(job, body),
        "model": job.model,
        "reasoning_ended": prompt[-1] == END_THINK if has_parser else None,
        "reasoning_parser_kwargs": parser_kwargs if has_parser else None,
        "return_token_ids": None,
        "output_mode": "tokens",
        "stream": job.stream,
        "stream_options": usage if job.stream else None,
        "cache_salt": job.cache_salt or None,
        "priority": job.priority,
        **nulls("kv_transfer_params", "ec_transfer_params"),
    }


def _sampling_params(job: Job, body: Json) -> Json:
    params: Json = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0}
    params |= {"temperature": 0.0, "top_p": 1.0}
    chosen = ("temperature", "top_p", "top_k")
    params |= {name: body[name] for name in chosen if body.get(name) is not None}
    params |= {
        "min_p": 0.0,
        "stop": job.features.stops,
        "stop_token_ids": [],
        "max_tokens": job.max_tokens,
        **({"skip_special_tokens": False} if job.features.tools else {}),
        "output_kind": _DELTAS if job.stream else _FINAL_ONLY,
        "skip_clone": True,
        "bad_words": [],
        "skip_reading_prefix_cache": False,
    }
    match body.get("thinking"):
        case {"type": "enabled", "budget_tokens": budget}:
            params["thinking_token_budget"] = budget
    return params


def _template_kwargs(job: Job, body: Json) -> Json:
    kwargs: Json = {"add_generation_prompt": True, "continue_final_message": False}
    kwargs |= field(body, "chat_template_kwargs", dict, {})
    if effort := in_chat_terms(body).get("reasoning_effort"):
        kwargs["reasoning_effort"] = effort
    # The simulated template reasons only on request, so a chat must be told that it did.
    thinking = job.features.thinking
    if thinking is Thinking.ON or (effort and thinking is Thinking.OFF):
        kwargs["enable_thinking"] = thinking is Thinking.ON
    return kwargs
