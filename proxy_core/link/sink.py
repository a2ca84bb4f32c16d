"""A sink that answers a PD proxy over the link."""

from proxy_core.errors import ProxyError
from proxy_core.link import records
from proxy_core.link.outbox import Outbox, SendWindow
from proxy_core.relay.http import Head, Reply
from proxy_core.relay.leg import Source


class LinkSink:
    def __init__(self, outbox: Outbox, request_id: int) -> None:
        self._outbox = outbox
        self._id = request_id
        self._window = SendWindow(outbox, request_id)
        self._source: Source | None = None

    async def send(self, reply: Reply) -> None:
        self._outbox.add(records.Head(self._id, reply.head.status, reply.head.headers))
        await self._window.send([reply.body])
        await self.finish()

    async def start(self, head: Head, source: Source) -> None:
        self._source = source
        self._outbox.add(records.Head(self._id, head.status, head.headers))

    def write(self, events: bytes) -> None:
        window = self._window
        window.room -= len(events)
        if len(events) > records.WINDOW:
            self._write_in_parts(events)
        else:
            self._outbox.add_tokens(records.Data(self._id, events))
        if window.room <= 0 and self._source:
            self._source.pause()

    def credit(self, size: int) -> None:
        self._window.credit(size)
        if self._window.room > 0 and self._source:
            self._source.resume()

    async def finish(self) -> None:
        self._outbox.add(records.End(self._id))

    async def fail(self, error: ProxyError) -> None:
        self._outbox.add(records.Fail.of(self._id, error))

    def _write_in_parts(self, events: bytes) -> None:
        # One event can be larger than ZeroMQ lets a message be, if it has a prompt's logprobs.
        for start in range(0, len(events), records.WINDOW):
            self._outbox.add(records.Data(self._id, events[start : start + records.WINDOW]))
            self._outbox.flush()
