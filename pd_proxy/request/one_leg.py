"""A request that generates nothing, so that one engine answers it, such as an embedding."""

import asyncio
import random
from dataclasses import dataclass

from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.legs.headers import build_header, headers_to_reach
from pd_proxy.request.context import Phase, RequestContext
from pd_proxy.request.filters import filtered_reply
from pd_proxy.request.reserving import Reserver
from pd_proxy.request.weights import WeightsGuard
from pd_proxy.resume.tokenizer import Tokenizers
from proxy_core.endpoints.endpoint import Rank
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.messages import Reply
from proxy_core.http.patch import NO_CHANGE, Patch
from proxy_core.relay.stream import ParsedReply
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.token_rates import TokenRates
from proxy_core.upstream import Upstream


@dataclass(frozen=True, kw_only=True)
class OneLeg:
    """Makes such a request's attempts, in place of the `Attempter`."""

    reserver: Reserver
    tokenizers: Tokenizers
    weights: WeightsGuard
    token_rates: TokenRates
    upstream: Upstream
    outliers: OutlierDetector
    timeout: float

    async def attempt(self, request: RequestContext) -> Reply:
        request.begin_attempt()
        queue, constraints = self.tokenizers.best_queue(request.model), request.constraints
        if not request.route.runs_model:
            # This takes no step, so it neither waits for a slot nor uses up a rank's turn.
            await queue.ride_out_outage(constraints)
            rank = random.choice(queue.pool.eligible_ranks(request.model, constraints.avoid))
            return await self._ask(rank, request.exchange, NO_CHANGE)
        tokens = self.token_rates.tokens(request.prompt)
        request.timeline.estimate_prompt(tokens)
        # Counting a list takes another pass over it, so we do that only if slots can run out.
        may_wait = queue.pool.slots or request.usage_tap
        demand = Demand(
            tokens, sequences=request.route.count_prompts(request.body) if may_wait else 1
        )
        with await self.reserver.reserve(request, queue, constraints, demand) as reservation:
            request.enter(Phase.PREFILL)
            rank = reservation.rank
            build = self.reserver.matching.build_for(request.constraints, rank)
            exchange = await self.weights.salted(request, rank, build)
            headers = headers_to_reach(rank, is_bound=False) + build_header(rank.endpoint, build)
            try:
                reply = await self._ask(rank, exchange, Patch(headers=headers))
            except asyncio.CancelledError:
                request.work.note_one_leg(tokens)
                raise
        if self.weights.salt.continuity:
            await self.weights.rule_out_missed_pause(request)
        self.outliers.note_success(rank)
        request.work.note_one_leg(tokens)
        # An embedding is large, so it is parsed only for its usage.
        if not request.usage_tap:
            return reply
        event = request.family.readers[request.route].whole(reply.body)
        return filtered_reply(request, ParsedReply(reply.head, reply.body, event))

    async def _ask(self, rank: Rank, exchange: Exchange, patch: Patch) -> Reply:
        with attributed_to(rank), await self.upstream.open(rank, exchange, patch) as leg:
            leg.set_deadline(self.timeout, "did not reply")
            if (reply := await leg.reply()).head.status != 200:
                raise Failure.of_reply(rank, reply)
        return reply
