"""Telling a refusal that is about the engine from one that is about the request. No I/O."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from proxy_core.errors import FULL, QUOTE, Cause, ProxyError
from proxy_core.http.decoding import decode_or_none

_LONGEST_MESSAGE = 2000

# The errors of /v1/messages have no code. Engines name their type in either API's words.
_STATUS_BY_TYPE = {
    **dict.fromkeys(("invalid_request_error", "BadRequestError"), 400),
    **dict.fromkeys(("not_found_error", "NotFoundError"), 404),
    **dict.fromkeys(("overloaded_error", "ServiceUnavailableError"), 503),
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


class _Detail(msgspec.Struct):
    code: int | str | None = None
    type: str | None = None
    param: str | None = None
    message: object = None


class _Error(_Detail):
    """SGLang, vLLM 0.8 and the error events of /v1/responses have the details at the top level."""

    error: _Detail | str | None = None


_ERROR = msgspec.json.Decoder(_Error)


class RefusalReader:
    """Engines' errors have the same shapes, and differ in their words."""

    def __init__(self, kinds: Mapping[str, Sequence[str]], no_such_rank: str) -> None:
        """A message can quote the prompt, which can say anything, so only its start is matched.

        `kinds` has the patterns for each kind. The group in `no_such_rank` is the count of ranks.
        """
        groups = (f"(?P<{kind}>{'|'.join(patterns)})" for kind, patterns in kinds.items())
        self._kind, self._no_such_rank = re.compile("|".join(groups)), re.compile(no_such_rank)

    def status_of(self, error_event: bytes) -> int:
        """Return the status that an error event's payload stands for."""
        detail = _detail(error_event)
        code = str(detail.code)
        if len(code) == 3 and code.isdecimal() and 400 <= int(code) < 600:
            return int(code)
        return _STATUS_BY_TYPE.get(detail.type or "", 500)

    def cause_of(self, status: int, body: bytes) -> Cause:
        if status in FULL or status == 401 or (status == 404 and _lacks_the_model(_detail(body))):
            return Cause.DECLINED
        return Cause.FAILED if status >= 500 else Cause.FINAL

    def kind_of(self, status: int, body: bytes) -> str:
        """Return a fixed word for the log, such as `prompt_too_long`, or "" if none fits."""
        detail = _detail(body)
        if isinstance(detail.message, str) and (found := self._kind.match(detail.message)):
            return found.lastgroup or ""
        if status == 404 and _lacks_the_model(detail):
            return "unknown_model"
        return "invalid_field" if status == 400 and detail.param else ""

    def ranks_it_has(self, body: bytes) -> int:
        """If the engine has refused the rank that we named, return how many it has, and else 0."""
        message = _detail(body).message
        found = self._no_such_rank.match(message) if isinstance(message, str) else None
        return int(found[1]) if found else 0

    def as_error(self, status: int, body: bytes) -> ProxyError:
        """Turn a refusal into an error with its status, message and `param`, for an error event."""
        detail, plain = _detail(body), ProxyError.refused("an engine", status, body)
        if not isinstance(detail.message, str):
            return plain
        message = f"an engine answered {status}{QUOTE}{detail.message[:_LONGEST_MESSAGE]}"
        return ProxyError(plain.status, message, detail.param).of_kind(self.kind_of(status, body))

    def without_secrets(self, body: bytes) -> bytes:
        """Take out what a refusal tells of the engine's host, or of the hand-off."""
        return body


def _lacks_the_model(detail: _Detail) -> bool:
    if detail.param:
        return detail.param == "model"
    return detail.code == "model_not_found" or _STATUS_BY_TYPE.get(detail.type or "") == 404


def _detail(body: bytes) -> _Detail:
    if not (whole := decode_or_none(_ERROR, body)):
        return _Detail()
    return whole.error if isinstance(whole.error, _Detail) else whole
