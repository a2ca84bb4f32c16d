"""Parsing a request as vLLM does, and rejecting invalid requests with vLLM's error messages."""

import json
import sys
import time
import uuid
from dataclasses import dataclass
from typing import Any

from engine_sim import template
from engine_sim.api.features import Features, read_features
from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.versions import VERSIONS, Version
from engine_sim.config import Config
from engine_sim.language import tokenize

_DEFAULT_MAX_TOKENS = 16


@dataclass
class Job:
    """A validated request that generates tokens."""

    id: str
    created: int
    route: Route
    model: str
    prompts: list[list[int]]
    n: int
    max_tokens: int
    min_tokens: int
    ignore_eos: bool
    features: Features
    version: Version
    tokens_per_step: int
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    kv_params: dict[str, Any]
    cache_salt: str
    echoed: dict[str, Any]  # the request's fields that /v1/responses repeats in its reply
    has_ids: bool  # whether the prompts came as token ids
    # These two are known once the job has been scheduled.
    cached_tokens: int = 0
    computed_tokens: int = 0
    cut_short_by: str = ""  # "abort" or "recomputed", if the reply ended before its token limit

    @property
    def chat(self) -> bool:
        return self.route is Route.CHAT

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def ignores_first_end_of_text(self) -> bool:
        return self.min_tokens > 0 or self.ignore_eos

    def prompt_of(self, choice: int) -> list[int]:
        return self.prompts[choice // self.n]

    def engine_id(self, choice: int) -> str:
        """Return the engine's internal id for one sequence, without the random suffix."""
        prompt, sample = divmod(choice, self.n)
        ending = {Route.COMPLETIONS: f"-{prompt}", Route.RESPONSES: "_0"}.get(self.route, "")
        return f"{sample}_" * (self.n > 1) + self.id + ending


def read_job(body: dict[str, Any], route: Route, request_id: str, config: Config) -> Job:
    stream = field(body, "stream", bool, False)
    stream_options = field(body, "stream_options", dict, {})
    if stream_options and not stream:
        raise Refusal(
            "Stream options can only be defined when `stream=True`. (parameter=stream_options)",
            "stream_options",
        )
    _check_own_fields(body, route)
    model = check_model(body, config)
    version, features = VERSIONS[config.version], read_features(body, route, config.parser)
    prompts = read_prompts(body, route, features)
    kv_params = field(body, "kv_transfer_params", dict, {})
    chat_ids = route is Route.CHAT and version.takes_chat_ids and kv_params.get("prompt_token_ids")
    if chat_ids:
        prompts = read_prompt_list({"prompt": chat_ids})
    has_samples = route in (Route.COMPLETIONS, Route.CHAT)
    if (n := field(body, "n", int, 1) if has_samples else 1) < 1:
        raise Refusal(f"n must be at least 1, got {n}.")
    least = 0 if route is Route.RESPONSES else field(body, "min_tokens", int, 0)
    longest = max(map(len, prompts))
    # Plain text has no end-of-text token, so even a chat needs a small default limit to stop.
    is_open_ended = features.ends_by_itself and route is not Route.COMPLETIONS
    default = max(1, config.max_model_len - longest) if is_open_ended else _DEFAULT_MAX_TOKENS
    # The limit is checked while the prompt is tokenized, so ids only shorten the reply.
    longest_context = sys.maxsize if chat_ids else config.max_model_len
    limit = _read_limit(body, route, default, longest, longest_context)
    limit = min(limit, max(1, config.max_model_len - longest))
    if least > limit:
        raise Refusal(f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
    include_usage = field(stream_options, "include_usage", bool, False)
    return Job(
        id=_reply_id(body, route, request_id),
        created=int(time.time()),
        route=route,
        model=model,
        prompts=prompts,
        n=n,
        max_tokens=limit,
        min_tokens=least,
        ignore_eos=field(body, "ignore_eos", bool, False),
        features=features,
        version=version,
        tokens_per_step=config.tokens_per_step,
        stream=stream,
        include_usage=include_usage,
        continuous_usage=include_usage
        and field(stream_options, "continuous_usage_stats", bool, False),
        return_token_ids=field(body, "return_token_ids", bool, False),
        kv_params=kv_params,
        cache_salt=field(body, "cache_salt", str, ""),
        echoed={name: body[name] for name in ("metadata", "tools") if body.get(name) is not None},
        has_ids=bool(chat_ids) or body.get("prompt") in (prompts, prompts[0]),
    )


def read_dp_rank(header: str, dp_size: int) -> int | None:
    try:
        rank = int(header)
    except ValueError:
        return None
    if not 0 <= rank < dp_size:
        raise Refusal(f"data_parallel_rank {rank} is out of range [0, {dp_size}).")
    return rank


def check_model(body: dict[str, Any], config: Config) -> str:
    """Return the name of the model or the adapter that the request asks for."""
    model = config.model
    if (asked := field(body, "model", str, "") or model) not in (model, *config.adapters):
        raise Refusal(f"The model `{asked}` does not exist. Valid aliases: {model}.", "model", 404)
    return asked


def read_prompts(body: dict[str, Any], route: Route, features: Features) -> list[list[int]]:
    if route is Route.COMPLETIONS:
        return read_prompt_list(body)
    name, system = ("input", "instructions") if route is Route.RESPONSES else ("messages", "system")
    turns = body.get(name)
    if route is Route.RESPONSES and isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise schema_error(f"body.{name}", "Field required")
    if route is not Route.CHAT and body.get(system):
        turns = [{"role": "system", "content": _without_billing_header(body[system])}, *turns]
    rendered = [f"<{turn.get('role')}> {_text_of(turn.get('content'))}\n" for turn in turns]
    return [template.render("".join(rendered), features.thinking, features.tools)]


def read_object(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise schema_error(f"body.{getattr(error, 'pos', 0)}", "JSON decode error") from None
    if not isinstance(body, dict):
        raise schema_error("body", "Input should be a valid dictionary")
    return body


def _without_billing_header(system: object) -> object:
    if not isinstance(system, list):
        return system
    return [one for one in system if not _text_of(one).startswith("x-anthropic-billing-header")]


def _text_of(content: object) -> str:
    """Flatten message content to text. Other parts are included, so they affect the reply too."""
    if isinstance(content, list):
        return "\n".join(map(_text_of, content))
    return str(content.get("text", content) if isinstance(content, dict) else content)


def read_prompt_list(body: dict[str, Any]) -> list[list[int]]:
    prompt = body.get("prompt")
    if isinstance(prompt, str) or _is_token_list(prompt):
        prompt = [prompt]
    if not isinstance(prompt, list) or not all(prompt):
        raise Refusal("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
    if not all(isinstance(one, str) or _is_token_list(one) for one in prompt):
        raise schema_error("body.prompt", "Input should be text or token ids")
    return [tokenize(one) if isinstance(one, str) else one for one in prompt]


def _check_own_fields(body: dict[str, Any], route: Route) -> None:
    for name in ("model", "max_tokens") if route is Route.MESSAGES else ():
        if body.get(name) is None:
            raise schema_error(f"body.{name}", "Field required")
    if route is Route.MESSAGES and not field(body, "kv_transfer_params", dict, {}).get(
        "do_remote_decode"
    ):
        budget = field(field(body, "thinking", dict, {}), "budget_tokens", int, 0)
        if budget >= field(body, "max_tokens", int, 0) > 0:
            raise schema_error("body", "thinking.budget_tokens must be less than max_tokens")
    if route is Route.RESPONSES and body.get("background"):
        raise Refusal("This engine does not support the background mode.", "background")


def _reply_id(body: dict[str, Any], route: Route, request_id: str) -> str:
    if route is Route.RESPONSES:
        return field(body, "request_id", str, f"resp_{uuid.uuid4().hex[:16]}")
    return f"{'cmpl' if route is Route.COMPLETIONS else 'chatcmpl'}-{request_id}"


def _read_limit(
    body: dict[str, Any], route: Route, default: int, prompt_length: int, max_model_len: int
) -> int:
    name = "max_output_tokens" if route is Route.RESPONSES else "max_tokens"
    limit = field(body, name, int, default)
    if route is Route.CHAT:
        limit = field(body, "max_completion_tokens", int, limit)
    if limit > max_model_len:
        raise Refusal(
            f"max_tokens={limit} cannot be greater than max_model_len={max_model_len}. "
            f"Please request fewer output tokens. (parameter=max_tokens, value={limit})",
            "max_tokens",
        )
    if prompt_length + limit > max_model_len:
        seen = min(prompt_length, max_model_len + 1)
        cause = (
            f"your prompt contains at least {seen} input tokens, which exceeds this limit even "
            "without any output tokens"
            if prompt_length > max_model_len
            else f"you requested {limit} output tokens and your prompt contains {seen} input tokens"
        )
        raise Refusal(
            f"This model's maximum context length is {max_model_len} tokens. However, {cause}. "
            f"Please reduce the length of the input prompt. (parameter=input_tokens, value={seen})",
            "input_tokens",
        )
    if limit < 1:
        raise Refusal(f"max_tokens must be at least 1, got {limit}.", "max_tokens")
    return limit


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)
