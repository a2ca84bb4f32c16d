"""Running a request as one request for each of its sequences, and answering as one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from pd_proxy.request.keep_alive import COMMENT
from pd_proxy.splitting.merge import Merger
from pd_proxy.splitting.parts import Part
from proxy_core.api.events import Ending
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Source
from proxy_core.relay.sink import StreamSink
from proxy_core.vllm.sifting import Sift

_PARTS_AT_ONCE = 32

PartHandler = Callable[[Part, Exchange, StreamSink], Awaitable[Reply | Ending]]


class SplitRequest:
    """Runs the parts of a request. The first that fails ends the others, and is the answer."""

    def __init__(self, exchange: Exchange, sink: StreamSink, run_one: PartHandler) -> None:
        self.merger = Merger()
        self.sink = sink
        self._exchange = exchange
        self._run_one = run_one
        self._sources: set[Source] = set()
        self._head: Head | None = None
        self._starting = asyncio.Lock()
        self._streaming = self._paused = False
        self._outcome: asyncio.Future[Reply | Ending | None] = asyncio.Future()

    async def run(self, parts: Iterator[Part], slots: float) -> Reply | Ending:
        """Run at most `slots` parts at once, so that one request cannot fill a queue."""
        at_once = int(max(1, min(slots, _PARTS_AT_ONCE)))
        workers = [asyncio.create_task(self._work(parts)) for _ in range(at_once)]
        finished = asyncio.gather(*workers, return_exceptions=True)
        finished.add_done_callback(lambda _: self.settle(None))
        try:
            failure = await self._outcome
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        if isinstance(failure, Reply) and self._streaming:
            raise ProxyError.refused("an engine", failure.head.status, failure.body)
        if failure:
            return failure
        if self._streaming:
            self.sink.write(self.merger.last_events())
            return Ending.DONE
        assert self._head is not None
        return Reply(self._head, self.merger.reply())

    def settle(self, outcome: Reply | Ending | Exception | None) -> None:
        if self._outcome.done():
            return
        if isinstance(outcome, Exception):
            self._outcome.set_exception(outcome)
        else:
            self._outcome.set_result(outcome)

    async def start_stream(self, head: Head, source: Source) -> None:
        async with self._starting:
            if not self._streaming:
                self._streaming = True
                await self.sink.start(head, self)
        self._sources.add(source)

    def write(self, part: Part, source: Source | None, events: bytes) -> None:
        if self._outcome.done():
            return
        try:
            if merged := (events if events == COMMENT else self.merger.events(part, events)):
                self.sink.write(merged)
        except ProxyError as error:
            self.settle(error)
        # A part that began after the client fell behind has missed `pause`.
        if self._paused and source:
            source.pause_reading()

    def pause_reading(self) -> None:
        self._paused = True
        for source in self._sources:
            source.pause_reading()

    def resume_reading(self) -> None:
        self._paused = False
        for source in self._sources:
            source.resume_reading()

    async def _work(self, parts: Iterator[Part]) -> None:
        try:
            while not self._outcome.done() and (part := next(parts, None)):
                await self._run_part(part)
        except Exception as error:
            self.settle(error)

    async def _run_part(self, part: Part) -> None:
        exchange = self._exchange.aside().with_body(part.body)
        sink = _PartSink(self, part)
        try:
            result = await self._run_one(part, exchange, sink)
        finally:
            self._sources.discard(sink.source)
            self._exchange.calls.merge(exchange.calls.via)
        if isinstance(result, Reply) and result.head.status == 200:
            self._head = result.head
            self.merger.add_reply(part, result.body)
        elif result is not Ending.DONE:
            self.settle(result)


class _PartSink:
    """Passes one part's events to the whole request, which merges them."""

    def __init__(self, whole: SplitRequest, part: Part) -> None:
        self.source: Source | None = None
        self._whole = whole
        self._part = part

    async def start(self, head: Head, source: Source) -> None:
        self.source = source
        await self._whole.start_stream(head, source)

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane | None:
        return None

    def write(self, events: bytes) -> None:
        self._whole.write(self._part, self.source, events)
