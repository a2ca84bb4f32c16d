"""Reading a request's body within its limits, and refusing a request whose body is still coming."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from proxy_core.api import ROUTES, nearest_route
from proxy_core.api.route import error_headers
from proxy_core.errors import ProxyError
from proxy_core.exchange.admission import Admission, BodyMemory
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchange import client_request_id, id_headers, new_id
from proxy_core.exchange.outcome import report_refusal
from proxy_core.http.fields import MOST_ITEMS, count_items
from proxy_core.http.messages import Head, Headers, Reply
from proxy_core.server.callers import Caller

# A small body that has come whole, or else the parts of a body as they come.
Upload = bytes | AsyncIterator[bytes]

_DISCARD_SECONDS = 5.0
# A PD proxy adds lists of KV blocks and token ids.
_MOST_FORWARDED_ITEMS = MOST_ITEMS + MOST_ITEMS // 4


async def read_upload(
    caller: Caller, upload: Upload, admission: Admission, memory: BodyMemory, forwarded: bool
) -> bytes | bytearray:
    if b"content-encoding" in caller.by_name:
        _check_encodings(caller.headers)
    if isinstance(upload, bytes):
        memory.grow(len(upload))
        return upload
    memory.expect(caller.body_size or 0)
    # Growing one buffer spreads the copying out, where a join would stop every stream for it.
    body, items, counted_to = bytearray(), 0, 0
    most = _MOST_FORWARDED_ITEMS if forwarded else MOST_ITEMS
    try:
        async with asyncio.timeout(admission.request_timeout):
            async for part in upload:
                # Bytes count as they come, so a client cannot take the budget by promising them.
                memory.grow(len(part))
                body += part
                if len(body) > most:
                    items, counted_to = items + count_items(body[counted_to:]), len(body)
                if items > most:
                    limit = f"{most} commas and opening brackets"
                    raise ProxyError(400, f"the request body is over the limit of {limit}")
    except TimeoutError:
        message = f"the request body did not arrive in {admission.request_timeout:g} s"
        raise ProxyError(408, message) from None
    return body


def refusal(
    caller: Caller, error: ProxyError, closes: bool = False, key: KeyUse | None = None
) -> Reply:
    """Make the reply. If the request was for an API, the log gets a line under the reply's id."""
    request_id = client_request_id(caller.headers) or new_id()
    headers = error_headers(error) + id_headers(request_id)
    if caller.path.startswith("/v1/") or caller.path in ROUTES or error.status == 403:
        report_refusal(caller.path, request_id, caller.host, error, key)
    if closes:
        headers.append((b"connection", b"close"))
    return Reply(Head(error.status, headers), nearest_route(caller.path).error_body(error))


async def discard_upload(upload: AsyncIterator[bytes], status: int) -> None:
    """Read on after a refusal, because closing with bytes unread could lose the answer."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(0 if status == 408 else _DISCARD_SECONDS):
            async for _ in upload:
                pass


def _check_encodings(headers: Headers) -> None:
    for name, value in headers:
        if name == b"content-encoding" and (encoding := value.decode("latin-1")) != "identity":
            message = f"engines cannot read a body with Content-Encoding {encoding!r:.40}"
            raise ProxyError(415, message)
