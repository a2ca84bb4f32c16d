"""Parsing a request as vLLM does, and rejecting invalid requests with vLLM's error messages."""

import asyncio
import contextlib
import json
import sys
import time
import uuid
from dataclasses import dataclass
from typing import Any

from engine_sim import template
from engine_sim.api import messages_request, responses_echo, responses_input, responses_tools
from engine_sim.api.context import asked_limit, check_limit, truncated
from engine_sim.api.features import Features, read_features
from engine_sim.api.fields import Refusal, Route, field, schema_error
from engine_sim.api.versions import VERSIONS, Version
from engine_sim.config import Config
from engine_sim.language import token_spans, tokenize

_DEFAULT_MAX_TOKENS = 16
_LONGEST_SALT = 128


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
    callees: dict[str, responses_tools.Callee]  # its tools, by the names that the model calls
    shows_messages: bool  # whether it lists the tokens of the prompt and the output
    has_ids: bool  # whether the prompts came as token ids
    weights_version: int
    adapter_key: str  # its adapter's part in the hash of a block
    is_probe: bool  # whether a proxy sent it to learn about the engine
    priority: int  # a lower number goes first
    seed: int | None  # it changes no text
    # These two are known once the job has been scheduled.
    cached_tokens: int = 0
    computed_tokens: int = 0
    tag: str = ""  # from the header `x-sim-tag`, by which a test knows whose KV has expired
    cut_short_by: str = ""  # "abort" or "recomputed", if the reply ended before its token limit
    place: int | None = None  # in the queue, lowest first, if vLLM's policy does not decide it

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
    version = VERSIONS[config.version]
    salt = (
        _read_messages_salt(body, version) if route is Route.MESSAGES else read_salt(body, version)
    )
    adapter = config.loaded_adapters.get(model := check_model(body, config))
    is_response = route is Route.RESPONSES
    if is_response and version.hoists_tools:
        body = responses_tools.hoisted(body)
    as_chat = converted(body, route, version)
    features = read_features(as_chat, route, config.parser)
    prompts = read_prompts(as_chat, route, features)
    kv_params = field(body, "kv_transfer_params", dict, {})
    takes_ids = route is not Route.COMPLETIONS and _takes_chat_ids(config)
    if chat_ids := takes_ids and kv_params.get("prompt_token_ids"):
        prompts = read_prompt_list({"prompt": chat_ids})
    else:
        prompts = truncated(prompts, body, route, version, config.max_model_len)
    has_samples = route in (Route.COMPLETIONS, Route.CHAT)
    if (n := field(body, "n", int, 1) if has_samples else 1) < 1:
        raise Refusal(f"n must be at least 1, got {n}.")
    has_least = route is not Route.RESPONSES or version.responses_have_min_tokens
    least = field(body, "min_tokens", int, 0) if has_least else 0
    longest = max(map(len, prompts))
    # Plain text has no end-of-text token, so even a chat needs a small default limit to stop.
    is_open_ended = features.ends_by_itself and route is not Route.COMPLETIONS
    room = max(1, config.max_model_len - longest)
    default = room if is_open_ended else _DEFAULT_MAX_TOKENS
    if (limit := asked_limit(body, route)) is None:
        limit = default if route is Route.COMPLETIONS else min(default, room)
    # The limit is checked while the prompt is tokenized, so ids only shorten the reply.
    check_limit(limit, longest, version, sys.maxsize if chat_ids else config.max_model_len)
    limit = min(limit, room)
    if least > limit:
        raise Refusal(f"min_tokens must be less than or equal to max_tokens={limit}, got {least}.")
    include_usage = field(stream_options, "include_usage", bool, False)
    is_agents_response = is_response and version.serves_agents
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
        cache_salt=salt,
        echoed=responses_echo.echoed(body, version) if is_response else {},
        callees=responses_tools.callees(body, version) if is_agents_response else {},
        shows_messages=is_agents_response and field(body, "enable_response_messages", bool, False),
        has_ids=bool(chat_ids) or body.get("prompt") in (prompts, prompts[0]),
        weights_version=(adapter or config).weights_version,
        adapter_key=adapter.cache_key if adapter else "",
        is_probe=is_probe(request_id),
        priority=field(body, "priority", int, 0),
        seed=None if body.get("seed") is None else field(body, "seed", int, 0),
    )


def converted(body: dict[str, Any], route: Route, version: Version) -> dict[str, Any]:
    """Restate in a chat's terms what only Messages or Responses can say."""
    if version.serves_agents and route is Route.MESSAGES:
        return messages_request.in_chat_terms(body)
    if version.serves_agents and route is Route.RESPONSES:
        return responses_input.with_roles(responses_tools.as_functions(body, version), version)
    return body


def is_probe(request_id: str) -> bool:
    # Some connectors put the engines' addresses before the id.
    return "lockstep-probe-" in request_id


def read_salt(body: dict[str, Any], version: Version) -> str:
    if (salt := body.get("cache_salt")) is None:
        return ""
    if not (isinstance(salt, str) and salt):
        raise Refusal(
            "Parameter 'cache_salt' must be a non-empty string if provided.", "cache_salt"
        )
    if version.limits_salt and (len(salt) > _LONGEST_SALT or set(salt) & set("@/\\\0")):
        raise Refusal(
            f"Parameter 'cache_salt' must be at most {_LONGEST_SALT} characters and must "
            "not contain '@', '/', '\\\\', or NUL.",
            "cache_salt",
        )
    return salt


def _read_messages_salt(body: dict[str, Any], version: Version) -> str:
    if not version.salts_messages:
        return ""
    # The route's own schema checks the type, before the request becomes a chat.
    field(body, "cache_salt", str, "")
    return read_salt(body, version)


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
    asked = field(body, "model", str, "") or model
    if asked not in (model, *config.adapters, *config.loaded_adapters):
        raise Refusal(f"The model `{asked}` does not exist. Valid aliases: {model}.", "model", 404)
    return asked


def read_prompts(body: dict[str, Any], route: Route, features: Features) -> list[list[int]]:
    if route is Route.COMPLETIONS:
        return read_prompt_list(body)
    return [template.render(_turns(body, route), features.thinking, features.tools)]


async def tokenize_ahead(body: dict[str, Any], route: Route, version: Version) -> None:
    """vLLM tokenizes in a thread. So that a long prompt stalls no stream, we do it in pieces."""
    with contextlib.suppress(Refusal):
        body = converted(body, route, version)
        text = body.get("prompt") if route is Route.COMPLETIONS else _turns(body, route)
        for number, _ in enumerate(token_spans(text) if isinstance(text, str) else ()):
            if number:
                await asyncio.sleep(0)


def _turns(body: dict[str, Any], route: Route) -> str:
    name, system = ("input", "instructions") if route is Route.RESPONSES else ("messages", "system")
    turns = body.get(name)
    if route is Route.RESPONSES and isinstance(turns, str):
        turns = [{"role": "user", "content": turns}]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, dict) for turn in turns)):
        raise schema_error(f"body.{name}", "Field required")
    if route is not Route.CHAT and body.get(system):
        turns = [{"role": "system", "content": _without_billing_header(body[system])}, *turns]
    return "".join(f"<{turn.get('role')}> {_text_of(turn.get('content'))}\n" for turn in turns)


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


def _takes_chat_ids(config: Config) -> bool:
    version = VERSIONS[config.version]
    needs_flag = config.connector in version.chat_ids_need_a_flag_with
    return version.takes_chat_ids and (config.enable_prompt_token_ids or not needs_flag)


def _is_token_list(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int, bool}
