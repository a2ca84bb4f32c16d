"""Which of a node's ranks gets a request. No I/O."""

import random

from proxy_core.endpoints.builds import context_needed, digest
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http import messages as http
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand, with_room


class RankChooser:
    """Keeps the ranks that can serve a request, and follows the front door's wish or the policy."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._compared: list[Endpoint] = []
        self._differ = False  # whether their models or context lengths do, which is rare

    def reserve(self, exchange: Exchange, demand: Demand, limit: float) -> Reservation[Rank]:
        pool, control = self._pool, exchange.control_headers
        if required := http.header(control, http.REQUIRE_RANK):
            if rank := _named(pool.eligible(), required):
                return pool.reserve_on(rank, demand)
            message = f"the request's KV is for rank {printable(required)}, not ours"
            raise ProxyError(503, message, cause=Cause.UNSENT)
        endpoints = self._with_model(exchange)
        if build := http.header(control, http.BUILD):
            endpoints = _of_build(endpoints, build)
        if self._differ:
            endpoints = _with_room_for(context_needed(demand.tokens, limit), endpoints)
        preferred = http.header(control, http.PREFER_RANK)
        if preferred and (rank := _named(endpoints, preferred)):
            return pool.reserve_on(rank, demand)
        return pool.reserve(with_room([endpoint.load for endpoint in endpoints]), demand)

    def any_rank(self, exchange: Exchange) -> Rank:
        return random.choice(random.choice(self._with_model(exchange)).ranks)

    def _with_model(self, exchange: Exchange) -> list[Endpoint]:
        # The pool returns the same list until an endpoint changes.
        if (endpoints := self._pool.eligible()) is not self._compared:
            self._compared = endpoints
            self._differ = len({(one.model_names, one.max_model_len) for one in endpoints}) > 1
        if not self._differ:
            return endpoints  # so the body need not be read
        # If none has the model, any of them can say so.
        return self._pool.eligible(exchange.body.model) or endpoints


def _of_build(endpoints: list[Endpoint], wanted: bytes) -> list[Endpoint]:
    if found := [one for one in endpoints if wanted in map(digest, one.builds)]:
        return found
    raise ProxyError(503, "no rank that can read the request's KV is up", cause=Cause.UNSENT)


def _with_room_for(length: float, endpoints: list[Endpoint]) -> list[Endpoint]:
    length = min(length, max([one.max_model_len for one in endpoints]))
    return [one for one in endpoints if one.max_model_len >= length]


def _named(endpoints: list[Endpoint], name: bytes) -> Rank | None:
    wanted = name.decode("latin-1")
    for endpoint in endpoints:
        for rank in endpoint.ranks:
            if rank.name == wanted:
                return rank
    return None
