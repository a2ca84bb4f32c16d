"""One request's way through a DP proxy: to one rank, with its id and body as they came."""

import math
from dataclasses import dataclass, field

from dp_proxy.choice import RankChooser
from dp_proxy.liveness import OpenLegs
from dp_proxy.loads import Loads, read_header
from dp_proxy.node.readiness import Readiness
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange
from proxy_core.http import messages as http
from proxy_core.http.field_values import is_true
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.outlet import Outlet
from proxy_core.relay.stream import Stream, first_output
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.token_meter import MeteredLeg, TokenMeter
from proxy_core.upstream import Upstream

# Reading a larger body for its token limit would delay other streams, to save one step.
_LARGEST_BODY_READ = 2**20


@dataclass(frozen=True)
class DecodeOnRank:
    """Reserves a rank for each request, tells step sync about it, and relays the reply."""

    pool: Pool
    chooser: RankChooser
    readiness: Readiness
    monitor: Monitor
    upstream: Upstream
    meter: TokenMeter
    loads: Loads
    open_legs: OpenLegs
    rates: TokenRates = field(default_factory=TokenRates)

    async def __call__(self, exchange: Exchange, outlet: Outlet) -> Reply | Ending:
        route, control = exchange.route, exchange.control_headers
        sender, tokens = read_header(http.header(control, http.LOAD))
        # A front door that reports its load has checked the body, which can be large.
        if tokens is None:
            exchange = self._checked_request(exchange)
        if route.follows_request:
            return await self._pass_on(self.open_legs.rank_of(exchange), exchange, outlet)
        was_reserved = http.header(control, http.RESERVED) == b"1"
        if reason := self.readiness.why_refusing(was_reserved):
            raise ProxyError(503, reason, cause=Cause.UNSENT)
        if not route.runs_model:
            return await self._pass_on(self.chooser.any_rank(exchange), exchange, outlet)
        if http.header(control, http.NO_IDLE) == b"1":
            self.monitor.forbid_idles()

        body = exchange.body
        demand = Demand(self.rates.tokens(Prompt(route, body)) if tokens is None else tokens)
        limit = unseen = math.inf
        if body.size <= _LARGEST_BODY_READ:
            limit = route.token_limit(body)
            unseen = 0 if (is_streamed := is_true(body, "stream")) else limit
            exchange.timeline.note_request(body.model, is_streamed)
        exchange.timeline.estimate_prompt(demand.tokens)
        with self.chooser.reserve(exchange, demand, limit) as reservation:
            endpoint = reservation.rank.endpoint
            self.monitor.dispatched(endpoint.address, limit)
            self.loads.add(reservation, sender)
            try:
                result = await self._decode(exchange, outlet, reservation, unseen)
            finally:
                self.loads.remove(reservation)
                # The request that is ending is still counted.
                if endpoint.in_flight == 1:
                    self.monitor.emptied(endpoint.address)
        return self._checked(result, reservation.rank)

    async def _decode(
        self, exchange: Exchange, outlet: Outlet, reservation: Reservation[Rank], unseen: float
    ) -> Reply | Ending:
        with await self._open(reservation.rank, exchange) as leg:
            self.open_legs.add(exchange, reservation.rank, leg)
            try:
                metered = MeteredLeg(self.meter, leg, reservation, exchange.timeline, unseen)
                output = await first_output(leg)
                if isinstance(output, Reply):
                    metered.note_reply(output)
                    return output
                with metered:
                    return await _copy(output, outlet)
            finally:
                self.open_legs.remove(exchange, leg)

    async def _pass_on(self, rank: Rank, exchange: Exchange, outlet: Outlet) -> Reply | Ending:
        # This takes no step, so it is not the rank's turn and does not make the rank busy.
        with await self._open(rank, exchange) as leg:
            output = await first_output(leg)
            result = output if isinstance(output, Reply) else await _copy(output, outlet)
        return self._checked(result, rank)

    def _checked_request(self, exchange: Exchange) -> Exchange:
        route = exchange.route
        exchange = exchange.with_body(body := route.with_model(exchange.body))
        route.refuse_unsupported(body)
        plain = self.pool.family.requests.without_transfer_params(body)
        # KV parameters describe one sequence, and an engine would give its KV to all of them.
        if plain is not body and not route.sequences(body).is_one:
            return exchange.with_body(plain)
        return exchange

    async def _open(self, rank: Rank, exchange: Exchange) -> Leg:
        to_rank = Patch(headers=http.dp_rank_header(rank.dp_rank))
        try:
            return await self.upstream.open(rank, exchange, to_rank)
        except ProxyError as error:
            if error.cause is Cause.LOCAL:
                # Another node may have sockets to spare, so the front door should retry.
                raise error.correct_cause(Cause.UNSENT) from None
            raise

    def _checked(self, result: Reply | Ending, rank: Rank) -> Reply | Ending:
        """Learn from a refusal, before the front door hears of it."""
        if result is Ending.ERROR:
            # The front door is about to ask us whether that was a rank's death.
            self.upstream.note_refusal(rank, 500)
        elif isinstance(result, Reply) and (status := result.head.status) != 200:
            if rank.endpoint.family.refusals.cause_of(status, result.body) is not Cause.FINAL:
                self.upstream.note_refusal(rank, status)
            if status == 401:
                raise ProxyError.key_refused(rank.endpoint.label)
        return result


async def _copy(stream: Stream, outlet: Outlet) -> Ending:
    leg = stream.leg
    outlet.begin(stream.head)
    outlet.attach(leg)
    leg.set_lane(outlet.lane(leg.reader.sift_for(outlet.takes_notes, hides_ids=True)))
    try:
        return await stream.pump(outlet.write)
    finally:
        outlet.detach(leg)
