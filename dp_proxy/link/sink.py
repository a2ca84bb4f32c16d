"""A sink that answers a PD proxy over the link."""

from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow
from proxy_core.relay.leg import Shortcut, Source
from proxy_core.vllm.token_ids import IdSplitter, TokenShape


class LinkSink:
    """Sends one request's reply to the front door as link records."""

    def __init__(self, outbox: Outbox, request_id: int, split_ids: TokenShape | None) -> None:
        """With `split_ids`, the ids of tokens of that shape are sent apart from their chunks."""
        self.window = SendWindow(outbox, request_id)
        self.write = self.window.write
        self._outbox = outbox
        self._id = request_id
        self._split_ids = split_ids

    def shortcut(self) -> Shortcut:
        window = self.window
        if not self._split_ids:
            return Shortcut(window.forward_chunk)
        splitter = IdSplitter(self._split_ids, window.forward_token, window.forward_chunk)
        return Shortcut(splitter.forward_chunk)

    async def send(self, reply: Reply) -> None:
        self._send_head(reply.head)
        await self.window.send([reply.body])
        await self.finish()

    async def start(self, head: Head, source: Source) -> None:
        self.window.hold_back(source)
        self._send_head(head)

    async def finish(self) -> None:
        self._outbox.add(records.End(self._id))

    async def fail(self, error: ProxyError) -> None:
        self._outbox.add(records.Fail.of(self._id, error))

    def _send_head(self, head: Head) -> None:
        self._outbox.add(records.Head(self._id, head.status, head.headers))
