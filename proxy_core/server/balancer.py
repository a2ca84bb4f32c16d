"""How a draining front door gets rid of a load balancer's traffic without failing a request.

No balancer may repeat a POST that it has sent, whether it got a 503 or a closed connection. Every
balancer does try another server if it cannot connect. So:

1. We refuse no request. /health says 503, for the balancers that ask.
2. Each reply says that it is its connection's last, so that the other side does the closing.
3. We close the port, after --drain-delay.
4. We exit only once the connections that are left have been unused for a while, since a request
   may be on its way on any of them.
"""

import asyncio
from collections.abc import Awaitable, Callable

from proxy_core.exchange.exchanges import Exchanges
from proxy_core.server.drain import POLL, finish_requests
from proxy_core.server.http_server import HttpServer
from proxy_core.tasks import running
from registry import clock

# The configs in docs/front-doors.md drop an idle connection sooner than this.
_UNUSED = 2.0


async def drain_front_door(
    exchanges: Exchanges,
    server: HttpServer,
    has_other_work: Callable[[], bool],
    until_last_connection: Callable[[], Awaitable[None]],
    *,
    delay: float,
    timeout: float,
    is_called_back: bool,
) -> None:
    """With `is_called_back`, engines need our port for as long as a request may come."""
    admission, has_left = exchanges.admission, asyncio.Event()
    half_time = clock.now() + timeout / 2

    async def until_unused() -> None:
        count, used_at = 0, clock.now()
        while (clients := server.connections) and clock.now() < used_at + _UNUSED:
            if exchanges.unanswered or clients != count:
                count, used_at = clients, clock.now()
            server.send_clients_away(even_if_busy=clock.now() > half_time)
            await asyncio.sleep(POLL)

    async def leave() -> None:
        # The first request that shows us a balancer may come during the drain.
        while not admission.is_behind_balancer:
            await asyncio.sleep(POLL)
        server.send_clients_away()
        await asyncio.sleep(delay)
        if is_called_back:
            await until_unused()
        await until_last_connection()
        server.stop_listening()
        await until_unused()
        has_left.set()

    def has_work() -> bool:
        return has_other_work() or (admission.is_behind_balancer and not has_left.is_set())

    exchanges.start_draining()
    async with running(leave()):
        await finish_requests(exchanges, timeout, has_work)
