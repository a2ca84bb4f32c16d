"""One HTTP/1.1 connection to an engine. Replies are parsed in the protocol callback."""

import asyncio
from collections.abc import Callable
from typing import cast

import httptools

from proxy_core.errors import Cause, ProxyError, describe
from proxy_core.http.messages import Call, Head, Headers, for_client, header
from proxy_core.relay.leg import Leg

_REST_OF_HEAD = b"%b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n"
_END_OF_EVENT_AND_CHUNK = b"\n\n\r\n"
# This maps the total length of one HTTP chunk to the size line that the chunk must start with.
_SIZE_LINES = {len(line := b"%x\r\n" % size) + size + 2: line for size in range(1, 2048)}
# The parser buffers a header or a trailer of any length, so we have to set the limit.
_MOST_BYTES_WITHOUT_BODY = 2**20


class HttpLeg(Leg):
    """A leg that has an HTTP connection to itself, and pauses or aborts by acting on it."""

    connection: "Connection | None" = None

    def _throttling_changed(self) -> None:
        if self.connection and self.is_throttled:
            self.connection.transport.pause_reading()
        elif self.connection:
            self.connection.transport.resume_reading()

    def _abort(self) -> None:
        # Closing the connection is the only way to abort a request in vLLM.
        if self.connection:
            self.connection.close()


class Connection(asyncio.Protocol):
    """Sends one request at a time to an engine, and pushes the reply into that request's leg."""

    transport: asyncio.Transport

    def __init__(
        self, authority: str, on_reusable: Callable[["Connection"], None], path: str = ""
    ) -> None:
        """`path` comes before each call's target."""
        self._authority = authority.encode()
        self._head = b"POST " + path.encode() + _REST_OF_HEAD
        self._on_reusable = on_reusable
        self._leg: HttpLeg | None = None
        self._between_events: HttpLeg | None = None  # the leg, while an event has just ended
        self._headers: Headers = []
        self._chunks: list[bytes] = []
        self._in_reply = False
        self._ends_with_connection = False
        self._complete = False
        self._keep_alive = False
        self._bytes_without_body = 0
        self._was_idle = False  # an engine may close an idle connection just as we reuse it
        # The parser looks up its callbacks once. A built-in method runs no Python for each token.
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)

    def send(self, call: Call, leg: HttpLeg) -> None:
        self._leg, leg.connection = leg, self
        self._in_reply = self._ends_with_connection = self._complete = False
        self._bytes_without_body = 0
        head = self._head % (
            call.target,
            self._authority,
            call.body_size,
            b"".join(map(b"%b: %b\r\n".__mod__, call.headers)),
        )
        self.transport.writelines((head, *call.body))

    def close(self) -> None:
        self._detach()
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        # Nearly every read is one token in one chunk. Skipping the HTTP parser for a whole chunk
        # does not change that parser's state.
        if (
            (leg := self._between_events)
            and (lane := leg.lane)
            and data.endswith(_END_OF_EVENT_AND_CHUNK)
            and (size_line := _SIZE_LINES.get(len(data)))
            and data.startswith(size_line)
            and lane.take(data[len(size_line) : -2])
        ):
            return
        self._between_events, self._was_idle = None, False
        leg = self._leg
        if leg is None:
            self.close()
            return
        broken = None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            message = f"{leg.peer} did not answer in valid HTTP: {error}"
            broken = ProxyError(502, message, cause=Cause.FAILED)
        chunks = self._chunks
        self._bytes_without_body = 0 if chunks else self._bytes_without_body + len(data)
        if self._bytes_without_body > _MOST_BYTES_WITHOUT_BODY:
            message = f"{leg.peer} sent headers of over {_MOST_BYTES_WITHOUT_BODY} bytes"
            broken = ProxyError(502, message, cause=Cause.FAILED)
        if chunks:
            body = b"".join(chunks)
            chunks.clear()
            # If the read ends both an event and its chunk, the next read may take the fast path.
            if body.endswith(b"\n\n") and data.endswith(_END_OF_EVENT_AND_CHUNK):
                self._between_events = leg
            leg.push(body)
        if self._complete:
            self._finish(leg, reusable=self._keep_alive and not broken)
        elif broken:
            leg.fail(broken)

    def connection_lost(self, exc: Exception | None) -> None:
        del self._parser  # break the reference cycle, which only a garbage collection would free
        if not (leg := self._detach()):
            return
        if self._ends_with_connection and exc is None:
            leg.end()
            return
        when = "in the middle of its reply" if self._in_reply else "without replying"
        why = f": {describe(exc)}" if exc else ""
        cause = Cause.STALE if self._was_idle else Cause.DIED
        leg.end(ProxyError(502, f"{leg.peer} closed the connection {when}{why}", cause=cause))

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second reply to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._in_reply:
            self._headers.append((name.lower(), value.strip()))

    def on_headers_complete(self) -> None:
        headers, self._headers = self._headers, []
        status = self._parser.get_status_code()
        if status >= 200 and self._leg:
            self._in_reply = True
            self._ends_with_connection = not (
                header(headers, b"content-length") or header(headers, b"transfer-encoding")
            )
            self._leg.begin(Head(status, for_client(headers)))

    def on_message_complete(self) -> None:
        self._complete = self._in_reply
        self._keep_alive = self._parser.should_keep_alive()

    def _finish(self, leg: HttpLeg, reusable: bool) -> None:
        self._detach()
        # An engine may refuse a request before reading all of it. Unsent bytes rule out reuse.
        if reusable and not (self.transport.is_closing() or self.transport.get_write_buffer_size()):
            self.transport.resume_reading()
            self._was_idle = True
            self._on_reusable(self)
        else:
            self.close()
        leg.end()

    def _detach(self) -> HttpLeg | None:
        leg, self._leg, self._between_events = self._leg, None, None
        if leg:
            leg.connection = None
        return leg
