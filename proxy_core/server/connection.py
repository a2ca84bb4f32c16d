"""One client's connection, whose requests take the short cut or go to Hypercorn."""

import asyncio
import contextlib
import logging
import math
import select
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, cast

from proxy_core.api import COMPLETIONS
from proxy_core.api.route import error_headers
from proxy_core.errors import ProxyError
from proxy_core.exchange.standing import Standing
from proxy_core.relay.leg import Source
from proxy_core.relay.write_batch import WriteBatch
from registry import clock
from registry.address import Address

log = logging.getLogger(__name__)

LONGEST_HEAD = 2**14
_MOST_UNREAD = 2**18
_MOST_JOINED = 2**14
_LAST_WORDS_SECONDS = 0.1
_HALF_OPEN_SECONDS = 0.25


class ClientConnection(asyncio.Protocol):
    """Buffers what a client sends, and serves it in one task at a time.

    The task is cancelled when the client leaves.
    """

    transport: asyncio.Transport
    closes_when_idle = False
    is_sent_away = False  # its next reply is to say that it is the last
    _go_away: Callable[[bool], None] | None = None  # says so in HTTP/2
    _closing_since = math.inf

    # These are kept only with tenants.
    standing: Standing | None = None  # that of its latest request
    answered_at: float | None = None  # when it last got a refusal, or an answer with no model
    lingering = 0  # its answers that are being delayed
    _hurry: asyncio.Event | None = None

    def __init__(
        self,
        serve: Callable[["ClientConnection"], Awaitable[None]],
        write_batch: WriteBatch,
        patience: float,
        on_lost: Callable[["ClientConnection"], None],
    ) -> None:
        """`serve` reads and answers one request, or all of them if they are in HTTP/2."""
        self.write_batch = write_batch
        self.requests = 0  # those that were admitted, and have not ended
        self.active_at = clock.now()
        self.is_behind = False  # it reads more slowly than we write
        self._serve, self._patience, self._on_lost = serve, patience, on_lost
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._unread: deque[bytes] = deque()
        self._unread_size = 0
        self._has_more, self._caught_up = asyncio.Event(), asyncio.Event()
        self._source: Source | None = None
        self._is_idle, self._has_asked = True, False
        self._is_half_closed = self._is_gone = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.write = self.transport.write
        self.peer = _address(transport.get_extra_info("peername"))
        self.own = _address(transport.get_extra_info("sockname"))
        self.is_tls = transport.get_extra_info("ssl_object") is not None
        self._timer = self._loop.call_later(self._patience, self._close_if_idle)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        if unread and len(unread[-1]) < LONGEST_HEAD:
            unread[-1] += data
        else:
            unread.append(data)
        self._unread_size += len(data)
        if self._unread_size > _MOST_UNREAD:
            self.transport.pause_reading()
        if self._task:
            self._has_more.set()
        elif not self._is_gone:
            self._task = self._loop.create_task(self._serve_next())

    def pause_writing(self) -> None:
        self.is_behind = True
        self._caught_up.clear()
        if self._source:
            self._source.pause_reading()

    def resume_writing(self) -> None:
        self.is_behind = False
        self._caught_up.set()
        if self._source:
            self._source.resume_reading()

    def eof_received(self) -> bool:
        if self.requests or not self._task or self.is_tls:
            self.close()
            return False
        # A probe that is piped into `nc` closes its side at once, and still expects the answer.
        self._is_half_closed = True
        self._loop.call_later(_HALF_OPEN_SECONDS, self.close)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_task()
        self._timer.cancel()
        self._on_lost(self)

    def peek(self) -> bytes:
        """Return the first unread bytes: all that have come, or at least LONGEST_HEAD."""
        unread = self._unread
        while len(unread) > 1 and len(unread[0]) < LONGEST_HEAD:
            unread.appendleft(unread.popleft() + unread.popleft())
        return unread[0] if unread else b""

    def take(self, most: int) -> bytes:
        """Remove and return the start of what `peek` has returned."""
        data = self._unread.popleft()
        if len(data) > most:
            self._unread.appendleft(data[most:])
            data = data[:most]
        if self._unread_size > _MOST_UNREAD >= self._unread_size - len(data):
            self.transport.resume_reading()
        self._unread_size -= len(data)
        return data

    def put_back(self, data: bytes) -> None:
        if data:
            self._unread.appendleft(data)
            self._unread_size += len(data)

    async def read(self, most: int) -> bytes:
        while not self._unread:
            await self.until_more()
        return self.take(most)

    async def until_more(self) -> None:
        self._has_more.clear()
        await self._has_more.wait()

    def write_soon(self, data: bytes) -> None:
        """Write at the end of this turn, in one piece with what came just before."""
        batch = self.write_batch
        writes, chunks = batch.writes, batch.chunks
        if not writes:
            batch.flush_soon()
        while writes and writes[-1] is self.write and len(chunks[-1]) + len(data) <= _MOST_JOINED:
            writes.pop()
            data = chunks.pop() + data
        writes.append(self.write)
        chunks.append(data)

    async def until_caught_up(self) -> None:
        if self.is_behind:
            await self._caught_up.wait()

    def throttle(self, source: Source) -> None:
        """Until this request ends, stop the source from reading while the client is behind."""
        self._source = source
        if self.is_behind:
            source.pause_reading()

    def has_unsent_bytes(self) -> bool:
        self.write_batch.flush()
        if self.transport.is_closing():
            return bool(self.transport.get_write_buffer_size())
        # A TLS transport does not count the bytes that it has passed to the TCP transport. That
        # transport buffers bytes only while the socket is full, so we also poll the socket.
        poller = select.poll()
        poller.register(self.transport.get_extra_info("socket").fileno(), select.POLLOUT)
        return bool(self.transport.get_write_buffer_size()) or not poller.poll(0)

    @property
    def unwanted_since(self) -> float:
        """A storm over HTTP/2 may never let its connection become idle."""
        return min(self.active_at, self._closing_since)

    def is_sending(self) -> bool:
        """Unlike `has_unsent_bytes`, this can be asked before the connection is made."""
        return self._has_asked and self.has_unsent_bytes()

    def set_idle(self, is_idle: bool) -> None:
        """A connection is idle until the whole head of a request has come."""
        if is_idle != self._is_idle:
            self._is_idle, self._has_asked, self.active_at = is_idle, True, clock.now()
            if is_idle and self.closes_when_idle:
                self.close()

    def note_admitted(self) -> None:
        self.requests += 1
        if self._is_half_closed:  # for a request to a model, this means that the client has left
            self.close()

    def note_ended(self) -> None:
        self.requests -= 1
        self.active_at = clock.now()

    def note_tenant(self, standing: Standing) -> None:
        self.standing = standing

    def note_answered(self) -> None:
        self.answered_at = clock.now()

    def note_silent_for(self, seconds: float) -> None:
        self.active_at = clock.now() - seconds

    async def linger(self, seconds: float) -> None:
        """Wait so long before an answer, unless the connection is to be closed."""
        if self.closes_when_idle:
            return
        self._hurry = self._hurry or asyncio.Event()
        self.lingering += 1
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._hurry.wait()
        finally:
            self.lingering -= 1

    def close(self) -> None:
        self.write_batch.flush()
        self.transport.close()
        self._end_task()

    def close_when_idle(self) -> None:
        self.closes_when_idle, self._closing_since = True, min(self._closing_since, clock.now())
        if self._hurry:
            self._hurry.set()
        if self._is_idle:
            self.close()

    def send_away(self, even_if_busy: bool = False) -> None:
        """Have the client stop using this connection. Closing it could lose a request."""
        self.is_sent_away = True
        if self._go_away:
            self._go_away(even_if_busy)

    def on_send_away(self, go_away: Callable[[bool], None]) -> None:
        self._go_away = go_away

    def turn_away(self, why: ProxyError) -> None:
        """Close a connection that has no open request, unless a reply is still being sent."""
        if self.transport.is_closing() or self.has_unsent_bytes():
            return
        if not self._has_asked:
            # Clients may retry when a reused connection closes, but a new one needs an error reply.
            body = COMPLETIONS.error_body(why)
            head = b"".join(b"%b: %b\r\n" % pair for pair in error_headers(why))
            self.write(
                b"HTTP/1.1 %d \r\n%bconnection: close\r\ncontent-length: %d\r\n\r\n%b"
                % (why.status, head, len(body), body)
            )
        self.close()
        # Closing a TLS transport waits for the client's close_notify, so limit that wait.
        self._loop.call_later(_LAST_WORDS_SECONDS, self.transport.abort)

    async def _serve_next(self) -> None:
        try:
            await self.until_caught_up()
            await self._serve(self)
        except asyncio.CancelledError:
            self.close()  # the error goes no further, since its traceback refers to the prompt
        except Exception:
            log.exception("bug while serving a connection")
            self.close()
        self._task = self._source = self._go_away = None
        self.set_idle(True)
        if self._unread and not self._is_gone:
            self._task = self._loop.create_task(self._serve_next())
        elif self._is_half_closed:
            self.close()

    def _end_task(self) -> None:
        # A second cancellation would interrupt the task's cleaning up.
        if self._task and not self._is_gone:
            self._task.cancel()
        self._is_gone, self.is_behind = True, False
        self._caught_up.set()

    def _close_if_idle(self) -> None:
        # One timer that checks and starts again costs less than a timer for each request.
        left = self._patience - (clock.now() - self.active_at if self._is_idle else 0)
        if left > 0:
            self._timer = self._loop.call_later(left, self._close_if_idle)
        else:
            self.close()
            self._timer = self._loop.call_later(self._patience, self.transport.abort)


def _address(name: Any) -> Address:
    """A socket that has just been reset has no name."""
    return Address(name[0].removeprefix("::ffff:"), name[1]) if name else Address("", 0)
