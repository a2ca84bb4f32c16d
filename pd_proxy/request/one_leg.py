"""A request that generates nothing, so that one engine answers it, such as an embedding."""

import asyncio
import functools
import random

from pd_proxy.admission.pause import Held
from pd_proxy.admission.queue import Queue
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.legs.failure import Failure, attributed_to
from pd_proxy.legs.headers import build_header, headers_to_reach
from pd_proxy.request.bill import Caller
from pd_proxy.request.retries import Retries
from pd_proxy.resume.tokenizer import Tokenizer
from pd_proxy.tenancy.tally import Count, Counts
from proxy_core.api.prompt import Prompt
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError, StartOver
from proxy_core.exchange.exchange import Exchange
from proxy_core.http.messages import Reply
from proxy_core.http.patch import NO_CHANGE, Patch
from proxy_core.observe.timeline import PREFILL
from proxy_core.scheduling.policy import Demand


def queue_for_one_leg(deployment: Deployment, model: str) -> Queue:
    """Prefillers come first, because such work would hold up a decoder's streams."""
    prefillers, decoders = deployment.prefillers, deployment.decoders
    if prefillers.pool.eligible(model):
        return prefillers
    is_missed = deployment.needs_prefillers and not decoders.pool.eligible(model)
    return prefillers if is_missed else decoders


def tokenizer_of(deployment: Deployment, model: str) -> Tokenizer:
    best = functools.partial(queue_for_one_leg, deployment, model)
    return Tokenizer(best, (deployment.prefillers, deployment.decoders), deployment.upstream, model)


class OneLeg:
    """Sends the request to one engine after another, until one answers."""

    def __init__(
        self, deployment: Deployment, caller: Caller, exchange: Exchange, model: str
    ) -> None:
        self._deployment, self._exchange = deployment, exchange
        self._tally = caller.tally
        self._retries = Retries(deployment, exchange, model, caller.claim, caller.is_private)

    async def run(self) -> Reply:
        retries, gate = self._retries, self._deployment.state.gate
        while True:
            try:
                if gate.is_closed:
                    raise Held
                return await self._try()
            except Failure as error:
                failure = error.drop_traceback()
            except StartOver:
                retries.start_over()
                continue
            except ProxyError as error:
                return retries.give_up(error)
            if not await retries.may_retry(failure):
                return retries.give_up(failure)

    async def _try(self) -> Reply:
        deployment, exchange, retries = self._deployment, self._exchange, self._retries
        queue = queue_for_one_leg(deployment, retries.need.model)
        if not exchange.route.runs_model:
            # This takes no step, so it neither waits for a slot nor uses up a rank's turn.
            await queue.ride_out_outage(need := retries.need)
            rank = random.choice(queue.pool.eligible_ranks(need.model, need.avoid))
            return await self._ask(rank, exchange, NO_CHANGE)
        tokens = deployment.state.token_rates.tokens(Prompt(exchange.route, exchange.body))
        pauses = deployment.state.gate.closings
        with await retries.reserve(queue, retries.need, Demand(tokens)) as reservation:
            exchange.timeline.enter(PREFILL)
            rank = reservation.rank
            build = deployment.state.matching.build_for(retries.need, rank)
            salted = await retries.requirements.kept_to_weights(exchange, rank, build, pauses)
            headers = headers_to_reach(rank, is_bound=False) + build_header(rank.endpoint, build)
            try:
                reply = await self._ask(rank, salted, Patch(headers=headers))
            except asyncio.CancelledError:
                self._note_work(tokens)
                raise
        deployment.state.outliers.note_success(rank)
        self._note_work(tokens)
        return reply

    def _note_work(self, tokens: int) -> None:
        if self._tally:
            seen = Counts(Count(tokens, False), Count(0, False), Count(0, True))
            self._tally.note_seen(seen, has_output=True)

    async def _ask(self, rank: Rank, exchange: Exchange, patch: Patch) -> Reply:
        deployment = self._deployment
        with (
            attributed_to(rank),
            await deployment.upstream.open(rank, exchange, patch) as leg,
        ):
            leg.set_deadline(deployment.deadlines.prefill, "did not reply")
            if (reply := await leg.reply()).head.status != 200:
                raise Failure.of_reply(rank, reply)
        return reply
