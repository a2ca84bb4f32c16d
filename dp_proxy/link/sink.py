"""A sink that answers a PD proxy over the link."""

from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow
from proxy_core.relay.leg import Source
from proxy_core.vllm.token_ids import IdSplitter, Write


class LinkSink:
    def __init__(self, outbox: Outbox, request_id: int) -> None:
        self.window = SendWindow(outbox, request_id)
        self.write = self.window.write
        self.forward_chunk: Write = self.window.forward_chunk
        self._outbox = outbox
        self._id = request_id

    def split_ids(self, path: str) -> None:
        window = self.window
        splitter = IdSplitter(path, window, window.forward_token, window.forward_chunk)
        self.forward_chunk = splitter.forward_chunk

    async def send(self, reply: Reply) -> None:
        self._send_head(reply.head)
        await self.window.send([reply.body])
        await self.finish()

    async def start(self, head: Head, source: Source) -> None:
        self.window.source = source
        self._send_head(head)

    async def finish(self) -> None:
        self._outbox.add(records.End(self._id))

    async def fail(self, error: ProxyError) -> None:
        self._outbox.add(records.Fail.of(self._id, error))

    def _send_head(self, head: Head) -> None:
        self._outbox.add(records.Head(self._id, head.status, head.headers))
