"""The chat for a request on /v1/messages, as vLLM itself would make it. No I/O."""

from collections.abc import Mapping
from typing import Literal

import msgspec
import stringzilla

from proxy_core.api import RENDER_MESSAGES
from proxy_core.api.route import Route
from proxy_core.family.requests import Json
from proxy_core.family.translation import Rendering, Untranslatable, Writer
from proxy_core.http.body import NULL, RAW_FIELDS, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.vllm.translation.chat import (
    forcing,
    function_tool,
    plain_fields,
    read,
    schema_format,
)
from proxy_core.vllm.translation.messages_writer import MessagesWriter
from proxy_core.vllm.versions import is_older_than

RENDER_ROUTE: Route | None = RENDER_MESSAGES
ASKING_FOR_IDS: Mapping[str, object] = {}

_SAME = ("model", "max_tokens", "temperature", "top_p", "top_k", "cache_salt")
_COPIED = {name: name for name in (*_SAME, "chat_template_kwargs")} | {"stop_sequences": "stop"}
_NOT_COPIED = frozenset(
    [
        *("messages", "system", "stream", "tools", "tool_choice", "thinking", "output_config"),
        # vLLM ignores these.
        *("metadata", "context_management", "cache_control", "service_tier", "speed", "priority"),
    ]
)
# Until then the render route has its own idea of how a model's thinking is turned off.
_RENDERS_NO_THINKING_SINCE = 33
_CHANGES = ("tool_addition", "tool_removal")


class _Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: int | None = None


class _Format(msgspec.Struct):
    schema: dict[str, msgspec.Raw] | None = None


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Tool(msgspec.Struct):
    name: str
    input_schema: dict[str, msgspec.Raw]
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChange(msgspec.Struct):
    name: str = ""
    definition: _Tool | None = None


class _Block(msgspec.Struct):
    type: str
    tool: _ToolChange = msgspec.field(default_factory=_ToolChange)


class _Turn(msgspec.Struct):
    role: str
    content: msgspec.Raw


class _ParserArguments(msgspec.Struct):
    chat_template_kwargs: msgspec.Raw


_THINKING = msgspec.json.Decoder(_Thinking | None)
_OUTPUT_CONFIG = msgspec.json.Decoder(_OutputConfig | None)
_TOOL_CHOICE = msgspec.json.Decoder(_ToolChoice | None)
_TOOLS = msgspec.json.Decoder(list[_Tool] | None)
_TURNS, _CONTENT = msgspec.json.Decoder(list[_Turn]), msgspec.json.Decoder(str | list[_Block])
_PARSER_ARGUMENTS = msgspec.json.Decoder(_ParserArguments | None)


def check_ids(body: RequestBody, version: str) -> None:
    if _turns_thinking_off(body) and is_older_than(version, _RENDERS_NO_THINKING_SINCE):
        raise Untranslatable(f"it turns thinking off, which needs 0.{_RENDERS_NO_THINKING_SINCE}")


def read_rendering(reply: bytes) -> Rendering | None:
    fields = decode_or_none(RAW_FIELDS, reply) or {}
    is_only_text = fields.get("features", NULL) == NULL
    return Rendering(ids, fields) if (ids := fields.get("token_ids")) and is_only_text else None


def chat_fields(body: RequestBody) -> Json:
    fields = plain_fields(body, _COPIED, _NOT_COPIED)
    thinking = read(_THINKING, body.raw("thinking"), "thinking")
    if thinking and thinking.type == "enabled":
        fields["thinking_token_budget"] = thinking.budget_tokens
    config = read(_OUTPUT_CONFIG, body.raw("output_config"), "output_config")
    if config and config.format and config.format.schema:
        fields["response_format"] = schema_format("json_schema", config.format.schema)
    return fields | _tool_fields(body)


def translate(
    body: RequestBody, rendering: Rendering, version: str, prompt: int, room: float
) -> tuple[Json, Writer]:
    # The engine has worked out from `thinking` and the effort what its reasoning parser must know.
    name = "reasoning_parser_kwargs"
    if arguments := read(_PARSER_ARGUMENTS, rendering.fields.get(name, NULL), name):
        return {"chat_template_kwargs": arguments.chat_template_kwargs}, MessagesWriter(prompt)
    # That engine has no such parser, but the decoder may have one.
    if _turns_thinking_off(body):
        raise Untranslatable("it turns thinking off, and its renderer has no reasoning parser")
    config = read(_OUTPUT_CONFIG, body.raw("output_config"), "output_config")
    fields: Json = {"reasoning_effort": config.effort} if config and config.effort else {}
    return fields, MessagesWriter(prompt)


def _turns_thinking_off(body: RequestBody) -> bool:
    thinking = read(_THINKING, body.raw("thinking"), "thinking")
    return thinking is not None and thinking.type in ("disabled", "between_tools")


def _tool_fields(body: RequestBody) -> Json:
    tools = [
        function_tool(
            one.name, {"type": "object"} | one.input_schema, one.strict, one.defer_loading
        )
        for one in _tools_at_the_end(body)
    ]
    if not (choice := read(_TOOL_CHOICE, body.raw("tool_choice"), "tool_choice")):
        return {"tools": tools, "tool_choice": "auto"} if tools else {"tool_choice": None}
    if not tools:
        raise Untranslatable("it has a `tool_choice` and no tools")
    fields = {"tools": tools, "parallel_tool_calls": not choice.disable_parallel_tool_use}
    if choice.type in ("auto", "none"):
        return fields | {"tool_choice": choice.type}
    name = choice.name if choice.type == "tool" else None
    return fields | {"tool_choice": forcing(name, body.raw("messages"), b'"tool_use"')}


def _tools_at_the_end(body: RequestBody) -> list[_Tool]:
    """System messages can add tools and remove them."""
    declared, turns = read(_TOOLS, body.raw("tools"), "tools") or [], body.raw("messages")
    if not any(stringzilla.contains(memoryview(turns), f'"{one}"') for one in _CHANGES):
        return declared
    tools, is_removed = {one.name: one for one in declared}, {}
    for turn in read(_TURNS, turns, "messages"):
        content = read(_CONTENT, turn.content, "messages") if turn.role == "system" else ""
        for block in () if isinstance(content, str) else content:
            if block.type not in _CHANGES:
                continue
            if not (tool := block.tool.definition or tools.get(block.tool.name)):
                raise Untranslatable("its `messages` name a tool that is not declared")
            if block.type == "tool_addition" and not block.tool.definition:
                tool.defer_loading = None
            tools[tool.name], is_removed[tool.name] = tool, block.type == "tool_removal"
    return [tool for name, tool in tools.items() if not is_removed.get(name)]
