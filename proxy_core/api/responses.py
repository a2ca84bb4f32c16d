"""OpenAI's /v1/responses."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

import msgspec
import stringzilla

from proxy_core.api.route import Progress, Route, StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.events import Event, as_named_event, each_event
from proxy_core.http.field_values import is_true
from proxy_core.http.patch import Patch
from proxy_core.vllm import aborts

_COMPLETED = b"response.completed"
_ENDING = re.compile(rb"response\.(?:completed|incomplete)")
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


class _Usage(msgspec.Struct):
    output_tokens: int | None = None


class _Response(msgspec.Struct):
    error: Any = None
    status: str | None = None
    output: list[msgspec.Raw] | None = None
    usage: _Usage | None = None


class _LastEvent(msgspec.Struct):
    response: _Response = msgspec.field(default_factory=_Response)


class _Status(msgspec.Struct):
    """The status of a reply, or of the reply that an event carries."""

    status: str | None = None
    response: "_Status | None" = None


class _Identity(msgspec.Struct):
    id: str
    created_at: int | float = 0
    model: str = ""


class _FirstEvent(msgspec.Struct):
    response: _Identity


class _Tool(msgspec.Struct, gc=False):
    type: str = ""


class _Item(msgspec.Struct, gc=False):
    type: msgspec.Raw = NULL
    tools: msgspec.Raw = NULL


_ADDS_TOOLS = b'"additional_tools"'
_ITEMS = msgspec.json.Decoder(list[_Item])
_RESPONSE = msgspec.json.Decoder(_Response)
_FIRST_EVENT = msgspec.json.Decoder(_FirstEvent)
_LAST_EVENT = msgspec.json.Decoder(_LastEvent)
_TOOLS = msgspec.json.Decoder(list[_Tool])


class Responses(Route):
    """Its events have names, and the last one carries the whole reply."""

    runs_model = generates = True
    obeys_rank_header_since = 33
    limit_fields = ("max_output_tokens",)
    # vLLM calls a reply "completed" even if a shutdown or a pause has cut it.
    hides_aborts = True
    error_events = (b"error", b"response.failed")
    opening_events = (b"response.created", b"response.queued", b"response.in_progress", *_ADDED)
    events_after_a_token = _ADDED
    last_events = (_COMPLETED, b"response.incomplete")
    token_event = re.compile(rb"event: ?response\.\w+\.delta\n")
    numbers_events = True
    usage_wrapper = "response"
    prompt_tokens_key = "input_tokens"
    completion_tokens_key = "output_tokens"

    def failure_events(self, error: ProxyError, request: RequestBody, sent: StreamSoFar) -> bytes:
        # The API documents the flat fields. It is the nested `error` that makes its SDKs raise.
        flat = {"code": str(error.status), "message": str(error), "param": error.param}
        first = {"type": "error", "sequence_number": sent.events} | flat | self.error_fields(error)
        # Codex takes the reason from this second event.
        response = _failed_response(error, request) | sent.identity
        last = {"type": "response.failed", "sequence_number": sent.events + 1, "response": response}
        return as_named_event(first) + as_named_event(last)

    def identity_in(self, opening: bytes) -> dict[str, object]:
        try:
            first = _FIRST_EVENT.decode(next(each_event(opening)).payload)
        except (StopIteration, ValueError, RecursionError):
            return {}
        return msgspec.structs.asdict(first.response)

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

    def one_token_patch(self, body: RequestBody) -> Patch:
        patch = super().one_token_patch(body)
        return patch | Patch({"min_tokens": 1}) if "min_tokens" in body.fields else patch

    def one_token_fields(self) -> dict[str, Any]:
        # Only vLLM 0.36 and later have `min_tokens` here, to keep the text from ending at once.
        return {"max_output_tokens": 1, "ignore_eos": True, "store": False}

    def id_patch(self, request_id: str) -> Patch:
        # vLLM ignores X-Request-Id on this route.
        return Patch({"request_id": f"resp_{request_id}"}, request_id=request_id)

    def read_reply(self, reply: bytes, request: RequestBody) -> Sequence[Progress]:
        response = _RESPONSE.decode(reply)
        if response.error:
            raise ValueError("the reply is an error")
        is_whole = response.output is not None and response.status not in _UNFINISHED
        return [Progress(is_whole, _abort_of(response))]

    def may_end_in(self, events: bytes) -> bool:
        return bool(_ENDING.search(events)) or b"error" in events

    def read_event(self, event: Event, request: RequestBody) -> Sequence[Progress]:
        if event.name not in self.last_events:
            return ()
        return [Progress(True, _abort_of(_LAST_EVENT.decode(event.payload).response))]

    def claims_to_be_whole(self, reply: bytes) -> bool:
        try:
            said = msgspec.json.decode(reply, type=_Status)
        except (ValueError, RecursionError):
            return False
        return (said.response or said).status == "completed"

    def start_of_claim(self, events: bytes) -> int:
        for event in each_event(events) if _COMPLETED in events else ():
            if event.name == _COMPLETED and self.claims_to_be_whole(event.payload):
                return event.start
        return len(events)


def _tools_in(tools: msgspec.Raw) -> list[_Tool]:
    try:
        return _TOOLS.decode(tools)
    except (ValueError, RecursionError):
        return []


def _added_tools(items: msgspec.Raw) -> list[_Tool]:
    """Codex declares tools in an item of `input`, and vLLM moves them to `tools`."""
    if not stringzilla.contains(memoryview(items), _ADDS_TOOLS):
        return []
    try:
        adding = [one for one in _ITEMS.decode(items) if bytes(one.type) == _ADDS_TOOLS]
    except (ValueError, RecursionError):
        return []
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


def _abort_of(response: _Response) -> aborts.Abort | None:
    tokens = response.usage.output_tokens if response.usage else None
    is_empty = tokens == 0 or (tokens is None and response.output == [])
    return aborts.of_response(response.status, is_empty)
