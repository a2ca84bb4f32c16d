"""The requests that one PD proxy has open on the link."""

import asyncio
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from dp_proxy.link.sink import LinkSink
from proxy_core.api import ROUTES
from proxy_core.api.route import Route
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.exchange.exchanges import Exchanges, Ticket
from proxy_core.exchange.outcome import report_refusal
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import PUBLIC_ID, REQUEST_ID, Headers, header
from proxy_core.link import records
from proxy_core.link.outbox import Outbox
from registry import clock

# No HTTP parser has seen these bytes, and they will be written into a request to an engine.
_TARGET = re.compile(rb"[!-~]+")
_HEADER_NAMES = re.compile(rb"[a-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUES = re.compile(rb"[^\0\r\n]*")
_MOST_UPLOADS = 4096


@dataclass(slots=True)
class _Upload:
    opening: records.Open
    route: Route
    ticket: Ticket
    deadline: float
    body: bytearray = field(default_factory=bytearray)


class Session:
    """Collects the bodies that one front door sends, and runs each as an exchange."""

    def __init__(
        self, exchanges: Exchanges, incarnation: str, send: Callable[[bytes], None]
    ) -> None:
        self.outbox = Outbox(send)
        self._exchanges = exchanges
        self._incarnation = incarnation
        self._uploads: dict[int, _Upload] = {}
        self._running: dict[int, tuple[asyncio.Task[None], LinkSink]] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._uploads or self._running)

    def receive(self, batch: list[records.Record]) -> None:
        # A record for a request that has ended was on its way by then, and means nothing.
        for record in batch:
            match record:
                case records.Open():
                    self._open(record)
                case records.Data() if upload := self._uploads.get(record.id):
                    self._take(upload, record.data)
                case records.Hello():
                    self.outbox.add(records.Hello(self._incarnation))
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

    def drop_slow_uploads(self) -> None:
        now = clock.now()
        for opening in [one.opening for one in self._uploads.values() if one.deadline < now]:
            error = ProxyError(408, "the body came too slowly", cause=Cause.UNSENT)
            self._refuse(opening, error)

    async def finish(self, seconds: float) -> None:
        """Let requests that are ending say so, and abort the rest."""
        if self._running:
            await asyncio.wait([task for task, _ in self._running.values()], timeout=seconds)
        self.abort_all()
        self.outbox.flush()

    def _open(self, opening: records.Open) -> None:
        ticket = None
        try:
            ticket = self._exchanges.admit(opening.headers)
            route = self._check(opening)
            ticket.memory.grow(opening.body_size)
        except ProxyError as error:
            if ticket:
                ticket.close()
            self._refuse(opening, error)
            return
        deadline = clock.now() + self._exchanges.admission.request_timeout
        self._uploads[opening.id] = _Upload(opening, route, ticket, deadline)

    def _refuse(self, opening: records.Open, error: ProxyError) -> None:
        self._abort(opening.id)
        self.outbox.add(records.Fail.of(opening.id, error))
        headers, path = opening.headers, opening.target.partition(b"?")[0]
        public_id = header(headers, PUBLIC_ID) or header(headers, REQUEST_ID)
        key = self._exchanges.admission.find_key(headers)
        report_refusal(printable(path), public_id, "the link", error, key)

    def _check(self, opening: records.Open) -> Route:
        """Return the request's route, or raise."""
        if len(self._uploads) >= _MOST_UPLOADS:
            raise ProxyError(429, "too many bodies are on their way", cause=Cause.UNSENT)
        if not (route := ROUTES.get(opening.target.partition(b"?")[0].decode("latin-1"))):
            raise ProxyError(404, f"the link does not serve {opening.target[:100]!r}")
        well_formed = (
            opening.body_size > 0
            and opening.id not in self._running
            and opening.id not in self._uploads
            and _TARGET.fullmatch(opening.target)
            and _are_well_formed(opening.headers)
        )
        if not well_formed:
            raise ProxyError(400, "a malformed request came over the link")
        return route

    def _take(self, upload: _Upload, data: bytes) -> None:
        # Only the size that it announced has been counted against the budget.
        if len(upload.body) + len(data) > upload.opening.body_size:
            self._refuse(upload.opening, ProxyError(400, "the body is longer than announced"))
            return
        upload.body += data
        if len(upload.body) < upload.opening.body_size:
            return
        opening = self._uploads.pop(upload.opening.id).opening
        # The PD proxy has checked the body, and we seldom need to look inside.
        body = RequestBody(upload.body)
        route, headers = upload.route, opening.headers
        sink = LinkSink(self.outbox, opening)
        exchange = Exchange.of(route, opening.target, headers, body, True, upload.ticket.key)
        task = asyncio.create_task(self._exchanges.run(exchange, sink))
        self._running[opening.id] = task, sink
        task.add_done_callback(functools.partial(self._forget, opening.id, upload.ticket))

    def _forget(self, request_id: int, ticket: Ticket, _: object) -> None:
        del self._running[request_id]
        ticket.close()

    def _abort(self, request_id: int) -> None:
        if upload := self._uploads.pop(request_id, None):
            upload.ticket.close()
        if request_id in self._running:
            self._running[request_id][0].cancel()


def _are_well_formed(headers: Headers) -> bool:
    if not headers:
        return True
    names, values = zip(*headers, strict=True)
    return all(names) and bool(
        _HEADER_NAMES.fullmatch(b"".join(names)) and _HEADER_VALUES.fullmatch(b"".join(values))
    )
