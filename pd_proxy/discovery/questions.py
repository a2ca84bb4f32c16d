"""The small requests that a front door sends by itself, to learn about an engine."""

from collections.abc import Mapping

import msgspec

from pd_proxy.legs.headers import headers_to_reach
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.probes import new_probe_id
from proxy_core.http import messages as http
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.upstream import Upstream

TIMEOUT = 60.0


def own_exchange(route: Route, model: str, fields: Mapping[str, object], id_: str = "") -> Exchange:
    """Its id tells an operator that it is no client's."""
    body = RequestBody(msgspec.json.encode({**({"model": model} if model else {}), **fields}))
    headers = [(http.REQUEST_ID, (id_ or new_probe_id()).encode())]
    return Exchange.of(route, route.path.encode(), headers, body, behind_front_door=True)


class Questions:
    """They take no slot, and count against no member if they fail."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def ask(
        self, rank: Rank, route: Route, fields: Mapping[str, object], id_: str = ""
    ) -> Reply:
        """Raises ProxyError if there is no reply."""
        exchange = own_exchange(route, next(iter(rank.endpoint.base_models), ""), fields, id_)
        to_rank = Patch(headers=headers_to_reach(rank, is_bound=False, insists=True))
        with_id = rank.endpoint.family.requests.id_patch(route, exchange.request_id.decode())
        with await self._upstream.open(rank, exchange, to_rank | with_id) as leg:
            leg.set_deadline(TIMEOUT, "did not reply")
            return await leg.reply()

    async def answer(
        self, rank: Rank, route: Route, fields: Mapping[str, object], id_: str = ""
    ) -> Reply:
        """Like `ask`, but also raise for a refusal that is about the engine's state just now."""
        reply = await self.ask(rank, route, fields, id_)
        if (status := reply.head.status) in (401, 429, 500, 502, 503, 504):
            raise ProxyError.refused(rank.endpoint.label, status, reply.body)
        return reply
