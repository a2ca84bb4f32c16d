"""Running a request as one request for each of its sequences, and answering as one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator

from pd_proxy.filters.base import Filter
from pd_proxy.splitting.merge import Merger
from pd_proxy.splitting.native_merge import NativeMerger
from pd_proxy.splitting.parts import Part
from proxy_core.api import NATIVE
from proxy_core.api.events import Ending, Event
from proxy_core.api.reader import Reader
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.stream import ParsedReply

_PARTS_AT_ONCE = 32

# It must pass the part's events through the filter.
PartHandler = Callable[[Part, Filter], Awaitable[Reply | Ending]]


class SplitRequest:
    """Runs the parts of a request. The first that fails ends the others, and is the answer."""

    def __init__(self, run_one: PartHandler, reader: Reader) -> None:
        self._run_one, self._reader = run_one, reader
        self._merger = (
            NativeMerger() if reader.route is NATIVE else Merger(not reader.route.streams_ids)
        )
        self._head: Head | None = None  # that of the parts' replies, unless they are streams
        self._failure: asyncio.Future[Reply | Ending | None] = asyncio.Future()

    async def run(self, parts: Iterator[Part], slots: float) -> Reply | Ending:
        """Run at most `slots` parts at once, so that one request cannot fill a queue.

        A stream that is whole still lacks its `last_events`.
        """
        at_once = int(max(1, min(slots, _PARTS_AT_ONCE)))
        workers = [asyncio.create_task(self._work(parts)) for _ in range(at_once)]
        finished = asyncio.gather(*workers, return_exceptions=True)
        finished.add_done_callback(lambda _: self._settle(None))
        try:
            failure = await self._failure
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        if failure or not self._head:
            return failure or Ending.DONE
        reply = self._reader.whole(body := self._merger.reply())
        reply.note_usage(self._merger.usage)
        return ParsedReply(self._head, body, reply)

    def last_events(self) -> list[Event]:
        events = self._reader.events(self._merger.last_events())
        # Not every route tells its client the sum, but it is metered.
        events[0].note_usage(self._merger.usage)
        return events

    def merged(self, part: Part, events: list[Event]) -> list[Event]:
        if self._failure.done():
            return []
        try:
            return [Event(raw) for one in events for raw in self._merger.events(part, one)]
        except ProxyError as error:
            self._settle(error)
            return []

    def _settle(self, outcome: Reply | Ending | Exception | None) -> None:
        if self._failure.done():
            return
        if isinstance(outcome, Exception):
            self._failure.set_exception(outcome)
        else:
            self._failure.set_result(outcome)

    async def _work(self, parts: Iterator[Part]) -> None:
        try:
            while not self._failure.done() and (part := next(parts, None)):
                result = await self._run_one(part, _Merge(self, part))
                if isinstance(result, Reply) and result.head.status == 200:
                    self._head = result.head
                    self._merger.add_reply(part, result.body)
                elif result is not Ending.DONE:
                    self._settle(result)
        except Exception as error:
            self._settle(error)


class _Merge(Filter):
    """Makes one part's events those of the whole request."""

    needs_tokens = True

    def __init__(self, whole: SplitRequest, part: Part) -> None:
        self._whole, self._part = whole, part

    def on_events(self, events: list[Event]) -> list[Event]:
        return self._whole.merged(self._part, events)
