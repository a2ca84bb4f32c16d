"""OpenAI's /v1/responses."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from proxy_core.api.route import Progress, Route
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import Event, each_event
from proxy_core.http.patch import Patch
from proxy_core.vllm import aborts

_COMPLETED = b"response.completed"
_ENDING = re.compile(rb"response\.(?:completed|incomplete)")
_BUILTIN_TOOLS = frozenset(["code_interpreter", "container", "mcp", "web_search_preview"])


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


class _Tool(msgspec.Struct, gc=False):
    type: str = ""


_RESPONSE = msgspec.json.Decoder(_Response)
_LAST_EVENT = msgspec.json.Decoder(_LastEvent)
_TOOLS = msgspec.json.Decoder(list[_Tool])


class Responses(Route):
    """Its events have names, and the last one carries the whole reply."""

    generates = True
    limit_fields = ("max_output_tokens",)
    # vLLM calls a reply "completed" even if a shutdown or a pause has cut it.
    hides_aborts = True
    error_events = (b"error", b"response.failed")
    opening_events = (b"response.created", b"response.in_progress")
    last_events = (_COMPLETED, b"response.incomplete")
    token_event = re.compile(rb"event: ?response\.\w+\.delta\n")
    usage_wrapper = "response"
    prompt_tokens_key = "input_tokens"

    def error_event(self, error: ProxyError) -> bytes:
        # The API documents the flat fields. It is the nested `error` that makes its SDKs raise.
        flat = {"type": "error", "code": str(error.status), "message": str(error), "param": None}
        return b"event: error\ndata: %b\n\n" % msgspec.json.encode(flat | self.error_fields(error))

    def has_builtin_tools(self, body: RequestBody) -> bool:
        try:
            return any(tool.type in _BUILTIN_TOOLS for tool in _TOOLS.decode(body.raw("tools")))
        except (ValueError, RecursionError):
            return False

    def one_token_fields(self) -> dict[str, Any]:
        # This route has no `min_tokens` to keep the text from ending at once.
        return {"max_output_tokens": 1, "ignore_eos": True, "store": False, "background": False}

    def id_patch(self, request_id: str) -> Patch:
        # vLLM ignores X-Request-Id on this route.
        return Patch({"request_id": f"resp_{request_id}"}, request_id=request_id)

    def read_reply(self, reply: bytes, request: RequestBody) -> Sequence[Progress]:
        response = _RESPONSE.decode(reply)
        if response.error:
            raise ValueError("the reply is an error")
        is_whole = response.output is not None and response.status not in ("failed", "in_progress")
        # A background request is answered at once, with a receipt.
        return [Progress(is_whole or response.status == "queued", _abort_of(response))]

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


def _abort_of(response: _Response) -> aborts.Abort | None:
    tokens = response.usage.output_tokens if response.usage else None
    is_empty = tokens == 0 or (tokens is None and response.output == [])
    return aborts.of_response(response.status, is_empty)
