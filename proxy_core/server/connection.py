"""One client's connection, below Hypercorn."""

import asyncio
import select
from collections.abc import Callable, Mapping
from typing import Any, cast

from proxy_core.api import COMPLETIONS
from proxy_core.api.route import error_headers
from proxy_core.errors import ProxyError
from proxy_core.relay.leg import Source
from proxy_core.relay.write_batch import WriteBatch
from registry import clock

STATE_KEY = "lockstep.connection"
_LAST_WORDS_SECONDS = 0.1
_MOST_JOINED = 2**16


class ClientConnection(asyncio.StreamReaderProtocol):
    """A client's asyncio protocol, which notices when the client reads slowly or disconnects."""

    transport: asyncio.Transport

    def __init__(
        self,
        serve: Callable[..., Any],
        write_batch: WriteBatch,
        patience: float,
        on_lost: Callable[["ClientConnection"], None],
    ) -> None:
        super().__init__(asyncio.StreamReader(), serve)
        self.write_batch = write_batch
        self.on_gone: set[Callable[[], object]] = set()
        # This source writes straight to the transport, so we pause it: Hypercorn cannot.
        self._source: Source | None = None
        self._on_lost = on_lost
        self.requests = 0  # those that were admitted, and have not ended
        self.active_at = clock.now()
        self._patience = patience
        self._has_asked = False

    @staticmethod
    def of(scope: Mapping[str, Any]) -> "ClientConnection":
        return cast(ClientConnection, scope["state"][STATE_KEY])

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # Hypercorn's idle timeout does not cover an HTTP/2 connection that never sends a request.
        self._first_request_due = asyncio.get_running_loop().call_later(
            self._patience, self.transport.abort
        )
        super().connection_made(transport)

    def note_request(self) -> None:
        self._first_request_due.cancel()
        self._has_asked, self.active_at = True, clock.now()

    def note_admitted(self) -> None:
        self.requests += 1

    def note_ended(self) -> None:
        self.requests -= 1
        self.active_at = clock.now()

    def throttle(self, source: Source) -> None:
        """From now on, pause this source while the client is behind."""
        self._source = source

    def let_go(self, source: Source | None) -> None:
        # The connection may have moved on to its next request already.
        if self._source is source:
            self._source = None

    def write_soon(self, data: bytes) -> None:
        """Write at the end of this turn, in one piece with what we were given just before."""
        # A large amount goes to the transport at once, so that it can pause the writer.
        if len(data) > _MOST_JOINED:
            self.flush()
            self.transport.write(data)
        elif data and self._join(data) > _MOST_JOINED:
            self.flush()

    def write_chunk_soon(self, data: bytes) -> None:
        self._join(b"%x\r\n%b\r\n" % (len(data), data))

    def _join(self, data: bytes) -> int:
        """Add to our write if it is the last in the batch, or start one. Return its size."""
        batch = self.write_batch
        joined: object = batch.chunks[-1] if batch.chunks else None
        if not (isinstance(joined, bytearray) and batch.writes[-1] == self.transport.write):
            joined = bytearray()
            batch.add_all([self.transport.write], [cast(bytes, joined)])
        joined += data
        return len(joined)

    def flush(self) -> None:
        self.write_batch.flush()

    def close(self) -> None:
        self.flush()
        self.transport.close()

    def turn_away(self, why: ProxyError) -> None:
        """Close a connection that has no open request, unless a reply is still being sent."""
        if self.transport.is_closing() or self.has_unsent_bytes():
            return
        if not self._has_asked:
            # Clients may retry when a reused connection closes, but a new one needs an error reply.
            body = COMPLETIONS.error_body(why)
            head = b"".join(b"%b: %b\r\n" % pair for pair in error_headers(why))
            self.transport.write(
                b"HTTP/1.1 %d \r\n%bconnection: close\r\ncontent-length: %d\r\n\r\n%b"
                % (why.status, head, len(body), body)
            )
        self.close()
        # Closing a TLS transport waits for the client's close_notify, so limit that wait.
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, self.transport.abort)

    def has_unsent_bytes(self) -> bool:
        self.flush()
        if self.transport.is_closing():
            return bool(self.transport.get_write_buffer_size())
        # A TLS transport does not count the bytes that it has passed to the TCP transport. That
        # transport buffers bytes only while the socket is full, so we also poll the socket.
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLOUT)
        return bool(self.transport.get_write_buffer_size()) or not poller.poll(0)

    def pause_writing(self) -> None:
        super().pause_writing()
        if self._source:
            self._source.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._source:
            self._source.resume_reading()

    def eof_received(self) -> bool | None:
        self._gone()
        # A TLS connection cannot stay half open.
        return super().eof_received() and not self.transport.get_extra_info("ssl_object")

    def connection_lost(self, exc: Exception | None) -> None:
        self._gone()
        self._first_request_due.cancel()
        self._on_lost(self)
        # Hypercorn handles only a reset, and would log a timeout or an unreachable host as a bug.
        super().connection_lost(ConnectionResetError(str(exc)) if isinstance(exc, OSError) else exc)

    def _gone(self) -> None:
        # Hypercorn stops reading if any byte follows the request, and then misses the disconnect.
        while self.on_gone:
            self.on_gone.pop()()
