"""Finding out who is to blame for a failure, and whether the request gets another try.

The rules are in retry_policy.py. This file gathers the facts that they need.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from pd_proxy.admission.queue import Queue
from pd_proxy.admission.shares import Claim
from pd_proxy.fleet.deployment import Deployment
from pd_proxy.legs.failure import Failure
from pd_proxy.request.requirements import Requirements
from pd_proxy.request.retry_policy import Attempts, Others, Verdict
from pd_proxy.scheduling.matching import Constraints, can_exchange_kv
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import Cause, ProxyError, StartOver, for_log
from proxy_core.exchange.exchange import Exchange, printable
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import QUEUE
from proxy_core.scheduling.load import BY_TOKENS, Reservation
from proxy_core.scheduling.policy import Demand
from proxy_core.vllm import refusals
from registry import clock
from registry.messages import Build

log = logging.getLogger(__name__)

_SECOND_LOOK = 0.25
_MOST_STARTS = 100
# For this long after this process has stalled, failures are not counted against endpoints.
_AFTER_OWN_FREEZE = 5.0


class _LastFailure(NamedTuple):
    status: int
    message: str
    param: str | None
    reply: Reply | None

    @classmethod
    def of(cls, failure: Failure) -> "_LastFailure":
        return cls(failure.status, str(failure), failure.param, failure.reply)


class Retries:
    """One request's failures so far, and the endpoints that it should now avoid."""

    def __init__(
        self,
        deployment: Deployment,
        exchange: Exchange,
        model: str,
        claim: Claim,
        is_private: bool = False,
        pinned: Sequence[Rank] = (),
    ) -> None:
        """A check of the cluster names the ranks that its request must use, as `pinned`."""
        self.need = Constraints(
            model,
            needs_prefiller=exchange.route.generates and deployment.needs_prefillers,
            decoder_can_prefill=deployment.connector.decoder_can_prefill,
        )
        self.requirements = Requirements(deployment, exchange.route, is_private)
        self.distrusts_kv = False  # then it uses none that it has not computed itself
        self.pinned = pinned
        self._claim = claim
        self.local_prefill_cause = ""  # why the next attempts must do without a prefiller
        self.may_send_ids, self._has_sent_ids = True, False  # the prompt's, to its decoder
        self.build_of_stream: Build | None = None  # known once the client has had output
        self._starts = 0
        self._failed_rank: Rank | None = None
        # With --any-model, an adapter is routed as its parent, or as any model.
        self._is_name_unlisted = model != exchange.body.model
        self._deployment = deployment
        self._public_id, self._timeline = exchange.public_id, exchange.timeline
        self._attempts = Attempts(deployment.retry_limits)
        # A copy, because a traceback in here would keep the prompt in memory until a full GC.
        self._last_failure: _LastFailure | None = None
        self._unproven_prefiller: Rank | None = None  # no output has come from its KV yet
        # Every request adds to the budget from which retries are paid.
        deployment.retry_budget.earn()

    async def reserve(
        self, queue: Queue, need: Constraints, demand: Demand, holds: Rank | None = None
    ) -> Reservation[Rank]:
        """Wait for a rank, on an endpoint that has not failed this request if there is one."""
        for rank in self.pinned:
            if rank.endpoint.role == queue.pool.role:
                return queue.pool.reserve_on(rank, demand)
        error = None
        while True:
            try:
                reservation = await self._reserve(queue, need, demand, holds)
            except ProxyError as outage:
                if error and outage.status in (502, 503) and not isinstance(outage, StartOver):
                    raise ProxyError(503, str(error)) from None
                raise
            if not self.requirements:
                return reservation
            with contextlib.ExitStack() as held:
                endpoint = held.enter_context(reservation).rank.endpoint
                if not (error := await self.requirements.unmet_by(reservation.rank)):
                    held.pop_all()
                    return reservation
            need = need._replace(unable=need.unable | {endpoint}, is_retry=True)
            self.need = self.need._replace(unable=need.unable)
            # One that is down may be able, and is waited for.
            members = queue.pool.endpoints.values()
            if all(one in need.unable for one in members if one.serves(need.model)):
                raise error

    async def _reserve(
        self, queue: Queue, need: Constraints, demand: Demand, holds: Rank | None
    ) -> Reservation[Rank]:
        started = clock.now()
        self._timeline.enter(QUEUE)
        try:
            reservation = await queue.reserve(need, demand, self._claim, holds)
        finally:
            self._timeline.add(QUEUE, started, queue.pool.role)
        # `avoid` names whole endpoints, but a DP proxy's independent ranks fail one by one.
        if (rank := reservation.rank) is not self._failed_rank:
            return reservation
        if not (others := [other for other in rank.endpoint.load.choices if other is not rank]):
            return reservation
        with reservation:
            return queue.pool.reserve_on(min(others, key=BY_TOKENS), demand)

    def require_room(self, of_prefiller: float, of_decoder: float) -> None:
        """Go to engines with at least these context lengths from now on, if there are any."""
        shortest_for, before = self._deployment.state.matching.shortest_for, self.need.lengths
        lengths = (
            max(before[0], shortest_for(of_prefiller)),
            max(before[1], shortest_for(of_decoder)),
        )
        self.need = self.need._replace(lengths=lengths)

    def is_outgrown(self, endpoint: Endpoint) -> bool:
        """Say whether another endpoint of its role serves the model with a longer context."""
        others = self._deployment.membership.pool_of(endpoint).serving(self.need.model)
        return any(other.max_model_len > endpoint.max_model_len for other in others)

    def do_without_prefiller(self, cause: str) -> None:
        self.local_prefill_cause = cause
        self.need = self.need._replace(needs_prefiller=False)

    def distrust_kv(self, cause: str) -> None:
        """The next attempt takes KV from no prefiller and no cache, so no such doubt can recur."""
        self.do_without_prefiller(cause)
        self.distrusts_kv = True

    def note_stream_began(self, build: Build) -> None:
        self.build_of_stream = self.build_of_stream or build

    def start_over(self) -> None:
        """An attempt was sent back before anything had failed. Raises if that goes on and on."""
        self._starts += not self._deployment.state.gate.is_closed
        if self._starts > _MOST_STARTS:
            raise ProxyError(503, str(StartOver()))
        self.need = self.need._replace(is_retry=True)

    def note_suspended(self, need: Constraints) -> None:
        """That is no failure, so it uses up nothing."""
        self.need, self._starts = need._replace(lengths=(0, 0)), 0
        self.require_room(*need.lengths)
        self._claim.wait_anew(clock.now())

    def note_prefilled(self, prefiller: Rank) -> None:
        self._unproven_prefiller = prefiller

    def note_ids_sent(self) -> None:
        self._has_sent_ids = True

    def note_output(self) -> None:
        if prefiller := self._unproven_prefiller:
            self._unproven_prefiller = None
            self._deployment.state.outliers.note_success(prefiller)

    async def may_retry(self, failure: Failure) -> bool:
        """Judge the failure of an attempt that sent the client nothing."""
        if self._can_be_mended(failure):
            self._last_failure, self._unproven_prefiller = _LastFailure.of(failure), None
            self.need = self.need._replace(is_retry=True)
            return await self._allow(Verdict.RETRY, set(), failure, "retries", "retrying")
        suspects = await self.blame(failure)
        verdict = await self._judge(failure, got_further=False)
        return await self._allow(verdict, suspects, failure, "retries", "retrying")

    async def may_resume(
        self, failure: Failure, rewind: Callable[[Failure], Awaitable[bool]]
    ) -> bool:
        """Judge a cut stream. `rewind` prepares its continuation, or returns False."""
        suspects = await self.blame(failure)
        self.need = self.need._replace(began_on=self.build_of_stream)
        verdict = await self._judge(failure, got_further=True)
        if verdict is Verdict.GIVE_UP or not await rewind(failure):
            return False
        return await self._allow(verdict, suspects, failure, "resumes", "resuming")

    def _can_be_mended(self, failure: Failure) -> bool:
        """Change the next attempt, if the failure is no one's fault and that would avoid it."""
        deployment, endpoint = self._deployment, failure.rank.endpoint
        if deployment.state.gate.is_closed and failure.cause is not Cause.FINAL:
            return True
        # The ids may have taken the body over a limit that it would otherwise have kept.
        if failure.status == 413 and self._has_sent_ids:
            self.may_send_ids = self._has_sent_ids = False
            return True
        # `dp=N` has claimed more ranks than the engine has, and it has no metrics to show that.
        count = refusals.ranks_it_has(failure.reply.body) if failure.reply else 0
        if 0 < count <= (failure.rank.dp_rank or 0):
            endpoint.note_ranks_found(count)
            return True
        # Only the engine knows the prompt's true length, and it says 400 if that is too long.
        if failure.refusal == 400 and self.is_outgrown(endpoint):
            before, longer = self.need.lengths, endpoint.max_model_len + 1
            self.require_room(longer if endpoint.role == "prefill" else 0, longer)
            return self.need.lengths != before
        prefiller = self._unproven_prefiller
        # On /v1/responses, vLLM fails a stream by closing its connection.
        if not (prefiller and (failure.refusal == 500 or failure.cause is Cause.DIED)):
            return False
        if can_exchange_kv(prefiller.endpoint, endpoint):
            return False
        if deployment.connector.decoder_can_prefill:
            self.do_without_prefiller("unreadable_kv")
        return deployment.connector.decoder_can_prefill

    def give_up(self, error: ProxyError, has_streamed: bool = False) -> Reply:
        """Return the engine's own refusal if the client can still be given it, or else raise."""
        failure = _LastFailure.of(error) if isinstance(error, Failure) else None
        # The last engine's failure tells the client more than "no engine is serving" would.
        if not failure and error.status == 503:
            failure = self._last_failure
        if not failure:
            raise error
        if failure.reply and not has_streamed:
            return failure.reply
        raise ProxyError(failure.status, failure.message, failure.param) from None

    async def blame(self, failure: Failure) -> set[Endpoint]:
        """Count the failure against the endpoints that may be at fault, and return them."""
        deployment, cause, need = self._deployment, failure.cause, self.need
        pool_of = deployment.membership.pool_of
        self._last_failure = _LastFailure.of(failure)
        suspects = await self._suspects(failure)
        # With --any-model, clients can ask for names that no engine has.
        is_clients_fault = self._is_name_unlisted and failure.refusal == 404
        if cause is Cause.DECLINED and failure.refusal and not is_clients_fault:
            deployment.upstream.note_refusal(failure.rank, failure.refusal)
        were_we_late = deployment.prober.own_freezes.any_since(clock.now() - _AFTER_OWN_FREEZE)
        if not (is_clients_fault or were_we_late):
            for rank in suspects:
                pool = pool_of(rank.endpoint)
                outliers = deployment.state.outliers
                outliers.note_failure(rank, cause, for_log(failure), pool, need.model)
        endpoints = {rank.endpoint for rank in suspects}
        if cause not in (Cause.STALE, Cause.FINAL, Cause.LOCAL):
            failed = frozenset(peer for one in endpoints for peer in pool_of(one).group_of(one))
            need = need._replace(avoid=need.avoid | failed, failed_last=failed)
        # An engine that has paused under the request gets as long as a first token would.
        patience = deployment.deadlines.first_token if cause is Cause.STALLED else need.patience
        self.need = need._replace(is_retry=True, patience=patience)
        self._failed_rank = failure.rank if failure.rank.endpoint.is_independent else None
        return endpoints

    async def _suspects(self, failure: Failure) -> set[Rank]:
        prefiller, self._unproven_prefiller = self._unproven_prefiller, None
        # A decoder also answers 500 when the KV that it is given is bad, or its prefiller has died.
        if not (prefiller and failure.cause is Cause.FAILED and failure.refusal == 500):
            return {failure.rank}
        is_dead = await self._deployment.prober.is_gone(prefiller.endpoint)
        # One of the two may have restarted as another version since it was last asked.
        for rank in (prefiller, failure.rank):
            self._deployment.prober.doubt_listing(rank.endpoint)
        return {prefiller} if is_dead else {prefiller, failure.rank}

    async def _judge(self, failure: Failure, got_further: bool) -> Verdict:
        others = await self._others(failure)
        return self._attempts.judge(failure.cause, failure.status, got_further, others)

    async def _others(self, failure: Failure) -> Others:
        endpoint, need = failure.rank.endpoint, self.need
        pool = self._deployment.membership.pool_of(endpoint)
        is_declined = failure.cause is Cause.DECLINED
        if any(other not in need.avoid for other in pool.eligible(need.model, need.avoid)):
            return Others.UNTRIED
        if is_declined or failure.cause is Cause.UNSENT:
            # Without this wait, the request would use up its tries before a probe finds the outage.
            await asyncio.gather(*map(self._deployment.prober.is_gone, pool.eligible(need.model)))
        if pool.why_empty(need.model):
            return Others.NONE_UP
        if not endpoint.lifecycle.can_serve and not is_declined:
            return Others.ALL_TRIED_AND_IT_HAS_GONE
        # One rank has declined, and another behind the same address may not.
        has_ranks = len(endpoint.ranks) > 1 or (endpoint.is_node and not endpoint.heartbeat)
        return Others.UNTRIED if is_declined and has_ranks else Others.ALL_TRIED

    async def _allow(
        self, verdict: Verdict, suspects: set[Endpoint], failure: Failure, kind: str, verb: str
    ) -> bool:
        if verdict is Verdict.GIVE_UP:
            return False
        if verdict is Verdict.RETRY_ON_BUDGET and not await self._can_afford(suspects):
            self._deployment.state.count_retry("over_budget")
            return False
        self._deployment.state.count_retry(kind)
        fields = {"request_id": (request_id := printable(self._public_id))}
        log.info("%s id=%s: %s", verb, request_id, for_log(failure), extra={"fields": fields})
        return True

    async def _can_afford(self, suspects: set[Endpoint]) -> bool:
        if self._deployment.retry_budget.spend():
            return True
        # A retry after a death is free. A dying engine answers 500 too, and a DP proxy needs a
        # moment to find that out.
        for pause in (0, _SECOND_LOOK):
            await asyncio.sleep(pause)
            if any(await asyncio.gather(*map(self._deployment.prober.is_gone, suspects))):
                return True
            if (rank := self._failed_rank) and rank not in rank.endpoint.ranks:
                return True
        return False
