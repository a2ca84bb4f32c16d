"""Reading a request as SGLang does, by restating it in the terms of vLLM's reader."""

import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from engine_sim.api.context import asked_limit
from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.shapes import Json
from engine_sim.api.validation import Job, read_job
from engine_sim.config import Config
from engine_sim.sglang.errors import GENERATE, Rejected
from engine_sim.sglang.rooms import Booking
from engine_sim.sglang.steering import Steering, read_steering

_GENERATE_LIMIT = 128
_OF_OPENAI = (
    *("max_tokens", "min_tokens", "ignore_eos", "n", "stop", "seed", "response_format"),
    *("stream_options", "return_token_ids"),
)
_OF_CHATS = ("tools", "tool_choice", "chat_template_kwargs")
# SGLang ignores any other field, such as vLLM's `kv_transfer_params`.
_KNOWN = {
    Route.COMPLETIONS: (*_OF_OPENAI, "prompt"),
    Route.CHAT: (
        *(*_OF_OPENAI, *_OF_CHATS, "messages", "max_completion_tokens"),
        *("reasoning_effort", "parallel_tool_calls"),
    ),
    Route.MESSAGES: (
        *("tools", "tool_choice", "messages", "system", "max_tokens", "stop_sequences"),
        *("thinking", "output_config"),
    ),
    Route.RESPONSES: (
        *(*_OF_CHATS, "input", "instructions", "max_output_tokens", "stop"),
        *("reasoning", "text", "parallel_tool_calls", "metadata"),
    ),
}
_IDS_WHEN_STREAMING = (
    "return_token_ids is not supported with streaming on /v1/chat/completions. "
    "Please set stream=false when using return_token_ids=true."
)


@dataclass(eq=False)
class Call:
    """A request that generates, with all that SGLang has read from it."""

    path: str
    body: Json
    job: Job
    steering: Steering
    rids: list[str]  # one for each prompt
    bookings: list[Booking]  # one for each prompt, if the request names a room
    is_batch: bool
    separates_reasoning: bool
    ids_in_sglext: list[str]  # "input", "output" or both
    rank: int = 0
    problem: Refusal | None = None  # why it will fail, once its reply may have begun


def read_call(path: str, body: Json, headers: Mapping[str, str], config: Config) -> Call:
    steering = read_steering(path, body, headers, config)
    route = Route.COMPLETIONS if path == GENERATE else Route(path)
    asked = restated(_as_completion(body) if path == GENERATE else body, route, config)
    job = read_job(asked, route, "", replace(config, version="", max_model_len=sys.maxsize))
    if job.chat and job.stream and job.return_token_ids:
        raise Refusal(_IDS_WHEN_STREAMING, kind="BadRequest")
    prompt = asked.get("prompt")
    is_batch = isinstance(prompt, list) and not isinstance(prompt[0], int)
    rids = _rids(steering.rid, route, len(job.prompts), is_batch)
    job.id, job.model = rids[0], field(body, "model", str, "default")
    job.cache_salt = _each(steering.cache_salt, len(rids), "cache_salt")[0] or ""
    job.priority, job.place = steering.priority or 0, _place(steering.priority, config)
    job.continuous_usage = field(asked["stream_options"], "continuous_usage_stats", bool, False)
    ids_in_sglext = [
        side
        for side in ("input", "output")
        if field(body, f"return_{side}_ids_in_sglext", bool, False)
        or headers.get(f"x-sglext-return-{side}-ids") == "1"
    ]
    return Call(
        path=path,
        body=body,
        job=job,
        steering=steering,
        rids=rids,
        bookings=_bookings(steering, len(rids)),
        is_batch=is_batch,
        separates_reasoning=not job.chat or field(body, "separate_reasoning", bool, True),
        ids_in_sglext=ids_in_sglext if job.chat else [],
        problem=_fit(job, asked_limit(asked, route), config.max_model_len),
    )


def restated(body: Json, route: Route, config: Config) -> Json:
    """Return the request that asks vLLM's reader for the same reply."""
    asked = {name: body[name] for name in _KNOWN[route] if name in body}
    asked["stream"] = field(body, "stream", bool, False)
    asked["stream_options"] = field(asked, "stream_options", dict, {}) if asked["stream"] else {}
    asked["include_stop_str_in_output"] = body.get("no_stop_trim")
    if body.get("model") is not None:
        asked["model"] = config.model
    if route is Route.CHAT:
        asked["kv_transfer_params"] = {"prompt_token_ids": field(body, "input_ids", list, [])}
    return asked


def _as_completion(body: Json) -> Json:
    if (prompt := body.get("input_ids") or body.get("text")) is None:
        raise schema_error("body", "Either text or input_ids should be provided.")
    sampling = field(body, "sampling_params", dict, {})
    shared = {name: sampling.get(name) for name in ("n", "stop", "ignore_eos", "no_stop_trim")}
    return shared | {
        "prompt": prompt,
        "stream": body.get("stream"),
        "max_tokens": field(sampling, "max_new_tokens", int, _GENERATE_LIMIT),
        "min_tokens": sampling.get("min_new_tokens"),
        "seed": sampling.get("sampling_seed"),
    }


def _fit(job: Job, limit: int | None, context: int) -> Rejected | None:
    """Lower a default limit to fit the context. A limit that the request has set must fit."""
    length = max(map(len, job.prompts))
    if length >= context:
        return Rejected(
            f"The input ({length} tokens) is longer than the model's context length "
            f"({context} tokens)."
        )
    if limit and length + limit > context:
        return Rejected(
            "Requested token count exceeds the model's maximum context length. This model's "
            f"maximum context length is {context} tokens on this server. You requested a total of "
            f"{length + limit} tokens: {length} tokens from the input messages and {limit} tokens "
            "for the completion. Please reduce the number of tokens in the input messages or the "
            "completion to fit within the limit."
        )
    job.max_tokens = min(job.max_tokens, context - length)
    return None


def _place(priority: int | None, config: Config) -> int:
    if not config.enable_priority_scheduling:
        return 0
    if priority is None:
        return sys.maxsize
    return priority if config.schedule_low_priority_values_first else -priority


def _rids(rid: str | list[str] | None, route: Route, count: int, is_batch: bool) -> list[str]:
    if rid is None:
        prefix = "resp_" if route is Route.RESPONSES else ""
        return [prefix + uuid.uuid4().hex for _ in range(count)]
    if isinstance(rid, str) and is_batch:
        return [f"{rid}_{number}" for number in range(count)]
    return _each(rid, count, "rid")


def _bookings(steering: Steering, count: int) -> list[Booking]:
    if (room := steering.bootstrap_room) is None:
        return []
    rooms = list(range(room, room + count)) if isinstance(room, int) else room
    places = zip(
        _each(steering.bootstrap_host, count, "bootstrap_host"),
        _each(steering.bootstrap_port, count, "bootstrap_port"),
        _each(rooms, count, "bootstrap_room"),
        strict=True,
    )
    return [Booking(*place, steering.disagg_prefill_dp_rank) for place in places]


def _each(value: object, count: int, name: str) -> list[Any]:
    """Return one value for each prompt, from a list or from a value that they share."""
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise Refusal(f"The length of {name} should be equal to the batch size.")
    return value
