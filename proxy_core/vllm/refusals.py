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

# A message can quote the prompt, which can say anything, so only its start is matched.
_KINDS = {
    "prompt_too_long": (
        r"This model's maximum context length is ",
        r"Input length \(\d+\) exceeds model's maximum context length",
        r"The \w+ prompt \(length \d+\) (?:is|plus) ",
        r"The engine prompt length \d+ exceeds ",
    ),
    "max_tokens_too_large": (r"max_\w*tokens=\d+ cannot be greater than ",),
    "invalid_field": (r"\d+ validation errors?\b",),
    "no_chat_template": (r"As of transformers v4\.44, default chat template",),
    "tools_not_enabled": (r'"auto" tool choice requires ', r"tool_choice=.{1,200} requires --"),
    "too_much_media": (r"At most \d+ \w+\(s\) may be provided",),
    "unknown_token_id": (r"Token id -?\d+ is out of vocabulary",),
    "unsupported_route": (r"The model does not support \w[\w ]* API",),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{'|'.join(one)})" for kind, one in _KINDS.items()))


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


def kind_of(status: int, body: bytes) -> str:
    detail = _detail(body)
    if isinstance(detail.message, str) and (found := _KIND.match(detail.message)):
        return found.lastgroup or ""
    if status == 404 and _lacks_the_model(detail):
        return "unknown_model"
    return "invalid_field" if status == 400 and detail.param else ""


def ranks_it_has(body: bytes) -> int:
    message = _detail(body).message
    found = _NO_SUCH_RANK.match(message) if isinstance(message, str) else None
    return int(found[1]) if found else 0


def as_error(status: int, body: bytes) -> ProxyError:
    detail, plain = _detail(body), ProxyError.refused("an engine", status, body)
    if not isinstance(detail.message, str):
        return plain
    message = f"an engine answered {status}{QUOTE}{detail.message[:_LONGEST_MESSAGE]}"
    return ProxyError(plain.status, message, detail.param).of_kind(kind_of(status, body))


def _lacks_the_model(detail: _Detail) -> bool:
    if detail.param:
        return detail.param == "model"
    return detail.code == "model_not_found" or _STATUS_BY_TYPE.get(detail.type or "") == 404


def _detail(body: bytes) -> _Detail:
    if not (whole := decode_or_none(_ERROR, body)):
        return _Detail()
    return whole.error if isinstance(whole.error, _Detail) else whole
