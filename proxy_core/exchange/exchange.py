"""One client request, from its arrival to its log line. Every outcome leaves by `run`."""

import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.http.body import RequestBody
from proxy_core.http.events import Ending
from proxy_core.http.messages import (
    PUBLIC_ID,
    REQUEST_ID,
    Headers,
    Reply,
    for_engine,
    header,
    orders,
)
from proxy_core.observe.observer import CLIENT_LEFT, Observer
from proxy_core.observe.timeline import Timeline
from proxy_core.relay.sink import Sink, StreamSink

log = logging.getLogger(__name__)

_LOGGED_ID_BYTES = 200
_LOGGED_CALLS = 16
_WITHOUT_CONTROLS = bytes(ord("?") if byte < 32 or byte == 127 else byte for byte in range(256))
DRAINING = "the proxy is draining"
_OVERLOADED = "this proxy is overloaded: its event loop has been running late for seconds"


@dataclass(slots=True)
class Exchange:
    target: bytes  # path and query
    path: str
    headers: Headers  # those of the client's that engines may see
    orders: Headers  # those from a PD proxy that are meant for a DP proxy
    body: RequestBody
    public_id: bytes  # in the reply and in logs: the client's X-Request-Id, or else our first
    id: bytes  # the X-Request-Id that engines get; a flow may replace it
    via: list[str] = field(default_factory=list)  # the engines that were called
    timeline: Timeline = field(default_factory=Timeline)
    has_own_id: bool = False  # as opposed to one that the client chose

    @classmethod
    def of(cls, target: bytes, headers: Headers, body: RequestBody) -> "Exchange":
        request_id = client_request_id(headers) or new_id()
        public_id = header(headers, PUBLIC_ID).translate(_WITHOUT_CONTROLS) or request_id
        path = target.partition(b"?")[0].decode()
        exchange = cls(
            target, path, for_engine(headers), orders(headers), body, public_id, request_id
        )
        exchange.has_own_id = not header(headers, REQUEST_ID)
        return exchange

    def note_call(self, engine: str) -> None:
        if len(self.via) < _LOGGED_CALLS:
            self.via.append(engine)


# A flow streams into the sink or returns a whole reply. Either way it has let go of its legs
# and reservations before the client, who may be slow, is sent the last bytes.
Flow = Callable[[Exchange, StreamSink], Awaitable[Reply | Ending]]


class Exchanges:
    def __init__(self, flow: Flow, observer: Observer, behind_front_door: bool = False) -> None:
        self.behind_front_door = behind_front_door
        self.in_flight = 0
        self.unanswered = 0  # also those that a slow client is still sending or reading
        self.draining = False
        self.observer = observer
        self._flow = flow

    def admit(self) -> None:
        """Call this when a request's head has come, and `dismiss` when its last byte has left."""
        if self.draining:
            raise ProxyError(503, DRAINING, cause=Cause.UNSENT)
        # A DP proxy's requests have been prefilled, so refusing them would only add work.
        if not self.behind_front_door and self.observer.overload.refuses_next():
            raise ProxyError(429, _OVERLOADED, cause=Cause.UNSENT)
        self.unanswered += 1

    def dismiss(self, *_: object) -> None:
        self.unanswered -= 1

    async def run(self, exchange: Exchange, sink: Sink) -> None:
        result = await self._run_flow(exchange, sink)
        if isinstance(result, Ending):
            await sink.finish()
        elif isinstance(result, Reply):
            await sink.send(result)
        else:
            await sink.fail(result)

    async def _run_flow(self, exchange: Exchange, sink: Sink) -> Reply | Ending | ProxyError:
        observer, tracing = self.observer, self.observer.tracing
        span = tracing.begin(exchange.path, exchange.headers) if tracing else None
        self.in_flight += 1
        result: Reply | Ending | ProxyError | None = None
        try:
            result = await self._flow(exchange, sink)
        except ProxyError as error:
            result = error.with_traceback(None)
        except Exception as error:
            result = ProxyError.internal(error)
        finally:
            self.in_flight -= 1
            status, outcome = _outcome(result)
            observer.count(exchange.path, status)
            observer.note_times(exchange.path, exchange.timeline)
            _log_outcome(exchange, status, outcome)
            if tracing and span:
                tracing.end(span, printable(exchange.public_id), status, exchange.timeline)
        return result


def _outcome(result: Reply | Ending | ProxyError | None) -> tuple[int, str]:
    """The status that it amounts to, even where a stream had begun with a 200, and its words."""
    if result is None:
        return CLIENT_LEFT, "client left"
    if isinstance(result, ProxyError):
        return result.status, f"{result.status} {for_log(result)}"
    if isinstance(result, Reply):
        return result.head.status, str(result.head.status)
    return 200 if result is Ending.DONE else 500, f"200 {result.value}"


def _log_outcome(exchange: Exchange, status: int, outcome: str) -> None:
    timeline = exchange.timeline
    took = round(1000 * (time.monotonic() - timeline.started))
    request_id, engine_id = printable(exchange.public_id), printable(exchange.id)
    ids = f"id={request_id}" + (f" engine_id={engine_id}" if engine_id != request_id else "")
    fields = {
        "request_id": request_id,
        "engine_id": engine_id,
        "route": exchange.path,
        "status": status,
        "via": exchange.via,
        "ms": took,
    }
    if timeline.is_streamed and timeline.first_output_at:
        fields["first_token_ms"] = round(1000 * (timeline.first_output_at - timeline.started))
    via = ", ".join(exchange.via)
    log.info(
        "%s %s via [%s] %d ms: %s", exchange.path, ids, via, took, outcome, extra={"fields": fields}
    )


def client_request_id(headers: Headers) -> bytes:
    """It goes into our reply's head, which must hold nothing but text."""
    return header(headers, REQUEST_ID).translate(_WITHOUT_CONTROLS)


def new_id() -> bytes:
    return secrets.token_hex(16).encode()


def printable(text: bytes) -> str:
    return repr(text[:_LOGGED_ID_BYTES])[2:-1]
