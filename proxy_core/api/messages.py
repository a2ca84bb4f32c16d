"""Anthropic's /v1/messages, and its route for counting tokens."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
import stringzilla

from proxy_core.api.events import Payload, Usage
from proxy_core.api.route import Route, StreamSoFar, count_in
from proxy_core.errors import ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.events import as_named_event

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_CACHE_READ, _CACHE_WRITE = "cache_read_input_tokens", "cache_creation_input_tokens"


class Message(Payload):
    """A reply or an event."""

    model: msgspec.Raw = NULL
    content: list[msgspec.Raw] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    message: "Message | None" = None  # in `message_start`
    delta: "Message | None" = None  # in `message_delta`

    def sequences(self, name: bytes) -> Mapping[int, bool]:
        return {0: True} if name in Messages.finish_events else {}

    def whole_sequences(self) -> Mapping[int, bool]:
        return {} if self.content is None else {0: True}

    def usage_value(self) -> msgspec.Raw:
        return (self.message or self).usage

    def model_value(self) -> msgspec.Raw:
        return (self.message or self).model


class CountTokens(Route):
    """A route that runs no model, and whose errors have Anthropic's shape."""

    def error_fields(self, error: ProxyError) -> dict[str, Any]:
        return _error_fields(error)


class Render(CountTokens):
    """vLLM's route that turns a request into token ids, so that its stream can be resumed."""

    is_public = False


class Messages(Route):
    """Its events have names, and a `message_delta` says why the reply ended."""

    runs_model = generates = True
    prompt_fields, fields_with_parts = ("system", "tools", "messages"), ("messages",)
    opens_with_usage = names_asked_model = True
    billing_header_fields = ("system", "messages")
    error_events = (b"error",)
    opening_events = (b"message_start", b"ping", b"content_block_start", b"content_block_stop")
    events_after_a_token = (b"message_start",)
    last_events = (b"message_stop",)
    token_event = re.compile(rb"event: ?content_block_delta\n")
    payload, finish_events, bare_end = Message, (b"message_delta",), b"message_stop"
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
