"""OpenAI's /v1/responses."""

import re
import secrets
import time
from collections.abc import Mapping
from typing import Any

import msgspec
import stringzilla

from proxy_core.api.events import Payload
from proxy_core.api.route import Route, StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode_or_none
from proxy_core.http.events import as_named_event
from proxy_core.http.field_values import is_true

_UNFINISHED = ("failed", "in_progress", "queued")
_NO_STORE = "since this service stores no responses"
_BUILTIN_TOOLS = frozenset(["code_interpreter", "container", "mcp", "web_search_preview"])
# These open an item or a part. vLLM sends them once it has a token, but they show nothing of it.
_ADDED = (
    b"response.output_item.added",
    b"response.content_part.added",
    b"response.reasoning_part.added",
    b"response.reasoning_summary_part.added",
)
# A response must repeat these fields of its request, or else their defaults.
_ECHOED = {"model": "", "parallel_tool_calls": True, "tool_choice": "auto", "tools": ()}


class Response(Payload):
    """A reply, or an event that may carry one."""

    response: "Response | None" = None
    status: str | None = None
    output: list[msgspec.Raw] | None = None
    id: Any = None
    created_at: Any = 0
    model: msgspec.Raw = NULL

    def sequences(self, name: bytes) -> Mapping[int, bool]:
        return {0: True} if name in Responses.finish_events else {}

    def whole_sequences(self) -> Mapping[int, bool]:
        return {0: self.output is not None and self.status not in _UNFINISHED}

    def usage_value(self) -> msgspec.Raw:
        return (self.response or self).usage

    def model_value(self) -> msgspec.Raw:
        return (self.response or self).model

    def identity(self) -> dict[str, Any]:
        if not ((reply := self.response) and reply.id):
            return {}
        model = decode_or_none(ANY_JSON, reply.model) or ""
        return {"id": reply.id, "created_at": reply.created_at, "model": model}


class _Tool(msgspec.Struct, gc=False):
    type: str = ""


class _Item(msgspec.Struct, gc=False):
    type: msgspec.Raw = NULL
    tools: msgspec.Raw = NULL


_ADDS_TOOLS = b'"additional_tools"'
_ITEMS = msgspec.json.Decoder(list[_Item])
_TOOLS = msgspec.json.Decoder(list[_Tool])


class Responses(Route):
    """Its events have names, and the last one carries the whole reply."""

    runs_model = generates = names_asked_model = True
    prompt_fields = ("instructions", "tools", "previous_input_messages", "input")
    fields_with_parts = ("input",)
    limit_fields = ("max_output_tokens",)
    error_events = (b"error", b"response.failed")
    opening_events = (b"response.created", b"response.queued", b"response.in_progress", *_ADDED)
    events_after_a_token = _ADDED
    last_events = finish_events = (b"response.completed", b"response.incomplete")
    token_event = re.compile(rb"event: ?response\.\w+\.delta\n")
    payload = Response
    prompt_tokens_key, prompt_details_key = "input_tokens", "input_tokens_details"
    completion_tokens_key = "output_tokens"

    def failure_events(self, error: ProxyError, request: RequestBody, sent: StreamSoFar) -> bytes:
        # The API documents the flat fields. It is the nested `error` that makes its SDKs raise.
        flat = {"code": str(error.status), "message": str(error), "param": error.param}
        first = {"type": "error", "sequence_number": sent.events} | flat | self.error_fields(error)
        # Codex takes the reason from this second event.
        response = _failed_response(error, request) | sent.identity
        response["model"] = request.model or response["model"]
        last = {"type": "response.failed", "sequence_number": sent.events + 1, "response": response}
        return as_named_event(first) + as_named_event(last)

    def refuse_unsupported(self, body: RequestBody) -> None:
        for name in ("previous_response_id", "conversation"):
            if body.raw(name) != NULL:
                cure = "send the whole conversation in `input`"
                raise ProxyError(400, f"`{name}` is not supported, {_NO_STORE}: {cure}", name)
        if is_true(body, "background"):
            cure = "send the whole conversation in `input`, and wait for the reply or stream it"
            raise ProxyError(
                400, f"`background` is not supported, {_NO_STORE}: {cure}", "background"
            )

    def has_tools(self, body: RequestBody) -> bool:
        return super().has_tools(body) or bool(body.read("input", _added_tools))

    def has_builtin_tools(self, body: RequestBody) -> bool:
        tools = (*_tools_in(body.raw("tools")), *body.read("input", _added_tools))
        return any(tool.type in _BUILTIN_TOOLS for tool in tools)


def _tools_in(tools: msgspec.Raw) -> list[_Tool]:
    return decode_or_none(_TOOLS, tools) or []


def _added_tools(items: msgspec.Raw) -> list[_Tool]:
    """Codex declares tools in an item of `input`, and vLLM moves them to `tools`."""
    if not stringzilla.contains(memoryview(items), _ADDS_TOOLS):
        return []
    adding = [one for one in decode_or_none(_ITEMS, items) or () if bytes(one.type) == _ADDS_TOOLS]
    return [tool for item in adding for tool in _tools_in(item.tools)]


def _failed_response(error: ProxyError, request: RequestBody) -> dict[str, object]:
    """It has a new id, for a stream that failed before an engine gave it one."""
    # Codex retries on the first two codes, and gives up on the third.
    if error.status >= 500:
        code = "server_error"
    else:
        code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
    given = {name: raw for name in _ECHOED if (raw := request.raw(name)) != NULL}
    # A client's JSON may span lines, and an event's data may not.
    echoed = {name: msgspec.Raw(bytes(raw).translate(None, b"\r\n")) for name, raw in given.items()}
    return {
        "id": f"resp_{secrets.token_hex(16)}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "failed",
        "error": {"code": code, "message": str(error)},
        "output": [],
        **_ECHOED,
        **echoed,
    }
