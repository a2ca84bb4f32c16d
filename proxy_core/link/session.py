"""The requests that one PD proxy has open on the link."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy_core.api import RELAYED_PATHS
from proxy_core.body import RequestBody, too_large
from proxy_core.errors import ProxyError
from proxy_core.exchange import Exchange, Exchanges
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from proxy_core.link.sink import LinkSink

# No HTTP parser has seen these bytes, and they will be written into a request to an engine.
_TARGET = re.compile(rb"[!-~]+")
_HEADER_NAME = re.compile(rb"[a-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(rb"[^\0\r\n]*")


@dataclass(slots=True)
class _Upload:
    opening: records.Open
    body: bytearray = field(default_factory=bytearray)


class Session:
    def __init__(
        self,
        send: Callable[[bytes], None],
        exchanges: Exchanges,
        incarnation: str,
        max_body_bytes: int,
    ) -> None:
        self.outbox = Outbox(send)
        self._exchanges = exchanges
        self._incarnation = incarnation
        self._max_body_bytes = max_body_bytes
        self._uploads: dict[int, _Upload] = {}
        self._running: dict[int, tuple[asyncio.Task[None], LinkSink]] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._uploads or self._running)

    def receive(self, batch: list[records.Record]) -> None:
        # A record for a request that has ended was on its way by then, and means nothing.
        for record in batch:
            match record:
                case records.Hello():
                    self.outbox.add(records.Hello(self._incarnation))
                case records.Open():
                    self._open(record)
                case records.Data(request_id, data) if request_id in self._uploads:
                    self._take(self._uploads[request_id], data)
                case records.Ask(request_id, size) if request_id in self._uploads:
                    self.outbox.add(records.Credit(request_id, size))
                case records.Credit(request_id, size) if request_id in self._running:
                    self._running[request_id][1].window.credit(size)
                case records.Abort(request_id):
                    self._abort(request_id)

    def abort_all(self) -> int:
        request_ids = [*self._uploads, *self._running]
        for request_id in request_ids:
            self._abort(request_id)
        return len(request_ids)

    async def finish(self, seconds: float) -> None:
        """Let requests that are ending say so, and abort the rest."""
        if self._running:
            await asyncio.wait([task for task, _ in self._running.values()], timeout=seconds)
        self.abort_all()
        self.outbox.flush()

    def _open(self, opening: records.Open) -> None:
        if error := self._refusal(opening):
            self._abort(opening.id)
            self.outbox.add(records.Fail.of(opening.id, error))
            return
        self._uploads[opening.id] = _Upload(opening)

    def _refusal(self, opening: records.Open) -> ProxyError | None:
        if opening.body_size > self._max_body_bytes:
            return too_large(self._max_body_bytes)
        if opening.target.partition(b"?")[0].decode("latin-1") not in RELAYED_PATHS:
            return ProxyError(404, f"the link does not serve {opening.target[:100]!r}")
        well_formed = (
            opening.body_size > 0
            and opening.id not in self._running
            and _TARGET.fullmatch(opening.target)
            and all(
                _HEADER_NAME.fullmatch(n) and _HEADER_VALUE.fullmatch(v) for n, v in opening.headers
            )
        )
        return None if well_formed else ProxyError(400, "a malformed request came over the link")

    def _take(self, upload: _Upload, data: bytes) -> None:
        upload.body += data
        if len(upload.body) < upload.opening.body_size:
            return
        opening = self._uploads.pop(upload.opening.id).opening
        # The PD proxy has checked the body, and we seldom need to look inside.
        body = RequestBody(upload.body)
        sink = LinkSink(self.outbox, opening.id)
        exchange = Exchange.of(opening.target, opening.headers, body)
        task = asyncio.create_task(self._exchanges.run(exchange, sink))
        self._running[opening.id] = task, sink
        task.add_done_callback(lambda _: self._running.pop(opening.id))

    def _abort(self, request_id: int) -> None:
        self._uploads.pop(request_id, None)
        if request_id in self._running:
            self._running[request_id][0].cancel()
