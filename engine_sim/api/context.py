"""Fitting a request's prompts and its token limit into the model's context."""

from typing import Any

from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.versions import Version


def asked_limit(body: dict[str, Any], route: Route) -> int | None:
    names = {
        Route.RESPONSES: ("max_output_tokens",),
        Route.CHAT: ("max_completion_tokens", "max_tokens"),
    }.get(route, ("max_tokens",))
    limits = [field(body, name, int, 0) for name in names if body.get(name) is not None]
    return limits[0] if limits else None


def truncated(
    prompts: list[list[int]], body: dict[str, Any], route: Route, version: Version, context: int
) -> list[list[int]]:
    """Cut the prompts from the left, if the request asks for that."""
    if route is Route.RESPONSES:
        keep = 0 if field(body, "truncation", str, "disabled") == "disabled" else -1
    else:
        keep = 0 if route is Route.MESSAGES else field(body, "truncate_prompt_tokens", int, 0)
    if not keep:
        return prompts
    if keep < -1:
        raise schema_error("body.truncate_prompt_tokens", "Input should be at least -1")
    room = context - (asked_limit(body, route) or 0) if version.reserves_output else context
    if keep > room:
        raise Refusal(
            f"truncate_prompt_tokens={keep} cannot be greater than {room}. "
            "Please request a smaller truncation size.",
            "truncate_prompt_tokens",
        )
    if not version.reserves_output:
        room -= 1
    keep = max(1, room if keep == -1 else min(keep, room))
    return [prompt[-keep:] for prompt in prompts]


def check_limit(limit: int, prompt_length: int, version: Version, context: int) -> None:
    if limit > context:
        raise Refusal(
            f"max_tokens={limit} cannot be greater than max_model_len={context}. "
            f"Please request fewer output tokens. (parameter=max_tokens, value={limit})",
            "max_tokens",
        )
    if prompt_length + (limit if version.reserves_output else 1) > context:
        seen = min(prompt_length, context + 1)
        cause = (
            f"your prompt contains at least {seen} input tokens, which exceeds this limit even "
            "without any output tokens"
            if prompt_length > context
            else f"you requested {limit} output tokens and your prompt contains {seen} input tokens"
        )
        raise Refusal(
            f"This model's maximum context length is {context} tokens. However, {cause}. "
            f"Please reduce the length of the input prompt. (parameter=input_tokens, value={seen})",
            "input_tokens",
        )
    if limit < 1:
        raise Refusal(f"max_tokens must be at least 1, got {limit}.", "max_tokens")
