"""A sink that answers a PD proxy over the link."""

from collections.abc import Callable

from dp_proxy.link.lanes import lane_for
from proxy_core.api.route import Route
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.window import SendWindow
from proxy_core.relay.lane import Lane
from proxy_core.relay.leg import Source
from proxy_core.vllm.sifting import Sift


class LinkSink:
    """Sends one request's reply to the front door as link records."""

    def __init__(self, outbox: Outbox, opening: records.Open, route: Route) -> None:
        self.window = SendWindow(outbox, opening.id)
        self.write = self.window.write
        self._outbox = outbox
        self._id = opening.id
        self._lane = lane_for(route, opening.headers, outbox, self.window, opening.id)

    def lane(self, sift: Sift, on_notes: Callable[[list[bytes]], None]) -> Lane:
        """The front door has chosen how tokens are sifted, and it gets their notes."""
        return self._lane

    async def send(self, reply: Reply) -> None:
        self._send_head(reply.head)
        await self.window.send([reply.body])
        await self.finish()

    async def start(self, head: Head, source: Source) -> None:
        self.begin(head, source)

    def begin(self, head: Head, source: Source) -> None:
        self.window.throttle(source)
        self._send_head(head)

    async def finish(self) -> None:
        self._outbox.add(records.End(self._id))

    async def fail(self, error: ProxyError) -> None:
        self._outbox.add(records.Fail.of(self._id, error))

    def _send_head(self, head: Head) -> None:
        self._outbox.add(records.Head(self._id, head.status, head.headers))
