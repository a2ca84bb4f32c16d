"""Anthropic's /v1/messages, and its route for counting tokens."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
import stringzilla

from proxy_core.api.route import Progress, Route, StreamSoFar, Usage, count_in
from proxy_core.errors import ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import Event, as_named_event
from proxy_core.http.patch import Patch
from proxy_core.vllm import aborts

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_ENDING = re.compile(rb"message_(?:delta|stop)")
_CACHE_READ, _CACHE_WRITE = "cache_read_input_tokens", "cache_creation_input_tokens"


class _Message(msgspec.Struct):
    error: Any = None
    content: list[msgspec.Raw] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _MessageDelta(msgspec.Struct):
    delta: _Message = msgspec.field(default_factory=_Message)


class _Thinking(msgspec.Struct, gc=False):
    type: str = ""


_MESSAGE = msgspec.json.Decoder(_Message)
_MESSAGE_DELTA = msgspec.json.Decoder(_MessageDelta)
_THINKING = msgspec.json.Decoder(_Thinking)


class CountTokens(Route):
    """A route that runs no model, and whose errors have Anthropic's shape."""

    def error_fields(self, error: ProxyError) -> dict[str, Any]:
        return _error_fields(error)


class Messages(Route):
    """Its events have names, and a `message_delta` says why the reply ended."""

    runs_model = generates = True
    has_salt_since, may_lack_salt = 27, True
    opens_with_usage = True
    billing_header_fields = ("system", "messages")
    error_events = (b"error",)
    opening_events = (b"message_start", b"ping", b"content_block_start", b"content_block_stop")
    events_after_a_token = (b"message_start",)
    last_events = (b"message_stop",)
    token_event = re.compile(rb"event: ?content_block_delta\n")
    usage_wrapper = "message"
    completion_tokens_key = "output_tokens"

    def error_fields(self, error: ProxyError) -> dict[str, Any]:
        return _error_fields(error)

    def failure_events(self, error: ProxyError, request: RequestBody, sent: StreamSoFar) -> bytes:
        # On `overloaded_error`, Claude Code asks for a stream again unless it has shown text. On
        # `api_error` it asks for a whole reply, whose connection nothing can keep alive.
        status = 503 if error.status >= 500 else error.status
        return as_named_event(_error_fields(ProxyError(status, str(error))))

    def has_tools(self, body: RequestBody) -> bool:
        turns = memoryview(body.raw("messages"))
        return super().has_tools(body) or stringzilla.contains(turns, b'"tool_addition"')

    def one_token_patch(self, body: RequestBody) -> Patch:
        patch = super().one_token_patch(body)
        # A thinking budget above the token limit is a 400. We drop `thinking` only then, because
        # dropping its other types would change the prompt.
        return patch | Patch(drop=("thinking",)) if _has_thinking_budget(body) else patch

    def read_reply(self, reply: bytes, request: RequestBody) -> Sequence[Progress]:
        message = _MESSAGE.decode(reply)
        if message.error:
            raise ValueError("the reply is an error")
        return () if message.content is None else [_progress(message, request)]

    def may_end_in(self, events: bytes) -> bool:
        return bool(_ENDING.search(events)) or b"error" in events

    def read_event(self, event: Event, request: RequestBody) -> Sequence[Progress]:
        if event.name != b"message_delta":
            return ()
        return [_progress(_MESSAGE_DELTA.decode(event.payload).delta, request)]

    def is_bare_end(self, event: Event) -> bool:
        return event.name in self.last_events

    def prompt_tokens(self, usage: Usage) -> int:
        names = ("input_tokens", _CACHE_READ, _CACHE_WRITE)
        return sum(count_in(usage, name) or 0 for name in names)

    def cached_tokens(self, usage: Usage) -> int | None:
        return count_in(usage, _CACHE_READ)

    def with_cached_tokens(self, usage: Usage, cached: int) -> Usage:
        # `input_tokens` leaves out what was read and written, so the three must keep their sum.
        total = self.prompt_tokens(usage)
        cached = min(cached, total)
        written = min(count_in(usage, _CACHE_WRITE) or 0, total - cached)
        corrected = usage | {"input_tokens": total - cached - written, _CACHE_READ: cached}
        return corrected | {_CACHE_WRITE: written} if count_in(usage, _CACHE_WRITE) else corrected


def _error_fields(error: ProxyError) -> dict[str, Any]:
    default = "invalid_request_error" if error.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(error.status, default)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _progress(message: _Message, request: RequestBody) -> Progress:
    stops = request.raw("stop_sequences")
    return Progress(True, aborts.of_message(message.stop_reason, message.stop_sequence, stops))


def _has_thinking_budget(body: RequestBody) -> bool:
    try:
        return _THINKING.decode(body.raw("thinking")).type == "enabled"
    except (ValueError, RecursionError):
        return False
