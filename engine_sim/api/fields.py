"""Reading one field of a request as pydantic does, and refusing a request as vLLM does."""

import re
from enum import Enum
from typing import Any, TypeVar

T = TypeVar("T")

_SCHEMA_ERROR = "Bad Request"
_WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,100}(?:_[0-9]{1,100}){0,9})(?:\.0+)?\s*")
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)


class Route(Enum):
    COMPLETIONS = "/v1/completions"
    CHAT = "/v1/chat/completions"
    MESSAGES = "/v1/messages"
    RESPONSES = "/v1/responses"
    GENERATE = "/inference/v1/generate"


class Refusal(Exception):
    """An error that the engine reports to its client, with vLLM's status and error body."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, kind: str = ""
    ) -> None:
        super().__init__(message)
        self.status = status
        kinds = {400: "BadRequestError", 404: "NotFoundError"}
        self.kind = kind or kinds.get(status, "InternalServerError")
        self.is_schema_error = kind == _SCHEMA_ERROR
        # vLLM checks these two fields with the schema, before the route's handler runs, although
        # the error looks like one from the handler.
        is_early = param in ("stream_options", "cache_salt")
        self.reached_the_handler = not (self.is_schema_error or is_early)
        error = {"message": message, "type": self.kind, "param": param, "code": status}
        self.body = {"error": error}


def field(body: dict[str, Any], name: str, kind: type[T], default: T) -> T:
    value = body.get(name)
    if value is None:
        return default
    if not isinstance(value := _coerced(value, kind), kind):
        raise schema_error(f"body.{name}", f"Input should be a valid {kind.__name__}")
    return value


def _coerced(value: object, kind: type) -> object:
    """Convert other spellings of a number or a boolean, such as "6" or "true", as pydantic does."""
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    if kind is int and isinstance(value, str) and (number := _WHOLE_NUMBER.fullmatch(value)):
        return int(number[1])
    if kind is bool and isinstance(value, int | str):
        return _BOOLEANS.get(str(value).lower(), value)
    return value


def schema_error(where: str, problem: str) -> Refusal:
    details = {"loc": where, "msg": problem}
    return Refusal(f"1 validation error:\n  {details}", where, kind=_SCHEMA_ERROR)
