"""The one way in and the one way out for every request, whether it came by HTTP or by the link."""

import asyncio
from collections.abc import Awaitable, Callable

from proxy_core.api.events import Ending
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.admission import Admission, BodyMemory
from proxy_core.exchange.client_keys import KeyUse
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.holdings import Holder, go_on_with, refusal_in
from proxy_core.exchange.outcome import Result, report
from proxy_core.exchange.standing import Standing
from proxy_core.http.messages import Headers, Reply
from proxy_core.observe.observer import Observer
from proxy_core.relay.outlet import Outlet
from proxy_core.relay.sink import Sink

DRAINING = "the proxy is draining"

# A handler streams into the outlet or returns a whole reply. Either way it has let go of its legs
# and reservations before the client, who may be slow, is sent the last bytes.
Handler = Callable[[Exchange, Outlet], Awaitable[Reply | Ending]]


class Ticket:
    """An admitted request. Close it once, when its last byte has left."""

    def __init__(self, exchanges: "Exchanges", key: KeyUse, holder: Holder | None) -> None:
        """Only a tenant's request has a holder."""
        self.key, self.holder = key, holder
        self.memory = BodyMemory(exchanges.admission, holder)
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
        shed_load: Callable[[Standing | None], None] | None = None,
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
        """Call this when a request's headers have come. Raises ProxyError if it is refused.

        If a tenant's request has to give way later, the task that has called this is cancelled.
        """
        key = self.admission.check_key(headers)
        if standing := self.admission.standings.by_tenant.get(key.tenant):
            standing.note_request(key.last_at)
        if self.draining and not self.admission.is_behind_balancer:
            raise ProxyError(503, DRAINING, cause=Cause.UNSENT)
        if self._shed_load:
            self._shed_load(standing)
        task = asyncio.current_task() if standing else None
        return Ticket(self, key, Holder(standing, task.cancel) if standing and task else None)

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
        result: Result = None
        try:
            result = await self._handler(exchange, outlet)
        except ProxyError as error:
            result = error.with_traceback(None)
        except asyncio.CancelledError as cancelled:
            result = go_on_with(refusal_in(cancelled))
        except Exception as error:
            result = ProxyError.internal(error)
        finally:
            self.in_flight -= 1
            report(observer, exchange, result, span)
        return result
