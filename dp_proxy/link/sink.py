"""A sink that answers a PD proxy over the link."""

from collections.abc import Callable

from proxy_core.api.reader import Sift
from proxy_core.api.route import StreamSoFar
from proxy_core.errors import ProxyError
from proxy_core.http.messages import TOKENS, Head, Headers, Reply, header
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow
from proxy_core.relay.lane import Lane, Rewrite
from proxy_core.relay.leg import Source


class LinkSink:
    """Sends one request's reply as link records. It is its own lane, for `Tokens` records."""

    def __init__(self, outbox: Outbox, opening: records.Open) -> None:
        self.window = SendWindow(outbox, opening.id)
        self.takes_notes = header(opening.headers, TOKENS) == b"notes"
        self._outbox = outbox
        self._id = opening.id
        self._taken = 0

    def add_headers(self, headers: Headers) -> None:
        """Only a front door adds any."""

    def write(self, events: bytes) -> None:
        self.window.write(events)

    def lane(
        self, sift: Sift, on_notes: Callable[[list[bytes]], None], rewrite: Rewrite | None
    ) -> Lane:
        """The notes go to the front door, which does any rewriting."""
        self._sift = sift
        return self

    def take(self, event: bytes) -> bool:
        # This runs once per token.
        if not (token := self._sift(event)):
            return False
        self._taken += 1
        self._outbox.add_token(self._id, token[0], token[1])
        self.window.note_sent(len(event))
        return True

    def collect(self) -> int:
        taken, self._taken = self._taken, 0
        return taken

    async def send(self, reply: Reply) -> None:
        self._outbox.add(records.Head(self._id, reply.head.status, reply.head.headers))
        await self.window.send([reply.body])
        await self.finish()

    def begin(self, head: Head, source: Source) -> None:
        self.window.throttle(source)
        self._outbox.add(records.Head(self._id, head.status, head.headers))

    async def finish(self) -> None:
        self._outbox.add(records.End(self._id))

    async def fail(self, error: ProxyError, sent: StreamSoFar) -> None:
        self._outbox.add(records.Fail.of(self._id, error))
