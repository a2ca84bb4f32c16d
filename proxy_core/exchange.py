"""One client request, from its arrival to its log line. Every outcome leaves by `run`."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from proxy_core.body import RequestBody
from proxy_core.errors import Cause, ProxyError
from proxy_core.relay.events import Ending
from proxy_core.relay.http import REQUEST_ID, Headers, Reply, for_engine, header, orders
from proxy_core.relay.sink import Sink, StreamSink

log = logging.getLogger(__name__)

_LOGGED_ID_BYTES = 200
_LOGGED_CALLS = 16
_WITHOUT_CONTROLS = bytes(ord("?") if byte < 32 or byte == 127 else byte for byte in range(256))
DRAINING = "the proxy is draining"


@dataclass(slots=True)
class Exchange:
    target: bytes  # path and query
    path: str
    headers: Headers  # those of the client's that engines may see
    orders: Headers  # those from a PD proxy that are meant for a DP proxy
    body: RequestBody
    client_id: bytes  # the client's X-Request-Id, if it sent one
    id: bytes  # the X-Request-Id that engines get; a flow may replace it
    via: list[str] = field(default_factory=list)  # the engines that were called

    @classmethod
    def of(cls, target: bytes, headers: Headers, body: RequestBody) -> "Exchange":
        client_id = client_request_id(headers)
        request_id = client_id or new_id()
        path = target.partition(b"?")[0].decode()
        return cls(target, path, for_engine(headers), orders(headers), body, client_id, request_id)

    def note_call(self, engine: str) -> None:
        if len(self.via) < _LOGGED_CALLS:
            self.via.append(engine)


# A flow streams into the sink or returns a whole reply. Either way it has let go of its legs
# and reservations before the client, who may be slow, is sent the last bytes.
Flow = Callable[[Exchange, StreamSink], Awaitable[Reply | Ending]]


class Exchanges:
    def __init__(self, flow: Flow) -> None:
        self.in_flight = 0
        self.unanswered = 0  # also those that a slow client is still sending or reading
        self.draining = False
        self._flow = flow

    def admit(self) -> None:
        """Call this when a request's head has come, and `dismiss` when its last byte has left."""
        if self.draining:
            raise ProxyError(503, DRAINING, cause=Cause.UNSENT)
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
        started = time.monotonic()
        self.in_flight += 1
        result: Reply | Ending | ProxyError
        try:
            result = await self._flow(exchange, sink)
        except asyncio.CancelledError:
            _log_outcome(exchange, started, "client left")
            raise
        except ProxyError as error:
            result = error.with_traceback(None)
        except Exception as error:
            result = ProxyError.internal(error)
        finally:
            self.in_flight -= 1
        if isinstance(result, ProxyError):
            _log_outcome(exchange, started, f"{result.status} {result}")
        elif isinstance(result, Reply):
            _log_outcome(exchange, started, str(result.head.status))
        else:
            _log_outcome(exchange, started, f"200 {result.value}")
        return result


def _log_outcome(exchange: Exchange, started: float, outcome: str) -> None:
    ids = f"id={printable(exchange.id)}"
    if exchange.client_id not in (b"", exchange.id):
        ids += f" client_id={printable(exchange.client_id)}"
    log.info(
        "%s %s via [%s] %.0f ms: %s",
        exchange.path,
        ids,
        ", ".join(exchange.via),
        (time.monotonic() - started) * 1000,
        outcome,
    )


def client_request_id(headers: Headers) -> bytes:
    """It goes into our reply's head, which must hold nothing but text."""
    return header(headers, REQUEST_ID).translate(_WITHOUT_CONTROLS)


def new_id() -> bytes:
    return secrets.token_hex(16).encode()


def printable(text: bytes) -> str:
    return repr(text[:_LOGGED_ID_BYTES])[2:-1]
