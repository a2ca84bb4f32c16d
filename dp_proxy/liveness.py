"""Telling a front door how the ranks that have its requests are doing, for its KV leases."""

import asyncio

from dp_proxy.step_sync.monitor import Monitor
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.liveness import Ages, Question
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.relay.leg import Leg
from registry import clock


class OpenLegs:
    """Knows which rank has each open request, which a front door may not."""

    def __init__(self, prober: Prober, monitor: Monitor) -> None:
        self._prober = prober
        self._monitor = monitor
        self._legs: dict[bytes, tuple[Rank, Leg, Route]] = {}

    def add(self, exchange: Exchange, rank: Rank, leg: Leg) -> None:
        # Clients that choose their own ids may repeat one. The first keeps it.
        self._legs.setdefault(exchange.request_id, (rank, leg, exchange.route))

    def remove(self, exchange: Exchange, leg: Leg) -> None:
        if (entry := self._legs.get(exchange.request_id)) and entry[1] is leg:
            del self._legs[exchange.request_id]

    def rank_of(self, exchange: Exchange) -> Rank:
        """Return the rank that has the request with this one's id. Raises a 404."""
        if not (entry := self._legs.get(exchange.request_id)):
            raise ProxyError(404, "no open request has this X-Request-Id")
        return entry[0]

    async def answer(self, question: Question) -> dict[str, Ages]:
        """Requests that we do not have are left out."""
        found = {id_: one for id_ in question.streamed if (one := self._legs.get(id_.encode()))}
        ranks = {rank for rank, _, _ in found.values()}
        for rank in ranks:
            totals = self._monitor.totals(rank.endpoint.address)
            if count := totals["busy_steps"] + totals["idle_steps"]:
                rank.stats.activity.note_counter("steps", count, clock.now())
        endpoints = {rank.endpoint for rank in ranks}
        unseen = {
            rank.endpoint for id_, (rank, _, _) in found.items() if not question.streamed[id_]
        }
        look = self._prober.look_at
        await asyncio.gather(*(look(one, question.within, one in unseen) for one in endpoints))
        now = clock.now()
        ages = {}
        for id_, (rank, leg, route) in found.items():
            activity, is_streamed = rank.activity_for(route), question.streamed[id_]
            ages[id_] = Ages.of(rank.endpoint.liveness(activity, leg, is_streamed, now), now)
        return ages
