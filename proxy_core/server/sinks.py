"""The sink that answers an HTTP client."""

from collections.abc import Callable
from typing import Protocol

from proxy_core.api.reader import Sift
from proxy_core.api.route import StreamSoFar, error_headers
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange, id_headers
from proxy_core.exchange.holdings import Holder
from proxy_core.exchange.public_errors import last_events, public_error, public_reply
from proxy_core.http.messages import Head, Headers, Reply
from proxy_core.relay.lane import ClientLane, Lane, Rewrite
from proxy_core.relay.leg import Source
from proxy_core.relay.write_batch import Write, WriteBatch

# An nginx in front of us would otherwise collect tokens before it passes them on.
_UNBUFFERED = (b"x-accel-buffering", b"no")


class Responder(Protocol):
    """Puts one reply on the wire. The short cut has one, and Quart's API routes have another."""

    @property
    def write_chunk(self) -> Write:
        """The write batch calls this with each token of a lane, framed as an HTTP/1.1 chunk."""

    async def send(self, status: int, headers: Headers, body: bytes) -> None: ...

    def begin(self, status: int, headers: Headers, source: Source) -> None: ...

    def write(self, events: bytes) -> None: ...

    async def finish(self) -> None: ...


class HttpSink:
    """Decides what one client is told, and has a responder send it."""

    takes_notes = False
    unsent: Reply | None = None  # a reply to a tenant that may have to be delayed
    _is_muted = False  # its request has just given way, and only the refusal may be sent

    def __init__(
        self, exchange: Exchange, responder: Responder, batch: WriteBatch, holder: Holder | None
    ) -> None:
        self._holder = holder
        self._exchange, self._responder, self._batch = exchange, responder, batch
        self._added: Headers = []
        self._has_started = False

    def add_headers(self, headers: Headers) -> None:
        """These go into the reply's head, in place of any others of the same names."""
        self._added += headers

    def write(self, events: bytes) -> None:
        if not self._is_muted:
            self._responder.write(events)

    def lane(
        self, sift: Sift, on_notes: Callable[[list[bytes]], None], rewrite: Rewrite | None
    ) -> Lane | None:
        if self._is_muted:
            return None
        return ClientLane(self._batch, self._responder.write_chunk, sift, on_notes, rewrite)

    async def send(self, reply: Reply) -> None:
        reply = public_reply(reply)
        status, headers = reply.head.status, self._headers(reply.head)
        if self._holder:
            if status >= 400 or not self._exchange.route.runs_model:
                self.unsent = Reply(Head(status, headers), reply.body)
                return
            self._holder.commit(is_stream=False)
        await self._responder.send(status, headers, reply.body)

    def begin(self, head: Head, source: Source) -> None:
        if self._holder and not self._holder.commit(is_stream=True):
            self._is_muted = True
            return
        headers = self._headers(head)
        if _UNBUFFERED not in headers:
            headers.append(_UNBUFFERED)
        self._has_started = True
        self._responder.begin(head.status, headers, source)

    async def finish(self) -> None:
        await self._responder.finish()

    async def fail(self, error: ProxyError, sent: StreamSoFar) -> None:
        if self._has_started:
            self.write(last_events(self._exchange, error, sent))
            await self.finish()
        else:
            error = public_error(error)
            body = self._exchange.route.error_body(error)
            await self.send(Reply(Head(error.status, error_headers(error)), body))

    def _headers(self, head: Head) -> Headers:
        headers = [*head.headers, *id_headers(self._exchange.public_id)]
        if not self._added:
            return headers
        names = {name for name, _ in self._added}
        return [pair for pair in headers if pair[0] not in names] + self._added
