"""The errors that a proxy raises. An engine's refusal is a reply, and is passed on as one."""

import errno
import logging
import os
import ssl
from enum import Enum, StrEnum
from http import HTTPStatus
from typing import Self

log = logging.getLogger(__name__)

_EXCERPT_BYTES = 500
# In a message, an engine's own words follow this. They may quote the prompt, so logs omit them.
QUOTE = "; it said "
SHUTTING_DOWN = "the proxy is shutting down"
KEY_REFUSED = "it refuses the key that this proxy sends; check --engine-api-key"
FULL = (429, 503)  # the statuses with which an engine says that it has no room
_ERROR_STATUSES = frozenset(status for status in HTTPStatus if status >= 400)
_KIND_BY_STATUS = {status.value: status.name.lower() for status in _ERROR_STATUSES} | {
    # Python has renamed these two.
    413: "content_too_large",
    422: "unprocessable_content",
}
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Cause(StrEnum):
    """What a failure says about the engine, and so whether the request may be tried again."""

    FINAL = "final"  # another try would fare no better
    UNSENT = "unsent"  # no engine has seen the request
    STALE = "stale"  # a kept connection or a KV lease ran out, which is no one's fault
    DIED = "died"  # the engine, or the way to it, went away
    SILENT = "silent"  # it missed a deadline
    FAILED = "failed"  # it answered with a server error, or with nonsense
    EVICTED = "evicted"  # it gave the request up for lack of room
    DECLINED = "declined"  # it is full, or lacks the model or our key; another may take it
    STALLED = "stalled"  # it took the request and did not run it, as when it is paused
    LOCAL = "local"  # we lacked the means to send it, which says nothing of the engine


class ProxyError(Exception):
    """A request failed. Whoever sees it happen picks the status and names the cause."""

    _kind = ""

    def __init__(
        self, status: int, message: str, param: str | None = None, cause: Cause = Cause.FINAL
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param  # the request's field that is at fault
        self.cause = cause

    def correct_cause(self, cause: Cause) -> Self:
        """Change the cause, for a caller that knows more than whoever raised the error."""
        self.cause = cause
        return self

    @property
    def kind(self) -> str:
        """One word for logs and spans. docs/operations.md lists them."""
        if self._kind:
            return self._kind
        if self.cause in (Cause.FINAL, Cause.UNSENT, Cause.LOCAL):
            return _KIND_BY_STATUS.get(self.status, "error")
        return self.cause.value

    def of_kind(self, kind: str) -> Self:
        """Give the kind, where the status and the cause do not say enough."""
        self._kind = kind
        return self

    @staticmethod
    def refused(peer: str, status: int, body: bytes, is_proxy: bool = False) -> "ProxyError":
        """Turn an engine's refusal into an error, where it cannot be passed on as the reply."""
        said = body[:_EXCERPT_BYTES].decode(errors="replace")
        ours = status if status in _ERROR_STATUSES else 502
        return ProxyError(ours, f"{peer} answered {status}{': ' if is_proxy else QUOTE}{said!r}")

    @staticmethod
    def key_refused(peer: str) -> "ProxyError":
        """Replace an engine's 401, which would tell the client that its own key is bad."""
        return ProxyError(502, f"{peer} answered 401: {KEY_REFUSED}", cause=Cause.DECLINED)

    @staticmethod
    def internal(bug: Exception) -> "ProxyError":
        log.error("bug while serving a request", exc_info=bug)
        return ProxyError(500, f"the proxy failed with {type(bug).__name__}; see its log")


class Reason(Enum):
    """Why an attempt is given up, although nothing has failed."""

    PAUSE = "the engines are being paused"
    SUSPENSION = "its stream has been cut, to free the slot"
    DISPLACED = "a request of a higher priority has taken its slot"
    OTHER_DECODER = "another decoder suits it better"
    NO_PREFILLER = "its decoder must prefill for itself"
    OWN_ROUTE = "its decoder cannot serve it as a chat"


class StartOver(ProxyError):
    """The attempt is given up before anything has failed. A new one will go another way."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(503, f"the request was sent back too often, as {reason.value}")
        self.reason = reason


class OverLimit(ProxyError):
    """A tenant is at one of its own limits, which says nothing of the cluster's health."""

    _kind = "over_limit"

    def __init__(self, message: str) -> None:
        super().__init__(429, message)


class StartupError(Exception):
    """The process cannot run as configured. The message is the one line the operator sees."""


def for_log(error: ProxyError) -> str:
    return str(error).partition(QUOTE)[0]


def read_cause(text: str) -> Cause:
    """Read the cause that a DP proxy sent. A missing or unknown one counts as FAILED."""
    try:
        return Cause(text)
    except ValueError:
        return Cause.FAILED


def is_our_shortage(error: BaseException | None) -> bool:
    """Whether a connection failed because this process ran out of descriptors or memory."""
    return isinstance(error, OSError) and error.errno in _SHORTAGES


def describe(error: BaseException) -> str:
    """Say what went wrong in words. Many network errors have no text of their own."""
    is_system_error = isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
    if is_system_error and (number := getattr(error, "errno", None) or 0) > 0:
        return os.strerror(number).lower()
    return str(error) or type(error).__name__
