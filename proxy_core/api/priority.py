"""A request's priority. As in vLLM, a lower number goes first, whatever the engines are."""

import contextlib

from proxy_core.api.nested import SAMPLING
from proxy_core.http.body import RequestBody
from proxy_core.http.field_values import whole_number
from proxy_core.http.messages import Headers, header

_PRIORITY, _PRIORITY_HEADER, _LOWEST_PRIORITY = "priority", b"x-vllm-priority", 2**31 - 1


def priority_asked_for(headers: Headers, body: RequestBody) -> int:
    """The header wins, unless it is no number."""
    if text := header(headers, _PRIORITY_HEADER):
        with contextlib.suppress(ValueError):
            return int(text)
    if _PRIORITY in body.fields:
        with contextlib.suppress(ValueError):
            return whole_number(body, _PRIORITY) or 0
    return 0


def with_priority(
    headers: Headers, body: RequestBody, priority: int
) -> tuple[Headers, RequestBody]:
    """We add no field to the body, because old engines refuse one that they do not schedule by."""
    priority = min(priority, _LOWEST_PRIORITY)
    headers = [pair for pair in headers if pair[0] != _PRIORITY_HEADER]
    headers.append((_PRIORITY_HEADER, b"%d" % priority))
    # Before vLLM 0.36, its one route that has `sampling_params` does not read the header.
    is_in_body = _PRIORITY in body.fields or SAMPLING in body.fields
    return headers, body.changed({_PRIORITY: priority}) if is_in_body else body
