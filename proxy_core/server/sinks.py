"""Sinks that answer an HTTP client."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

from hypercorn.typing import ASGISendCallable

from proxy_core.api.route import error_headers
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.public_errors import last_events, public_error, public_reply
from proxy_core.exchange.sent_events import SentEvents
from proxy_core.http.messages import REQUEST_ID, Head, Headers, Reply
from proxy_core.relay.lane import ClientLane, Lane
from proxy_core.relay.leg import Source
from proxy_core.server.connection import ClientConnection
from proxy_core.vllm.sifting import Sift

_BACKLOG_BYTES = 64 * 1024
# An nginx in front of us would otherwise collect tokens before it passes them on.
_UNBUFFERED = (b"x-accel-buffering", b"no")


class HttpSink(ABC):
    """Answers one HTTP request. Hypercorn writes the head and end, and a subclass the events."""

    write: Callable[[bytes], None]

    def __init__(self, send: ASGISendCallable, exchange: Exchange) -> None:
        self._send = send
        self._exchange = exchange
        self._sent = SentEvents(exchange.route)
        self._source: Source | None = None

    @abstractmethod
    def close(self) -> None: ...

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane | None:
        return None

    async def send(self, reply: Reply) -> None:
        reply = public_reply(reply)
        await self._send_head(reply.head, [(b"content-length", b"%d" % len(reply.body))])
        await self._send_body(reply.body, more=False)

    async def start(self, head: Head, source: Source) -> None:
        await self._send_head(head, [] if _UNBUFFERED in head.headers else [_UNBUFFERED])
        self._source = source

    async def finish(self) -> None:
        await self._send_body(b"", more=False)

    async def fail(self, error: ProxyError) -> None:
        route = self._exchange.route
        if self._source is None:
            error = public_error(error)
            await self.send(
                Reply(Head(error.status, error_headers(error)), route.error_body(error))
            )
        else:
            self.write(last_events(self._exchange, error, self._sent.so_far()))
            await self.finish()

    async def _send_head(self, head: Head, extra: Headers) -> None:
        request_id = (REQUEST_ID, self._exchange.public_id)
        headers = [*head.headers, *extra, request_id]
        if ours := self._exchange.reply_headers:
            names = {name for name, _ in ours}
            headers = [pair for pair in headers if pair[0] not in names] + ours
        await self._send({"type": "http.response.start", "status": head.status, "headers": headers})

    async def _send_body(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


class DirectSink(HttpSink):
    """For HTTP/1.1: writes each chunk straight to the client's transport, with no task switch.

    h11 keeps no state between the chunks of a body, so it does not miss having seen them.
    """

    def __init__(self, send: ASGISendCallable, exchange: Exchange, client: ClientConnection):
        super().__init__(send, exchange)
        self._client = client
        self.write = self._sent.counting(client.write_chunk_soon)

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane:
        client, on_notes = self._client, self._sent.counting_notes(on_notes)
        return ClientLane(client.write_batch, client.transport.write, sift, on_notes)

    async def start(self, head: Head, source: Source) -> None:
        await super().start(head, source)
        self._client.throttle(source)

    def close(self) -> None:
        self._client.let_go(self._source)


class AsgiSink(HttpSink):
    """For HTTP/2 and HTTP/1.0: writes through Hypercorn, in a task that runs while it has work."""

    def __init__(self, send: ASGISendCallable, exchange: Exchange) -> None:
        super().__init__(send, exchange)
        self.write = self._sent.counting(self._queue)
        self._backlog = bytearray()
        self._writer: asyncio.Task[None] | None = None

    def _queue(self, events: bytes) -> None:
        self._backlog += events
        if len(self._backlog) > _BACKLOG_BYTES and self._source:
            self._source.pause_reading()
        if self._writer is None:
            self._writer = asyncio.create_task(self._write_backlog())

    async def finish(self) -> None:
        if self._writer:
            await self._writer
        await super().finish()

    def close(self) -> None:
        if self._writer:
            self._writer.cancel()

    async def _write_backlog(self) -> None:
        while self._backlog:
            events = bytes(self._backlog)
            self._backlog.clear()
            if len(events) > _BACKLOG_BYTES and self._source:
                self._source.resume_reading()
            await self._send_body(events, more=True)
        self._writer = None
