"""The admin routes on which both proxies load and unload adapters."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from quart import Quart, request

from proxy_core.endpoints import adapters
from proxy_core.endpoints.adapters import Order
from proxy_core.endpoints.control import Control
from proxy_core.exchange.admission import Admission
from proxy_core.server.operators import Operators
from proxy_core.server.quart_app import read_body

_MAX_BYTES = 2**16
_UPLOAD_SECONDS = 10

Change = Callable[[Control, Order, bytes], Awaitable[tuple[dict[str, Any], int]]]


def add_routes(app: Quart, operators: Operators, change: Change, incarnation: str = "") -> None:
    # These get their own memory budget, so that clients' prompts cannot crowd them out.
    orders = Admission(_MAX_BYTES, 1024 * _MAX_BYTES, _UPLOAD_SECONDS)

    async def view(what: Control) -> tuple[dict[str, Any], int]:
        operators.check_admin(request, incarnation)
        body = bytes(await read_body(request, orders))
        return await change(what, adapters.read_order(body), body)

    for what in adapters.CONTROLS:
        # vLLM's spelling, and SGLang's.
        for path in (what.path, what.path.removeprefix("/v1")):
            app.add_url_rule(path, path, functools.partial(view, what), methods=["POST"])
