"""One request's way through a DP proxy: to one rank, with its id and body as they came."""

import contextlib
import math
import random
from collections.abc import Iterator

from dp_proxy.liveness import OpenLegs
from dp_proxy.loads import Loads, read_header
from dp_proxy.node.readiness import Readiness
from dp_proxy.step_sync.monitor import Monitor
from proxy_core.api.events import Ending
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.builds import context_needed, digest
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http import messages as http
from proxy_core.http.messages import Reply
from proxy_core.http.patch import Patch
from proxy_core.relay.leg import Leg
from proxy_core.relay.sink import StreamSink
from proxy_core.relay.stream import first_output
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand, with_room
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.token_meter import MeteredLeg, TokenMeter
from proxy_core.upstream import Upstream
from proxy_core.vllm import refusals
from proxy_core.vllm.requests import dp_rank_header, without_transfer_params

# Reading a larger body for its token limit would hold up other streams, to save one step.
_LARGEST_BODY_READ = 2**20


class DecodeOnRank:
    """Reserves a rank for each request, tells step sync about it, and relays the reply."""

    def __init__(
        self,
        pool: Pool,
        readiness: Readiness,
        monitor: Monitor,
        upstream: Upstream,
        meter: TokenMeter,
        loads: Loads,
        open_legs: OpenLegs,
    ) -> None:
        self._pool = pool
        self._readiness = readiness
        self._monitor = monitor
        self._upstream = upstream
        self._meter = meter
        self._loads = loads
        self._open_legs = open_legs
        self._rates = TokenRates()

    async def __call__(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        route, control = exchange.route, exchange.control_headers
        sender, tokens = read_header(http.header(control, http.LOAD))
        # A front door that reports its load has checked the body, which can be large.
        if tokens is None:
            exchange = _checked_request(exchange)
        was_reserved = http.header(control, http.RESERVED) == b"1"
        if reason := self._readiness.why_refusing(was_reserved):
            raise ProxyError(503, reason, cause=Cause.UNSENT)
        if not route.runs_model:
            return await self._tokenize(exchange, sink)
        if http.header(control, http.NO_IDLE) == b"1":
            self._monitor.forbid_idles()

        body = exchange.body
        demand = Demand(self._rates.tokens(Prompt(route, body)) if tokens is None else tokens)
        limit = unseen = math.inf
        if body.size <= _LARGEST_BODY_READ:
            limit, unseen = route.token_limit(body), route.unseen_tokens(body)
        with (
            self._reserve(exchange, demand, limit) as reservation,
            self._loads.counting(reservation, sender),
            self._dispatched(rank := reservation.rank, limit),
            await self._open(rank, exchange) as leg,
            self._open_legs.keeping(exchange, rank, leg),
        ):
            metered = MeteredLeg(self._meter, leg, reservation, exchange.timeline, unseen)
            output = await first_output(leg)
            if isinstance(output, Reply):
                metered.note_reply(output)
                result: Reply | Ending = output
            else:
                with metered:
                    result = await output.copy_to(sink, sink.lane(route.sift, _no_notes))
        return self._checked(result, rank)

    async def _tokenize(self, exchange: Exchange, sink: StreamSink) -> Reply | Ending:
        # This takes no step, so it is not the rank's turn and does not make the rank busy.
        rank = random.choice(random.choice(self._endpoints_for(exchange)).ranks)
        with await self._open(rank, exchange) as leg:
            output = await first_output(leg)
            result = output if isinstance(output, Reply) else await output.copy_to(sink, None)
        return self._checked(result, rank)

    def _reserve(self, exchange: Exchange, demand: Demand, limit: float) -> Reservation[Rank]:
        if required := http.header(exchange.control_headers, http.REQUIRE_RANK):
            if rank := _named(self._pool.eligible(), required):
                return self._pool.reserve_on(rank, demand)
            message = f"the request's KV is for rank {printable(required)}, not ours"
            raise ProxyError(503, message, cause=Cause.UNSENT)
        endpoints = _of_build(self._endpoints_for(exchange), exchange)
        endpoints = _with_room_for(context_needed(demand.tokens, limit), endpoints)
        preferred = http.header(exchange.control_headers, http.PREFER_RANK)
        if preferred and (rank := _named(endpoints, preferred)):
            return self._pool.reserve_on(rank, demand)
        return self._pool.reserve(with_room([endpoint.load for endpoint in endpoints]), demand)

    def _endpoints_for(self, exchange: Exchange) -> list[Endpoint]:
        endpoints = self._pool.eligible()
        # Ranks nearly always have the same models, and then the body need not be read. If none of
        # them has the model, any can say so.
        if len({endpoint.model_names for endpoint in endpoints}) > 1:
            return self._pool.eligible(exchange.body.model) or endpoints
        return endpoints

    @contextlib.contextmanager
    def _dispatched(self, rank: Rank, token_limit: float) -> Iterator[None]:
        endpoint = rank.endpoint
        self._monitor.dispatched(endpoint.address, token_limit)
        try:
            yield
        finally:
            # The request that is ending is still counted.
            if endpoint.in_flight == 1:
                self._monitor.emptied(endpoint.address)

    async def _open(self, rank: Rank, exchange: Exchange) -> Leg:
        to_rank = Patch(headers=dp_rank_header(rank.dp_rank))
        try:
            return await self._upstream.open(rank, exchange, to_rank)
        except ProxyError as error:
            if error.cause is Cause.LOCAL:
                # Another node may have sockets to spare, so the front door should retry.
                raise error.correct_cause(Cause.UNSENT) from None
            raise

    def _checked(self, result: Reply | Ending, rank: Rank) -> Reply | Ending:
        """Learn from a refusal, before the front door hears of it."""
        if result is Ending.ERROR:
            # The front door is about to ask us whether that was a rank's death.
            self._upstream.note_refusal(rank, 500)
        elif isinstance(result, Reply) and (status := result.head.status) != 200:
            if refusals.cause_of(status, result.body) is not Cause.FINAL:
                self._upstream.note_refusal(rank, status)
            if status == 401:
                raise refusals.key_refused(rank.endpoint.label)
        return result


def _checked_request(exchange: Exchange) -> Exchange:
    route, body = exchange.route, exchange.body
    route.refuse_unsupported(body)
    plain = without_transfer_params(body)
    # KV parameters describe one sequence, and an engine would give that one's KV to all of them.
    if plain is not body and not route.sequences(body).is_one:
        return exchange.with_body(plain)
    return exchange


def _of_build(endpoints: list[Endpoint], exchange: Exchange) -> list[Endpoint]:
    """Keep the ranks that can read the request's KV, if the front door has said which those are."""
    if not (wanted := http.header(exchange.control_headers, http.BUILD)):
        return endpoints
    if found := [one for one in endpoints if wanted in map(digest, one.builds)]:
        return found
    raise ProxyError(503, "no rank that can read the request's KV is up", cause=Cause.UNSENT)


def _with_room_for(length: float, endpoints: list[Endpoint]) -> list[Endpoint]:
    length = min(length, max([one.max_model_len for one in endpoints]))
    return [one for one in endpoints if one.max_model_len >= length]


def _no_notes(notes: list[bytes]) -> None:
    """Only a front door resumes streams."""


def _named(endpoints: list[Endpoint], name: bytes) -> Rank | None:
    ranks = (rank for endpoint in endpoints for rank in endpoint.ranks)
    return next((rank for rank in ranks if rank.name.encode() == name), None)
