"""The chat for a request on /v1/responses. No I/O.

The reply to its one-token request has the token ids. It also repeats the tools as the engine has
read them, wherever they were declared, and is the pattern for the response in the client's events.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Literal

import msgspec
import stringzilla

from proxy_core.api import RESPONSES
from proxy_core.api.route import Route
from proxy_core.family.requests import Json
from proxy_core.family.translation import Rendering, Untranslatable, Writer
from proxy_core.http.body import NULL, RAW_FIELDS, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.field_values import is_true, is_word
from proxy_core.vllm.translation.chat import (
    forcing,
    function_tool,
    plain_fields,
    read,
    schema_format,
)
from proxy_core.vllm.translation.responses_writer import ResponsesWriter, ToolName
from proxy_core.vllm.versions import is_older_than

RENDER_ROUTE: Route | None = None
ASKING_FOR_IDS: Mapping[str, object] = {"enable_response_messages": True}

_SAME = (
    *("model", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "stop", "stop_token_ids"),
    *("include_stop_str_in_output", "skip_special_tokens", "include_reasoning", "priority"),
    *("cache_salt", "session_id", "chat_template_kwargs", "parallel_tool_calls"),
    *("structured_outputs", "thinking_token_budget"),
)
_COPIED = {name: name for name in _SAME} | {"max_output_tokens": "max_tokens"}
_NOT_COPIED = frozenset(
    [
        *("input", "instructions", "stream", "tools", "tool_choice", "reasoning", "text"),
        *("include", "truncation", "background", "request_id"),
        # vLLM ignores these, or only repeats them.
        *("store", "metadata", "user", "service_tier", "max_tool_calls", "top_logprobs"),
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
        *("safety_identifier", "client_metadata", "stream_options"),
    ]
)
# The minor version since which this route has had each of these.
_INCOMPLETE_SINCE, _BUDGET_SINCE, _TOOL_SEARCH_SINCE, _NESTED_CUSTOM_SINCE = 33, 34, 35, 36
# In a JSON string these quotes would be escaped, so only a key matches.
_IDS_KEY, _LIST_START = b'"tokens":', re.compile(rb" ?(\[)")
_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class _Reasoning(msgspec.Struct):
    effort: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "json_schema"
    schema: dict[str, msgspec.Raw] = {}


class _Text(msgspec.Struct):
    format: _Format | None = None


class _Tool(msgspec.Struct):
    type: str
    name: str = ""
    parameters: msgspec.Raw = NULL
    strict: bool | None = None
    defer_loading: bool | None = None
    tools: "list[_Tool]" = []  # of a namespace
    execution: str | None = None  # of a tool search


class _NamedTool(msgspec.Struct):
    type: Literal["function", "custom"]
    name: str


_REASONING, _TEXT = msgspec.json.Decoder(_Reasoning | None), msgspec.json.Decoder(_Text | None)
_INCLUDE, _NUMBER = msgspec.json.Decoder(list[str] | None), msgspec.json.Decoder(float | None)
_TOOLS = msgspec.json.Decoder(list[_Tool] | None)
_TOOL_CHOICE = msgspec.json.Decoder(Literal["auto", "none", "required"] | _NamedTool)


def check_ids(body: RequestBody, version: str) -> None:
    if is_word(body, "truncation", "auto") or is_true(body, "enable_response_messages"):
        raise Untranslatable("it needs the text of its prompt")
    if RESPONSES.has_builtin_tools(body):
        raise Untranslatable("it has a tool that the engine runs itself")


def read_rendering(reply: bytes) -> Rendering | None:
    """gpt-oss gives its prompt as messages, with no ids."""
    fields = decode_or_none(RAW_FIELDS, reply) or {}
    prompt = memoryview(fields.get("input_messages", NULL))
    at = stringzilla.find(prompt, _IDS_KEY)
    if at < 0 or not (found := _LIST_START.match(prompt, at + len(_IDS_KEY))):
        return None
    ids = prompt[found.start(1) : stringzilla.find(prompt, b"]", at) + 1]
    return Rendering(msgspec.Raw(ids), fields)


def chat_fields(body: RequestBody) -> Json:
    fields = plain_fields(body, _COPIED, _NOT_COPIED)
    if "message.output_text.logprobs" in (read(_INCLUDE, body.raw("include"), "include") or ()):
        raise Untranslatable("it asks for logprobs")
    if (reasoning := read(_REASONING, body.raw("reasoning"), "reasoning")) and reasoning.effort:
        fields["reasoning_effort"] = reasoning.effort
    if (text := read(_TEXT, body.raw("text"), "text")) and (form := text.format):
        is_schema = form.type == "json_schema"
        fields["response_format"] = (
            schema_format(form.name, form.schema) if is_schema else {"type": form.type}
        )
    return fields


def translate(
    body: RequestBody, rendering: Rendering, version: str, prompt: int, room: float
) -> tuple[Json, Writer]:
    said = rendering.fields
    if body.raw("thinking_token_budget") != NULL and is_older_than(version, _BUDGET_SINCE):
        raise Untranslatable("it sets `thinking_token_budget`")
    for name in ("presence_penalty", "frequency_penalty"):
        if read(_NUMBER, said.get(name, NULL), name):
            raise Untranslatable(f"the model has a `{name}`")
    declared = read(_TOOLS, said.get("tools", NULL), "tools") or []
    functions = list(_functions(declared, version))
    if declared and not functions:
        raise Untranslatable("none of its `tools` is a function")
    fields: Json = {}
    if functions:
        choice = _tool_choice(said.get("tool_choice", NULL), body)
        fields = {"tools": [tool for tool, _ in functions], "tool_choice": choice}
    names = {tool["function"]["name"]: name for tool, name in functions}
    limit = min(RESPONSES.token_limit(body), room)
    says_incomplete = not is_older_than(version, _INCOMPLETE_SINCE)
    return fields, ResponsesWriter(
        said, names, limit if limit < math.inf else None, says_incomplete
    )


def _functions(
    tools: list[_Tool], version: str, namespace: str | None = None
) -> Iterator[tuple[Json, ToolName]]:
    """Yield each tool that the model sees, and its name for the client. vLLM drops all others."""
    knows_custom = not (namespace and is_older_than(version, _NESTED_CUSTOM_SINCE))
    for tool in tools:
        name, kind = tool.name, f"{tool.type}_call"
        parameters: object = tool.parameters
        if tool.type == "namespace":
            yield from _functions(tool.tools, version, name)
            continue
        if tool.type == "custom" and knows_custom:
            parameters, kind = _ONE_STRING, "custom_tool_call"
        elif tool.type == "tool_search" and tool.execution == "client":
            if is_older_than(version, _TOOL_SEARCH_SINCE):
                continue
            if tool.parameters == NULL:
                raise Untranslatable("its `tool_search` has no parameters")
            name = tool.type
        elif tool.type != "function":
            continue
        flat = f"{namespace}__{name}" if namespace else name
        function = function_tool(flat, parameters, tool.strict, tool.defer_loading)
        yield function, ToolName(kind, name, namespace)


def _tool_choice(resolved: msgspec.Raw, body: RequestBody) -> object:
    choice = read(_TOOL_CHOICE, resolved, "tool_choice")
    if choice in ("auto", "none"):
        return choice
    name = choice.name if isinstance(choice, _NamedTool) else None
    return forcing(name, body.raw("input"), b'"call_id"')
