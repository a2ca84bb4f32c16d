"""SGLang's errors. Their shape depends on the route, and on how far the request had come.

A plain `Refusal` comes from the route's own checks, and always has an HTTP status.
"""

import json
from http import HTTPStatus

from engine_sim.api.fields import Refusal, Route
from engine_sim.api.shapes import Json

GENERATE = "/generate"

_ANTHROPIC_KINDS = {
    400: "invalid_request_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Rejected(Refusal):
    """From the tokenizer manager. Only completions and chat run it before a stream's head."""


class Failed(Refusal):
    """From the scheduler. Every stream reports it in an event, after the status 200."""


def error_body(path: str, refusal: Refusal) -> Json:
    message, status = str(refusal), refusal.status
    if path.startswith(Route.MESSAGES.value):
        shown = message if status < 500 else "Internal server error"
        kind = _ANTHROPIC_KINDS.get(status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": shown}}
    if path == Route.RESPONSES.value:
        kind = "invalid_request_error" if status == 400 else HTTPStatus(status).phrase
        kind = refusal.kind if refusal.is_schema_error else kind
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}
    if path == GENERATE and status == 400:
        return {"error": message if refusal.is_schema_error else {"message": message}}
    return _flat(refusal, refusal.kind if status == 400 else str(status))


def error_event(refusal: Refusal) -> bytes:
    """Unlike the other events of completions and chat, this one is written with spaces."""
    error = _flat(refusal, HTTPStatus(refusal.status).name)
    return b"data: %b\n\n" % json.dumps({"error": error}).encode()


def _flat(refusal: Refusal, kind: str) -> Json:
    error = {"object": "error", "message": str(refusal), "type": kind}
    return error | {"param": None, "code": refusal.status}
