"""The streaming form of /v1/chat/completions/derender, which turns token ids into a chat event."""

import time
from typing import Annotated

import msgspec

from engine_sim.api.features import Features, read_features
from engine_sim.api.fields import Refusal, Route, schema_error
from engine_sim.api.openai import counts
from engine_sim.api.shapes import Json, nulls
from engine_sim.api.validation import check_model, read_object, read_prompts
from engine_sim.api.versions import VERSIONS, Version
from engine_sim.config import Config
from engine_sim.detokenizer import Decoder
from engine_sim.parsers import Parser
from engine_sim.parsers.delta import CallPiece, Delta
from engine_sim.vocabulary import END_OF_TEXT

PATH = "/v1/chat/completions/derender"


class State(msgspec.Struct):
    """All that is known of a stream. The caller keeps it between calls."""

    # Without a parser, one of these holds the tokens that ended inside a character.
    prev_tokens: list[Annotated[str, msgspec.Meta(pattern="^-?[0-9]{1,20}$")]] = []
    prev_token_ids: list[int] = []
    prefix_offset: int = 0
    read_offset: int = 0
    role_sent: bool = False
    logprob_context_token_ids: list[int] = []
    logprob_text_offset: int = 0
    output_token_ids: list[int] = []
    output_chunk_lens: list[Annotated[int, msgspec.Meta(gt=0)]] = []
    tools_streamed: bool = False
    last_tool_call_ids: list[str] = []

    def __post_init__(self) -> None:
        if sum(self.output_chunk_lens) != len(self.output_token_ids):
            raise ValueError("output_chunk_lens must sum to the length of output_token_ids")


class _Choice(msgspec.Struct):
    index: int
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int | None = 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice]
    request_id: str = ""
    usage: _Usage | None = None


class Call(msgspec.Struct):
    """The body of one call."""

    generate_chunk: _Chunk
    stream: bool = False
    chat_request: Json | None = None
    prompt_token_ids: list[int] | None = None
    prompt_tokens: int | None = None
    stream_state: State | None = None

    @property
    def state(self) -> State:
        self.stream_state = self.stream_state or State()
        return self.stream_state


def check_scale_out(config: Config) -> None:
    if not config.scale_out:
        message = "Scale-out endpoints are disabled. Restart vllm serve with --enable-scale-out"
        raise Refusal(f"{message} to enable them.", status=403, kind="PermissionDeniedError")


def read_call(data: bytes, config: Config) -> Call:
    check_scale_out(config)
    body = read_object(data)
    try:
        call = msgspec.convert(body, Call, strict=False)
    except msgspec.ValidationError as error:
        raise schema_error("body", str(error)) from None
    if not call.stream:
        raise schema_error("body.generate_response", "Field required")
    if call.chat_request is not None:
        read_prompts(call.chat_request, Route.CHAT, _features(call, config))
    check_model(body, config)
    for name in ("chat_request", "prompt_token_ids") if config.parser else ():
        if body.get(name) is None:
            raise Refusal(f"{name} is required when a tool or reasoning parser is configured.")
    if len(choices := call.generate_chunk.choices) > 1:
        raise Refusal(f"At most one choice per chunk is expected (got {len(choices)}).")
    parts = [call.prompt_token_ids, call.state.output_token_ids, *(c.token_ids for c in choices)]
    if (length := sum(len(part or ()) for part in parts)) > config.max_model_len:
        raise Refusal(f"The length ({length}) exceeds max_model_len ({config.max_model_len}).")
    return call


def answer(call: Call, config: Config) -> Json:
    version, chunk = VERSIONS[config.version], call.generate_chunk
    features = _features(call, config)
    choices = [_choice(call, choice, features, version) for choice in chunk.choices]
    usage = None
    if chunk.usage:
        prompt = chunk.usage.prompt_tokens if call.prompt_tokens is None else call.prompt_tokens
        usage = counts(prompt, chunk.usage.completion_tokens or 0)
        usage |= nulls("prompt_tokens_details", "completion_tokens_details")
    event = {
        "id": chunk.request_id,
        "object": "chat.completion.chunk",
        "created": int(time.time()),
        "model": config.model,
        "choices": choices,
        "usage": usage,
        **nulls("system_fingerprint", "prompt_token_ids", "prompt_text", "metrics"),
        **(nulls("kv_transfer_params") if version.streams_kv_params else {}),
    }
    state = msgspec.structs.asdict(call.state)
    [unknown] = {"prev_tokens", "prev_token_ids"} - {version.derender_pending_field}
    del state[unknown]
    return {"chunk": event, "stream_state": state}


def _features(call: Call, config: Config) -> Features:
    return read_features(call.chat_request or {}, Route.CHAT, config.parser)


def _choice(call: Call, choice: _Choice, features: Features, version: Version) -> Json:
    state, reason = call.state, choice.finish_reason
    tokens = with_text = choice.token_ids or []
    if reason == "stop" and tokens[-1:] == [END_OF_TEXT] and not version.derenders_stop_token:
        with_text = tokens[:-1]
    if features.parser:
        parser, decoder = _replay(call, features)
        delta = parser.feed(decoder.decode(with_text), tokens, reason is not None) or Delta()
        _record(state, tokens, delta)
    else:
        decoder = Decoder(state.prev_token_ids or map(int, state.prev_tokens))
        delta = Delta(content=decoder.decode(with_text) or None)
        state.prev_token_ids, state.prev_tokens = decoder.pending, list(map(str, decoder.pending))
    has_called = state.tools_streamed and not features.names_a_tool
    if has_called and reason in version.derender_endings_of_calls:
        reason = "tool_calls"
    message: Json = {"role": None if state.role_sent else "assistant"}
    message |= {"content": delta.content, "reasoning": delta.reasoning}
    if delta.calls:
        message["tool_calls"] = list(map(_call, delta.calls))
    state.role_sent = True
    shows_ids = (call.chat_request or {}).get("return_token_ids") and features.shows_reasoning
    return {
        "index": choice.index,
        "delta": message,
        "logprobs": None,
        "finish_reason": reason,
        "stop_reason": choice.stop_reason,
        "token_ids": choice.token_ids if shows_ids else None,
        **(nulls("weight_versions") if version.has_weight_versions else {}),
    }


def _replay(call: Call, features: Features) -> tuple[Parser, Decoder]:
    """Make a new parser, and feed it every earlier chunk, as vLLM does on each call."""
    parser = Parser(features, call.prompt_token_ids or [])
    decoder, start = Decoder(keeps_special=True), 0
    for length in call.state.output_chunk_lens:
        tokens = call.state.output_token_ids[start : start + length]
        parser.feed(decoder.decode(tokens), tokens, finished=False)
        start += length
    return parser, decoder


def _record(state: State, tokens: list[int], delta: Delta) -> None:
    if tokens:
        state.output_token_ids += tokens
        state.output_chunk_lens.append(len(tokens))
    state.tools_streamed |= bool(delta.calls)
    for piece in delta.calls:
        if piece.id and piece.index < len(state.last_tool_call_ids):
            piece.id = state.last_tool_call_ids[piece.index]
        elif piece.id:
            state.last_tool_call_ids.append(piece.id)


def _call(piece: CallPiece) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    kind = "function" if piece.id else None
    return {"id": piece.id, "type": kind, "index": piece.index, "function": function}
