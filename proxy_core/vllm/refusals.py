"""Telling a refusal that is about the engine from one that is about the request. No I/O."""

import re

import msgspec

from proxy_core.errors import FULL, QUOTE, Cause, ProxyError
from proxy_core.http.decoding import decode_or_none

_LONGEST_MESSAGE = 2000
_NO_SUCH_RANK = re.compile(r"data_parallel_rank \d+ is out of range \[0, (\d{1,5})\)")

# The errors of /v1/messages have no code. vLLM names their type in either API's words.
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
    """vLLM 0.8 and the error events of /v1/responses have the details at the top level."""

    error: _Detail | str | None = None


_ERROR = msgspec.json.Decoder(_Error)


def status_of(error_event: bytes) -> int:
    detail = _detail(error_event)
    code = str(detail.code)
    if len(code) == 3 and code.isdecimal() and 400 <= int(code) < 600:
        return int(code)
    return _STATUS_BY_TYPE.get(detail.type or "", 500)


def cause_of(status: int, body: bytes) -> Cause:
    if status in FULL or status == 401 or (status == 404 and _lacks_the_model(_detail(body))):
        return Cause.DECLINED
    return Cause.FAILED if status >= 500 else Cause.FINAL


def ranks_it_has(body: bytes) -> int:
    message = _detail(body).message
    found = _NO_SUCH_RANK.match(message) if isinstance(message, str) else None
    return int(found[1]) if found else 0


def as_error(status: int, body: bytes) -> ProxyError:
    detail, plain = _detail(body), ProxyError.refused("an engine", status, body)
    if not isinstance(detail.message, str):
        return plain
    message = f"an engine answered {status}{QUOTE}{detail.message[:_LONGEST_MESSAGE]}"
    return ProxyError(plain.status, message, detail.param)


def _lacks_the_model(detail: _Detail) -> bool:
    if detail.param:
        return detail.param == "model"
    return detail.code == "model_not_found" or _STATUS_BY_TYPE.get(detail.type or "") == 404


def _detail(body: bytes) -> _Detail:
    if not (whole := decode_or_none(_ERROR, body)):
        return _Detail()
    return whole.error if isinstance(whole.error, _Detail) else whole
