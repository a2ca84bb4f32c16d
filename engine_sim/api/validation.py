"""Parsing a request as vLLM does, and rejecting invalid requests with vLLM's error messages."""

import json
import re
import time
import uuid
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

from engine_sim.config import Config
from engine_sim.language import tokenize

T = TypeVar("T")

_DEFAULT_MAX_TOKENS = 16
_SCHEMA_ERROR = "Bad Request"
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,100}(?:_[0-9]{1,100}){0,9})(?:\.0+)?\s*")
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


class Route(Enum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    MESSAGES = "/v1/messages"
    RESPONSES = "/v1/responses"


class Refusal(Exception):
    """An error that the engine reports to its client, with vLLM's status and error body."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {400: "BadRequestError", 404: "NotFoundError"}
        self.kind = kind or kinds.get(status, "InternalServerError")
        self.is_schema_error = kind == _SCHEMA_ERROR
        # vLLM checks `stream_options` with the schema, before the route's handler runs, although
        # the error looks like one from the handler.
        self.reached_the_handler = not self.is_schema_error and param != "stream_options"
        error = {"message": message, "type": self.kind, "param": param, "code": status}
        self.body = {"error": error}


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
    ignores_first_end_of_text: bool
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool
    kv_params: dict[str, Any]
    cache_salt: str
    echoed: dict[str, Any]  # the request's fields that /v1/responses repeats in its reply
    cached_tokens: int = 0  # known once the job has been scheduled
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

    def engine_id(self, choice: int) -> str:
        """Return the engine's internal id for one sequence, without the random suffix."""
        prompt, sample = divmod(choice, self.n)
        ending = {Route.COMPLETIONS: f"-{prompt}", Route.RESPONSES: "_0"}.get(self.route, "")
        return f"{sample}_" * (self.n > 1) + self.id + ending


def read_job(body: dict[str, Any], route: Route, request_id: str, config: Config) -> Job:
    stream = _field(body, "stream", bool, False)
    stream_options = _field(body, "stream_options", dict, {})
    if stream_options and not stream:
        raise Refusal(
            "Stream options can only be defined when `stream=True`. (parameter=stream_options)",
            "stream_options",
        )
    _check_own_fields(body, route)
    check_model(body, config.model)
    prompts = read_prompts(body, route)
    kv_params = _field(body, "kv_transfer_params", dict, {})
    if route is Route.CHAT and kv_params.get("prompt_token_ids"):
        prompts = _read_prompt_list({"prompt": kv_params["prompt_token_ids"]})
    has_samples = route in (Route.COMPLETIONS, Route.CHAT)
    if (n := _field(body, "n", int, 1) if has_samples else 1) < 1:
        raise Refusal(f"n must be at least 1, got {n}.")
    least = 0 if route is Route.RESPONSES else _field(body, "min_tokens", int, 0)
    limit = _read_limit(body, route, max(map(len, prompts)), config.max_model_len)
    if least > limit:
        raise Refusal(f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
    include_usage = _field(stream_options, "include_usage", bool, False)
    return Job(
        id=_reply_id(body, route, request_id),
        created=int(time.time()),
        route=route,
        model=config.model,
        prompts=prompts,
        n=n,
        max_tokens=limit,
        ignores_first_end_of_text=least > 0 or _field(body, "ignore_eos", bool, False),
        stream=stream,
        include_usage=include_usage,
        continuous_usage=include_usage
        and _field(stream_options, "continuous_usage_stats", bool, False),
        return_token_ids=_field(body, "return_token_ids", bool, False),
        kv_params=kv_params,
        cache_salt=_field(body, "cache_salt", str, ""),
        echoed={name: body[name] for name in ("metadata", "tools") if body.get(name) is not None},
    )


def read_dp_rank(header: str, dp_size: int) -> int | None:
    try:
        rank = int(header)
    except ValueError:
        return None
    if not 0 <= rank < dp_size:
        raise Refusal(f"data_parallel_rank {rank} is out of range [0, {dp_size}).")
    return rank


def check_model(body: dict[str, Any], model: str) -> None:
    if (asked := _field(body, "model", str, "") or model) != model:
        raise Refusal(f"The model `{asked}` does not exist. Valid aliases: {model}.", "model", 404)


def read_prompts(body: dict[str, Any], route: Route) -> list[list[int]]:
    if route is Route.COMPLETIONS:
        return _read_prompt_list(body)
    name, system = ("input", "instructions") if route is Route.RESPONSES else ("messages", "system")
    turns = body.get(name)
    if route is Route.RESPONSES and isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise _schema_error(f"body.{name}", "Field required")
    if route is not Route.CHAT and body.get(system):
        turns = [{"role": "system", "content": body[system]}, *turns]
    rendered = [f"<{turn.get('role')}> {_text_of(turn.get('content'))}\n" for turn in turns]
    return [tokenize("".join(rendered) + "<assistant>")]


def read_object(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _schema_error(f"body.{getattr(error, 'pos', 0)}", "JSON decode error") from None
    if not isinstance(body, dict):
        raise _schema_error("body", "Input should be a valid dictionary")
    return body


def _text_of(content: object) -> str:
    """Flatten message content to text. Other parts are included, so they affect the reply too."""
    if isinstance(content, list):
        return "\n".join(map(_text_of, content))
    return str(content.get("text", content) if isinstance(content, dict) else content)


def _read_prompt_list(body: dict[str, Any]) -> list[list[int]]:
    prompt = body.get("prompt")
    if isinstance(prompt, str) or _is_token_list(prompt):
        prompt = [prompt]
    if not isinstance(prompt, list) or not all(prompt):
        raise Refusal("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
    if not all(isinstance(one, str) or _is_token_list(one) for one in prompt):
        raise _schema_error("body.prompt", "Input should be text or token ids")
    return [tokenize(one) if isinstance(one, str) else one for one in prompt]


def _check_own_fields(body: dict[str, Any], route: Route) -> None:
    for name in ("model", "max_tokens") if route is Route.MESSAGES else ():
        if body.get(name) is None:
            raise _schema_error(f"body.{name}", "Field required")
    if route is Route.MESSAGES and not _field(body, "kv_transfer_params", dict, {}).get(
        "do_remote_decode"
    ):
        budget = _field(_field(body, "thinking", dict, {}), "budget_tokens", int, 0)
        if budget >= _field(body, "max_tokens", int, 0) > 0:
            raise _schema_error("body", "thinking.budget_tokens must be less than max_tokens")
    if route is Route.RESPONSES and body.get("background"):
        raise Refusal("This engine does not support the background mode.", "background")


def _reply_id(body: dict[str, Any], route: Route, request_id: str) -> str:
    if route is Route.RESPONSES:
        return _field(body, "request_id", str, f"resp_{uuid.uuid4().hex[:16]}")
    return f"{'cmpl' if route is Route.COMPLETIONS else 'chatcmpl'}-{request_id}"


def _read_limit(body: dict[str, Any], route: Route, prompt_length: int, max_model_len: int) -> int:
    # The simulator has no end-of-text token, so even a chat needs a default limit to stop.
    name = "max_output_tokens" if route is Route.RESPONSES else "max_tokens"
    limit = _field(body, name, int, _DEFAULT_MAX_TOKENS)
    if route is Route.CHAT:
        limit = _field(body, "max_completion_tokens", int, limit)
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


def _field(body: dict[str, Any], name: str, kind: type[T], default: T) -> T:
    value = body.get(name)
    if value is None:
        return default
    if not isinstance(value := _coerced(value, kind), kind):
        raise _schema_error(f"body.{name}", f"Input should be a valid {kind.__name__}")
    return value


def _coerced(value: object, kind: type) -> object:
    """Convert other spellings of a number or a boolean, such as "6" or "true", as pydantic does."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    if kind is int and isinstance(value, str) and (number := _WHOLE_NUMBER.fullmatch(value)):
        return int(number[1])
    if kind is bool and isinstance(value, int | str):
        return _BOOLEANS.get(str(value).lower(), value)
    return value


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _schema_error(where: str, problem: str) -> Refusal:
    details = {"loc": where, "msg": problem}
    return Refusal(f"1 validation error:\n  {details}", where, kind=_SCHEMA_ERROR)
