"""The one way in and the one way out for every request, whether it came by HTTP or by the link."""

import logging
from collections.abc import Awaitable, Callable

from proxy_core.api.events import Ending
from proxy_core.errors import Cause, OverLimit, ProxyError, for_log
from proxy_core.exchange.admission import Admission, BodyMemory
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http.messages import Headers, Reply
from proxy_core.observe.logs import Fields, log_request
from proxy_core.observe.observer import CLIENT_LEFT, Observer
from proxy_core.relay.outlet import Outlet
from proxy_core.relay.sink import Sink
from registry import clock

log = logging.getLogger(__name__)

DRAINING = "the proxy is draining"

# A handler streams into the outlet or returns a whole reply. Either way it has let go of its legs
# and reservations before the client, who may be slow, is sent the last bytes.
Handler = Callable[[Exchange, Outlet], Awaitable[Reply | Ending]]


class Ticket:
    """An admitted request. Close it once, when its last byte has left."""

    def __init__(self, exchanges: "Exchanges", tenant: str) -> None:
        self.tenant = tenant
        self.memory = BodyMemory(exchanges.admission)
        self._exchanges = exchanges
        exchanges.unanswered += 1

    def close(self, *_: object) -> None:
        self.memory.release()
        self._exchanges.unanswered -= 1


class Exchanges:
    """Admits requests, runs each through the proxy's handler, and records how it ended."""

    def __init__(
        self,
        handler: Handler,
        admission: Admission,
        observer: Observer,
        behind_front_door: bool = False,
        shed_load: Callable[[], None] | None = None,
    ) -> None:
        """`shed_load` raises a ProxyError if the next request is to be turned away."""
        self.admission = admission
        self.observer = observer
        self.behind_front_door = behind_front_door
        self.in_flight = 0
        self.unanswered = 0  # also counts those that a slow client is still sending or reading
        self.draining = False
        self._handler = handler
        self._shed_load = shed_load

    def start_draining(self) -> None:
        self.draining = True

    def admit(self, headers: Headers) -> Ticket:
        """Call this when a request's headers have come. Raises ProxyError if it is refused."""
        tenant = self.admission.check_key(headers)
        if self.draining:
            raise ProxyError(503, DRAINING, cause=Cause.UNSENT)
        if self._shed_load:
            self._shed_load()
        return Ticket(self, tenant)

    async def run(self, exchange: Exchange, sink: Sink) -> None:
        outlet = Outlet(sink)
        try:
            result = await self._handle(exchange, outlet)
        finally:
            outlet.close()
        if isinstance(result, Ending):
            await sink.finish()
        elif isinstance(result, Reply):
            await sink.send(result)
        else:
            await sink.fail(result, outlet.so_far())

    async def _handle(self, exchange: Exchange, outlet: Outlet) -> Reply | Ending | ProxyError:
        observer, tracing, span = self.observer, self.observer.tracing, None
        if tracing:
            span, headers = tracing.begin(exchange.route.path, exchange.headers)
            exchange = exchange.with_headers(headers)
        self.in_flight += 1
        result: Reply | Ending | ProxyError | None = None
        try:
            result = await self._handler(exchange, outlet)
        except ProxyError as error:
            result = error.with_traceback(None)
        except Exception as error:
            result = ProxyError.internal(error)
        finally:
            self.in_flight -= 1
            status, outcome = outcome_of(result)
            observer.count(exchange.route, status, isinstance(result, OverLimit))
            observer.note_times(exchange.route, exchange.timeline)
            _log_outcome(exchange, status, outcome)
            if tracing and span:
                tracing.end(span, printable(exchange.public_id), status, exchange.timeline)
        return result


def outcome_of(result: Reply | Ending | ProxyError | None) -> tuple[int, str]:
    """Return the status to count, even if a stream had begun with 200, and words for the log."""
    if result is None:
        return CLIENT_LEFT, "client left"
    if isinstance(result, ProxyError):
        return result.status, f"{result.status} {for_log(result)}"
    if isinstance(result, Reply):
        return result.head.status, str(result.head.status)
    return 200 if result is Ending.DONE else 500, f"200 {result.value}"


def _log_outcome(exchange: Exchange, status: int, outcome: str) -> None:
    timeline, calls, path = exchange.timeline, exchange.calls, exchange.route.path
    took = round(1000 * (clock.now() - timeline.started))
    request_id = printable(exchange.public_id)
    engine_id = printable(calls.last_id or exchange.request_id)
    ids = f"id={request_id}" + (f" engine_id={engine_id}" if engine_id != request_id else "")
    fields: Fields = {
        "request_id": request_id,
        "engine_id": engine_id,
        "route": path,
        "status": status,
        "via": calls.via,
        "ms": took,
    }
    if timeline.is_streamed and timeline.first_output_at:
        fields["first_token_ms"] = round(1000 * (timeline.first_output_at - timeline.started))
    via = ", ".join(calls.via)
    log_request(log, f"{path} {ids} via [{via}] {took} ms: {outcome}", fields)
