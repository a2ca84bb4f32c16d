"""The way of one request through a node: to one rank, with its id and body as they came."""

import math
import random

from dp_proxy.loads import Loads, read_header
from dp_proxy.node.readiness import Readiness
from dp_proxy.signs import OpenLegs
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.api import TOKENIZER_PATHS
from proxy_core.api.prompt import Prompt
from proxy_core.api.token_limit import token_limit, unseen_tokens
from proxy_core.endpoints.endpoint import Endpoint, Member
from proxy_core.endpoints.pool import Pool, Reservation
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http import messages as http
from proxy_core.http.events import Ending
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import Streaming, Timeline
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import StreamSink, first_output, relay
from proxy_core.scheduling.load import RankLoad
from proxy_core.scheduling.policy import Demand, open_nodes
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.upstream import Upstream
from proxy_core.vllm import refusals

# Reading a larger body for its limit would hold up other streams, to save one step.
_LARGEST_BODY_READ = 2**20


class DecodeOnRank:
    def __init__(
        self,
        pool: Pool,
        readiness: Readiness,
        monitor: Monitor,
        upstream: Upstream,
        loads: Loads,
        open_legs: OpenLegs,
    ) -> None:
        self._pool = pool
        self._readiness = readiness
        self._open_legs = open_legs
        self._monitor = monitor
        self._upstream = upstream
        self._loads = loads
        self._rates = TokenRates()

    async def __call__(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        was_reserved = http.header(exchange.orders, http.RESERVED) == b"1"
        if reason := self._readiness.why_refusing(was_reserved):
            raise ProxyError(503, reason, cause=Cause.UNSENT)
        path, body = exchange.path, exchange.body
        if path in TOKENIZER_PATHS:
            # It takes no step, so it is not the rank's turn and does not make the rank busy.
            member = random.choice(random.choice(self._engines_for(exchange)).members)
            return await self._relay(member, exchange, sink, None)
        if http.header(exchange.orders, http.NO_IDLE) == b"1":
            self._monitor.forbid_idles()
        sender, tokens = read_header(http.header(exchange.orders, http.LOAD))
        demand = Demand(self._rates.tokens(Prompt(path, body)) if tokens is None else tokens)
        with self._reserve(exchange, demand) as held, self._loads.counting(held, sender):
            endpoint, is_small = held.member.endpoint, len(body.data) <= _LARGEST_BODY_READ
            held.unseen_tokens = unseen_tokens(path, body) if is_small else math.inf
            self._monitor.dispatched(
                endpoint.address, token_limit(path, body) if is_small else math.inf
            )
            try:
                return await self._relay(held.member, exchange, sink, held)
            finally:
                if sum(member.in_flight for member in endpoint.members) == 1:
                    self._monitor.emptied(endpoint.address)

    def _reserve(self, exchange: Exchange, demand: Demand) -> Reservation:
        if required := http.header(exchange.orders, http.REQUIRE_RANK):
            if rank := _named(self._pool.eligible(), required):
                return self._pool.reserve_on(rank, demand)
            message = f"the request's KV is for rank {printable(required)}, not ours"
            raise ProxyError(503, message, cause=Cause.UNSENT)
        endpoints = self._engines_for(exchange)
        preferred = http.header(exchange.orders, http.PREFER_RANK)
        if preferred and (rank := _named(endpoints, preferred)):
            return self._pool.reserve_on(rank, demand)
        return self._pool.reserve(open_nodes([endpoint.books for endpoint in endpoints]), demand)

    def _engines_for(self, exchange: Exchange) -> list[Endpoint]:
        endpoints = self._pool.eligible()
        # Ranks nearly always agree, and then the body need not be read. If none of them has the
        # model, any can say so.
        if len({endpoint.model_names for endpoint in endpoints}) > 1:
            return self._pool.eligible(exchange.body.model) or endpoints
        return endpoints

    async def _relay(
        self,
        rank: Member,
        exchange: Exchange,
        sink: StreamSink,
        reservation: Reservation | None,
    ) -> Reply | Ending:
        body, steering = exchange.body.whole(), http.dp_rank_header(rank.dp_rank)
        try:
            leg = await self._upstream.open(rank, exchange, body, steering)
        except ProxyError as error:
            if error.cause is Cause.LOCAL:
                error.cause = Cause.UNSENT  # another node may have sockets to spare
            raise
        with leg, self._open_legs.keeping(exchange.id, rank, leg):
            result = await (
                _decode(leg, reservation, exchange.timeline, sink)
                if reservation
                else relay(leg, sink)
            )
        if result is Ending.ERROR:
            # The front door is about to ask us whether that was a rank's death.
            self._upstream.note_refusal(rank, 500)
        elif isinstance(result, Reply) and (status := result.head.status) != 200:
            if refusals.cause_of(status, result.body) is not Cause.FINAL:
                self._upstream.note_refusal(rank, status)
            if status == 401:
                raise refusals.key_refused(rank.endpoint.label)
        return result


async def _decode(
    leg: Leg, reservation: Reservation, timeline: Timeline, sink: StreamSink
) -> Reply | Ending:
    leg.on_tick = reservation.note_tick
    output = await first_output(leg)
    if isinstance(output, Reply):
        timeline.note_reply(output, reservation, leg)
        return output
    with Streaming(timeline, reservation, leg):
        return await output.copy_to(sink)


def _named(endpoints: list[Endpoint], name: bytes) -> RankLoad | None:
    ranks = (rank for endpoint in endpoints for rank in endpoint.books.ranks)
    return next((rank for rank in ranks if rank.place.name.encode() == name), None)
