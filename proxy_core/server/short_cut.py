"""The short cut past Hypercorn and Quart, for plain HTTP/1.1 requests to the API routes.

A request is plain if it is a POST to the exact path of an API route, if httptools finds no fault
in its head, and if only a Content-Length says where its body ends. We take no byte of any other
request, and Hypercorn reads it from its start. So each request is framed by one parser alone, and
it is always Hypercorn that answers a malformed one.
"""

import email.utils
import functools
import re
import time
from types import SimpleNamespace
from typing import Self

import httptools

from proxy_core.http.events import framed
from proxy_core.http.messages import Headers
from proxy_core.relay.leg import Source
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.bodies import Upload, discard_upload
from proxy_core.server.callers import Caller
from proxy_core.server.connection import LONGEST_HEAD, ClientConnection
from proxy_core.server.intake import Intake
from registry.address import Address

_START = b"POST /"
# httptools would also take several spaces here, and the protocols RTSP and ICE.
_REQUEST_LINE = re.compile(rb"POST (/[\w/]+)(?:\?([!-~]*))? HTTP/1\.1\r\n")
# Hypercorn takes a bare line feed as the end of a line, so a head may end in one.
_BLANK_LINE = re.compile(rb"\n\r?\n")
_ONLY_ONCE = (b"host", b"content-length", b"connection", b"expect")
_CLOSE = (b"connection", b"close")
_LARGE_REPLY = 2**16


def parse_plain(head: bytes, host: str, own: Address) -> Caller | None:
    """Parse the bytes up to and with the first blank line. Return None unless they are plain."""
    if not (line := _REQUEST_LINE.match(head)):
        return None
    headers: Headers = []

    def on_header(name: bytes, value: bytes) -> None:
        headers.append((name.lower(), value.strip()))

    try:
        httptools.HttpRequestParser(SimpleNamespace(on_header=on_header)).feed_data(head)
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    by_name = dict(reversed(headers))
    if b"transfer-encoding" in by_name or b"upgrade" in by_name or b"host" not in by_name:
        return None
    if len(by_name) < len(headers):
        names = [name for name, _ in headers]
        if any(names.count(name) > 1 for name in _ONLY_ONCE):
            return None
    length = by_name.get(b"content-length", b"0")
    if not (
        length.isdigit()
        and len(length) < 19
        and by_name.get(b"connection", b"close").lower() in (b"keep-alive", b"close")
        and by_name.get(b"expect", b"100-continue").lower() == b"100-continue"
    ):
        return None
    return Caller("POST", line[1].decode(), line[2] or b"", "1.1", headers, by_name, host, own)


async def take_short_cut(client: ClientConnection, intake: Intake, acceptor: Acceptor) -> bool:
    """Serve the connection's next request if it is plain. Otherwise leave it, and return False."""
    while not (end := _BLANK_LINE.search(data := client.peek(), 0, LONGEST_HEAD)):
        if len(data) >= LONGEST_HEAD or not _START.startswith(data[: len(_START)]):
            return False
        await client.until_more()
    caller = parse_plain(data[: end.end()], client.peer.host, client.own)
    if not (caller and (route := intake.routes.get(caller.path))):
        return False
    client.take(end.end())
    client.set_idle(False)
    del data, end  # they may refer to a large part of the body
    if b"expect" in caller.by_name:
        client.write_soon(b"HTTP/1.1 100 \r\n\r\n")

    closes = caller.by_name.get(b"connection", b"").lower() == b"close"
    added = intake.web_pages.cors_headers(caller) + ([_CLOSE] if closes else [])
    request = _PlainRequest(client, int(caller.by_name.get(b"content-length", 0)), added)
    upload = request.upload()
    refusal = intake.keep_pages_out(caller) or await intake.serve(
        route, caller, upload, request, client, acceptor
    )
    if refusal:
        del upload
        status, headers = refusal.head.status, refusal.head.headers
        await intake.delayed_answers.delay(caller, client, acceptor, status)
        await request.send(status, [one for one in headers if one not in added], refusal.body)
        await discard_upload(request, status)
        closes = closes or _CLOSE in headers
    # The rest of a body must never be read as the next request.
    if closes or request.unread:
        client.close()
    return True


class _PlainRequest:
    """Yields the parts of one request's body, and is the responder for its reply."""

    def __init__(self, client: ClientConnection, body_size: int, added: Headers) -> None:
        self._client, self.unread, self._added = client, body_size, added
        self.write_chunk = client.write

    def upload(self) -> Upload:
        if not 0 < self.unread <= len(self._client.peek()):
            return self
        size, self.unread = self.unread, 0
        return self._client.take(size)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if not self.unread:
            raise StopAsyncIteration
        part = await self._client.read(self.unread)
        self.unread -= len(part)
        return part

    async def send(self, status: int, headers: Headers, body: bytes) -> None:
        self._write_head(status, headers, b"content-length: %d" % len(body))
        self._client.write_soon(body)
        if len(body) > _LARGE_REPLY:
            # Only the transport can tell us that the client is behind.
            self._client.write_batch.flush()
        await self._client.until_caught_up()

    def begin(self, status: int, headers: Headers, source: Source) -> None:
        self._write_head(status, headers, b"transfer-encoding: chunked")
        self._client.throttle(source)

    def write(self, events: bytes) -> None:
        if events:  # an empty chunk would end the reply
            self._client.write_soon(framed(events))

    async def finish(self) -> None:
        self._client.write_soon(b"0\r\n\r\n")
        await self._client.until_caught_up()

    def _write_head(self, status: int, headers: Headers, framing: bytes) -> None:
        headers = headers + self._added
        if self._client.is_sent_away:
            self._client.close_when_idle()
        if self._client.closes_when_idle and _CLOSE not in headers:
            headers.append(_CLOSE)
        lines = b"".join([b"%b: %b\r\n" % pair for pair in headers])
        if not lines.count(b"\n") == lines.count(b"\r") == len(headers):
            raise ValueError("a reply's header has a line break in it")
        head = b"HTTP/1.1 %d \r\n%b%b\r\ndate: %b\r\n\r\n"
        self._client.write_soon(head % (status, lines, framing, _date(int(time.time()))))


@functools.lru_cache(1)
def _date(second: int) -> bytes:
    return email.utils.formatdate(second, usegmt=True).encode()
