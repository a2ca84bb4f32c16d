"""Our own failures. An engine's refusal is not one: it is a reply, and is passed on as such."""

import logging
import os
import ssl
from http import HTTPStatus

log = logging.getLogger(__name__)

_EXCERPT_BYTES = 500
_ERROR_STATUSES = frozenset(status for status in HTTPStatus if status >= 400)


class ProxyError(Exception):
    """A request failed. Whoever sees it happen picks the status and names the cause."""

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request's field that is at fault

    @staticmethod
    def refused(peer: str, status: int, body: bytes) -> "ProxyError":
        """An engine's refusal, for when it is too late to pass it on as the reply."""
        said = body[:_EXCERPT_BYTES].decode(errors="replace")
        ours = status if status in _ERROR_STATUSES else 502
        return ProxyError(ours, f"{peer} answered {status}: {said!r}")

    @staticmethod
    def internal(bug: Exception) -> "ProxyError":
        log.error("bug while serving a request", exc_info=bug)
        return ProxyError(500, f"the proxy failed with {type(bug).__name__}; see its log")


class StartupError(Exception):
    """The process cannot run as configured. The message is the one line the operator sees."""


def describe(error: BaseException) -> str:
    """A cause for people. Many network errors have no text of their own."""
    is_system_error = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
    if is_system_error and (number := getattr(error, "errno", None) or 0) > 0:
        return os.strerror(number).lower()
    return str(error) or type(error).__name__
