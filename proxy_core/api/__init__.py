"""The engines' routes that the proxies carry, and the shape of an error on each."""

from http import HTTPStatus
from typing import Any

import msgspec

from proxy_core.errors import Cause, ProxyError
from proxy_core.http.messages import CAUSE, JSON_CONTENT, Headers

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
GENERATION_PATHS = (COMPLETIONS, CHAT, RESPONSES, MESSAGES)
# These run no model: any engine with the right tokenizer will do.
TOKENIZER_PATHS = ("/tokenize", "/detokenize", MESSAGES + "/count_tokens")
RELAYED_PATHS = GENERATION_PATHS + TOKENIZER_PATHS

_HEADERS_BY_STATUS = {401: [(b"www-authenticate", b"Bearer")], 429: [(b"retry-after", b"1")]}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_headers(error: ProxyError) -> Headers:
    headers = [JSON_CONTENT, *_HEADERS_BY_STATUS.get(error.status, ())]
    if error.cause is not Cause.FINAL:
        headers.append((CAUSE, error.cause.encode()))
    return headers


def error_body(path: str, error: ProxyError) -> bytes:
    return msgspec.json.encode(_in_shape(path, error))


def error_event(path: str, error: ProxyError) -> bytes:
    """The last event of a stream that failed."""
    if path in (COMPLETIONS, CHAT):
        return b"data: %b\n\n" % error_body(path, error)
    payload = _in_shape(path, error)
    if path == RESPONSES:
        # The API documents the flat fields. It is the nested `error` that makes its SDKs raise.
        flat = {"type": "error", "code": str(error.status), "message": str(error), "param": None}
        payload = flat | payload
    return b"event: error\ndata: %b\n\n" % msgspec.json.encode(payload)


def _in_shape(path: str, error: ProxyError) -> dict[str, Any]:
    status, message = error.status, str(error)
    if path.startswith(MESSAGES):
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    return {"error": {"message": message, "type": kind, "param": error.param, "code": status}}
