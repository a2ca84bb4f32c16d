"""Reading a request as vLLM does, and refusing what it refuses, in its words."""

import json
import time
from dataclasses import dataclass
from typing import Any, TypeVar

from engine_sim.language import tokenize

T = TypeVar("T")

_DEFAULT_MAX_TOKENS = 16


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {400: "BadRequestError", 404: "NotFoundError"}
        kind = kind or kinds.get(status, "InternalServerError")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


@dataclass(frozen=True)
class Job:
    id: str
    created: int
    chat: bool
    model: str
    prompts: list[list[int]]
    n: int
    max_tokens: int
    stream: bool
    include_usage: bool
    return_token_ids: bool
    kv_params: dict[str, Any]

    def engine_id(self, choice: int) -> str:
        """What the engine calls one sequence of this request, before any random suffix."""
        prompt, sample = divmod(choice, self.n)
        name = self.id if self.chat else f"{self.id}-{prompt}"
        return f"{sample}_{name}" if self.n > 1 else name


def read_job(data: bytes, chat: bool, request_id: str, model: str, max_model_len: int) -> Job:
    body = _read_object(data)
    stream = _field(body, "stream", bool, False)
    stream_options = _field(body, "stream_options", dict, {})
    if stream_options and not stream:
        raise Refusal(
            "Stream options can only be defined when `stream=True`. (parameter=stream_options)",
            "stream_options",
        )
    if (asked := _field(body, "model", str, model)) != model:
        raise Refusal(f"The model `{asked}` does not exist. Valid aliases: {model}.", "model", 404)
    prompts = [_render_chat(body)] if chat else _read_prompts(body)
    if (n := _field(body, "n", int, 1)) < 1:
        raise Refusal(f"n must be at least 1, got {n}.")
    return Job(
        id=f"{'chatcmpl' if chat else 'cmpl'}-{request_id}",
        created=int(time.time()),
        chat=chat,
        model=model,
        prompts=prompts,
        n=n,
        max_tokens=_read_limit(body, chat, max(map(len, prompts)), max_model_len),
        stream=stream,
        include_usage=bool(stream_options.get("include_usage")),
        return_token_ids=_field(body, "return_token_ids", bool, False),
        kv_params=_field(body, "kv_transfer_params", dict, {}),
    )


def check_dp_rank(header: str, dp_size: int) -> None:
    try:
        rank = int(header)
    except ValueError:
        return
    if not 0 <= rank < dp_size:
        raise Refusal(f"data_parallel_rank {rank} is out of range [0, {dp_size}).")


def _read_object(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise _schema_error(f"body.{getattr(error, 'pos', 0)}", "JSON decode error") from None
    if not isinstance(body, dict):
        raise _schema_error("body", "Input should be a valid dictionary")
    return body


def _read_prompts(body: dict[str, Any]) -> list[list[int]]:
    prompt = body.get("prompt")
    if isinstance(prompt, str) or _is_token_list(prompt):
        prompt = [prompt]
    if not isinstance(prompt, list) or not all(prompt):
        raise Refusal("Either prompt or prompt_embeds must be provided and non-empty.", "prompt")
    if not all(isinstance(one, str) or _is_token_list(one) for one in prompt):
        raise _schema_error("body.prompt", "Input should be text or token ids")
    return [tokenize(one) if isinstance(one, str) else one for one in prompt]


def _render_chat(body: dict[str, Any]) -> list[int]:
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise _schema_error("body.messages", "Field required")
    turns = [f"<{message.get('role')}> {message.get('content')}\n" for message in messages]
    return tokenize("".join(turns) + "<assistant>")


def _read_limit(body: dict[str, Any], chat: bool, prompt_length: int, max_model_len: int) -> int:
    # A real chat reply with no limit stops by itself. A simulated one has no end of text.
    limit = _field(body, "max_tokens", int, _DEFAULT_MAX_TOKENS)
    if chat:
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
    if (least := _field(body, "min_tokens", int, 0)) > limit:
        raise Refusal(f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
    return limit


def _field(body: dict[str, Any], name: str, kind: type[T], default: T) -> T:
    value = body.get(name)
    if value is None:
        return default
    if not isinstance(value, kind):
        raise _schema_error(f"body.{name}", f"Input should be a valid {kind.__name__}")
    return value


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(token, int) for token in value)


def _schema_error(where: str, problem: str) -> Refusal:
    details = {"loc": where, "msg": problem}
    return Refusal(f"1 validation error:\n  {details}", where, kind="Bad Request")
