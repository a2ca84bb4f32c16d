"""The way of one request through a node: to one rank, with its id and body as they came."""

import math
import random
from collections.abc import Callable

from dp_proxy.group import Group
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.api import TOKENIZER_PATHS
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange import Exchange, printable
from proxy_core.members.engine import Engine, Member
from proxy_core.relay import http
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply
from proxy_core.relay.sink import StreamSink, relay
from proxy_core.token_limit import token_limit
from proxy_core.upstream import Upstream

# Reading a larger body for its limit would hold up other streams, to save one step.
_LARGEST_BODY_READ = 2**20


class DecodeOnRank:
    def __init__(
        self, group: Group, why_not_serving: Callable[[], str], monitor: Monitor, upstream: Upstream
    ) -> None:
        self._group = group
        self._why_not_serving = why_not_serving
        self._monitor = monitor
        self._upstream = upstream

    async def __call__(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        if reason := self._why_not_serving():
            raise ProxyError(503, reason, cause=Cause.UNSENT)
        candidates = self._candidates(exchange)
        if exchange.path in TOKENIZER_PATHS:
            # It takes no step, so it is not the rank's turn and does not make the rank busy.
            return await self._relay(random.choice(candidates), exchange, sink)
        if http.header(exchange.orders, http.NO_IDLE):
            self._monitor.forbid_idles()
        with self._group.pool.reserve(candidates) as reservation:
            engine = reservation.member.engine
            self._monitor.dispatched(engine.address, _most_steps(exchange))
            try:
                return await self._relay(reservation.member, exchange, sink)
            finally:
                if _requests_on(engine) == 1:
                    self._monitor.emptied(engine.address)

    def _candidates(self, exchange: Exchange) -> list[Member]:
        ranks = self._group.pool.serving()
        if required := http.header(exchange.orders, http.REQUIRE_RANK):
            if named := _named(ranks, required):
                return named
            message = f"the request's KV is for rank {printable(required)}, not ours"
            raise ProxyError(503, message, cause=Cause.UNSENT)
        # Ranks nearly always agree, and then the body need not be read. If none of them has the
        # model, any can say so.
        if len({rank.engine.model_names for rank in ranks}) > 1:
            ranks = self._group.pool.serving(exchange.body.model) or ranks
        preferred = http.header(exchange.orders, http.PREFER_RANK)
        return (preferred and _named(ranks, preferred)) or ranks

    async def _relay(self, rank: Member, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        body, steering = exchange.body.whole(), http.dp_rank_header(rank.dp_rank)
        with await self._upstream.open(rank.engine, exchange, body, steering) as leg:
            result = await relay(leg, sink)
        # The front door is about to ask us whether that was a rank's death.
        if result is Ending.ERROR or (isinstance(result, Reply) and result.head.status >= 500):
            self._upstream.doubt(rank.engine)
        return result


def _most_steps(exchange: Exchange) -> float:
    is_small = len(exchange.body.data) <= _LARGEST_BODY_READ
    return token_limit(exchange.path, exchange.body) if is_small else math.inf


def _named(ranks: list[Member], name: bytes) -> list[Member]:
    return [rank for rank in ranks if rank.name.encode() == name]


def _requests_on(engine: Engine) -> int:
    return sum(member.in_flight for member in engine.members)
