"""Sending comments on a silent stream, so that nothing on the way takes it for dead."""

import asyncio
import functools
from collections.abc import Callable

from proxy_core.api.events import Ending
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.exchanges import Handler
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Source
from proxy_core.relay.sink import StreamSink
from proxy_core.vllm import refusals
from proxy_core.vllm.sifting import Sift
from proxy_core.vllm.token_ids import showed_something
from registry import clock

COMMENT = b": keep-alive\n\n"

_HEAD = Head(200, [(b"content-type", b"text/event-stream; charset=utf-8")])
# A timer may fire this much early.
_SLACK = 0.002


class KeepAlive:
    """Wraps the client's sink for one request, and notes when something last reached it.

    Everything else that writes to the sink writes whole events, so a comment lands between two.
    """

    def __init__(self, exchange: Exchange, sink: StreamSink, interval: float) -> None:
        self._exchange = exchange
        self._sink = sink
        self._interval = interval
        self._source: Source | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._own_head: asyncio.Task[None] | None = None  # set if we did not wait for an engine's
        self._paused = False
        self._sent_at = clock.now()

    async def run(self, handler: Handler) -> Reply | Ending:
        """Once we have sent a head, a reply that is no stream can only be raised as an error."""
        self._look_after(self._interval)
        try:
            result = await self._handle(handler)
        finally:
            if self._own_head:
                self._own_head.cancel()
            # The client's sink refers to us, and the cycle would keep the prompt until a full GC.
            del self._sink, self._exchange
            self._source = None
        if not (self._own_head and isinstance(result, Reply)):
            return result
        if result.head.status == 200:
            raise ProxyError(502, "an engine did not stream its reply")
        raise refusals.as_error(result.head.status, result.body)

    async def start(self, head: Head, source: Source) -> None:
        self._stop_looking()
        self._source = source
        if self._own_head:
            await asyncio.shield(self._own_head)
        else:
            await self._sink.start(head, self)
        if self._paused:
            source.pause_reading()
        self._look_after(self._interval)

    def write(self, events: bytes) -> None:
        self._sent_at = clock.now()
        self._sink.write(events)

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane | None:
        return self._sink.lane(sift, functools.partial(self._note, on_notes))

    def pause_reading(self) -> None:
        self._paused = True
        if self._source:
            self._source.pause_reading()

    def resume_reading(self) -> None:
        self._paused = False
        if self._source:
            self._source.resume_reading()

    def _note(self, on_notes: Callable[[list[bytes]], None], notes: list[bytes]) -> None:
        if any(map(showed_something, notes)):
            self._sent_at = clock.now()
        on_notes(notes)

    async def _handle(self, handler: Handler) -> Reply | Ending:
        try:
            return await handler(self._exchange, self)
        finally:
            self._stop_looking()
            # The sink must know whether it has sent a head, before it is told of an error.
            if self._own_head and not _has_client_left():
                await self._own_head

    def _look_after(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _stop_looking(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _look(self) -> None:
        left = self._sent_at + self._interval - clock.now()
        if left > _SLACK:
            self._look_after(left)
            return
        self._look_after(self._interval)
        if not (self._source or self._own_head):
            self._own_head = asyncio.create_task(self._send_head())
        elif not self._paused and (not self._own_head or self._own_head.done()):
            self._sink.write(COMMENT)

    async def _send_head(self) -> None:
        await self._sink.start(_HEAD, self)
        self._sink.write(COMMENT)


def _has_client_left() -> bool:
    task = asyncio.current_task()
    return bool(task and task.cancelling())
