"""Keeping new requests from a worker that does not know what the others have agreed."""

from collections.abc import Awaitable

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.touch import Touch
from proxy_core.api.events import Ending
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.exchange.exchanges import Handler
from proxy_core.http.messages import Reply
from proxy_core.relay.outlet import Outlet
from registry import clock


def why_not_ready(doors: Doors) -> str:
    if doors.touch(clock.now()) is not Touch.STARTING:
        return ""
    why = doors.view.contact.error or "it is starting"
    return f"this front door does not know the shared state yet: {why}"


def once_caught_up(doors: Doors, handle: Handler) -> Handler:
    async def catching_up(exchange: Exchange, outlet: Outlet) -> Reply | Ending:
        if await doors.caught_up() is Touch.STARTING:
            why = "this front door does not know the shared state yet"
            raise ProxyError(503, why, cause=Cause.UNSENT)
        return await handle(exchange, outlet)

    def guarded(exchange: Exchange, outlet: Outlet) -> Awaitable[Reply | Ending]:
        is_current = doors.view.touch(clock.now()) is Touch.CURRENT
        return (handle if is_current else catching_up)(exchange, outlet)

    return guarded
