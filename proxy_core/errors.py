"""Our own failures. An engine's refusal is not one: it is a reply, and is passed on as such."""

import os
import ssl
from http import HTTPStatus

import msgspec


class ProxyError(Exception):
    """A request failed. Whoever sees it happen picks the status and names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    def as_json(self) -> bytes:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        return msgspec.json.encode({"error": error})

    def as_event(self) -> bytes:
        return b"data: " + self.as_json() + b"\n\n"


class StartupError(Exception):
    """The process cannot run as configured. The message is the one line the operator sees."""


def describe(error: BaseException) -> str:
    """A cause for people. Many network errors have no text of their own."""
    is_system_error = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
    if is_system_error and (number := getattr(error, "errno", None) or 0) > 0:
        return os.strerror(number).lower()
    return str(error) or type(error).__name__
