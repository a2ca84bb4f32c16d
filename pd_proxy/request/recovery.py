"""Finding out who is to blame for a failure, and whether the request gets another try.

retry_policy.py counts the tries. This file gathers the facts that it needs, and knows the failures
that the next attempt can simply avoid.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.legs.failure import Failure
from pd_proxy.request.client_stream import why_not_resumable
from pd_proxy.request.context import RequestContext
from pd_proxy.request.counters import Counters
from pd_proxy.request.reserving import Reserver
from pd_proxy.request.retry_policy import Budget, Others, Verdict
from pd_proxy.scheduling.matching import can_exchange_kv
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError, Reason, for_log
from proxy_core.exchange.exchange import printable
from proxy_core.observe.timeline import Decision
from proxy_core.upstream import Upstream
from registry import clock

log = logging.getLogger(__name__)

_SECOND_LOOK = 0.25
# For this long after this process was frozen, failures are not counted against endpoints.
_AFTER_OWN_FREEZE = 5.0


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """Judges the failures of one deployment's requests."""

    reserver: Reserver
    prober: Prober
    upstream: Upstream
    outliers: OutlierDetector
    budget: Budget
    counters: Counters
    decoder_can_prefill: bool
    patience: float  # with an engine that has stalled under a request

    def start_over(self, request: RequestContext, reason: Reason) -> None:
        # Only whoever suspends a stream knows why.
        if reason is not Reason.SUSPENSION:
            request.timeline.note(Decision.STARTED_OVER, reason.value)
        request.history.note_start_over(reason)
        request.constrain(request.constraints._replace(is_retry=True))

    async def may_retry(self, request: RequestContext, failure: Failure) -> bool:
        """Judge the failure of an attempt that sent the client nothing."""
        if self._avoid_next_time(request, failure):
            request.history.note(failure)
            request.constrain(request.constraints._replace(is_retry=True))
            return self._go_on(request, failure, Decision.RETRIED)
        suspects = await self.blame(request, failure)
        verdict = request.history.judge(failure, False, await self._others(request, failure))
        if not (why := await self._why_not(request, verdict, suspects)):
            return self._go_on(request, failure, Decision.RETRIED)
        # A bad request needs no reason.
        if failure.status >= 500 or failure.cause is not Cause.FINAL:
            decision = Decision.NOT_RESUMED if request.has_streamed else Decision.NOT_RETRIED
            request.timeline.note(decision, why)
        return False

    def check_pause(self, request: RequestContext, cut: Failure) -> None:
        """Raise if a cut stream may not go on, as its engines may have other weights by now."""
        if request.passage.has_other_adapter:
            request.timeline.note(Decision.NOT_RESUMED, "its adapter changed while it ran")
        elif not request.passage.may_resume:
            request.timeline.note(Decision.NOT_RESUMED, "the engines were paused while it ran")
        request.passage.check(cut)

    async def may_resume(
        self, request: RequestContext, cut: Failure, rewind: Callable[[Failure], Awaitable[bool]]
    ) -> bool:
        """Judge a cut stream. `rewind` prepares its continuation, or returns False."""
        suspects = await self.blame(request, cut)
        verdict = request.history.judge(cut, True, await self._others(request, cut))
        try:
            is_impossible = verdict is not Verdict.GIVE_UP and not await rewind(cut)
        except ProxyError as error:
            request.timeline.note(Decision.NOT_RESUMED, for_log(error))
            raise error.of_kind(cut.kind) from None
        why = why_not_resumable(request) if is_impossible else ""
        if why := why or await self._why_not(request, verdict, suspects):
            request.timeline.note(Decision.NOT_RESUMED, why)
            return False
        return self._go_on(request, cut, Decision.RESUMED)

    async def blame(self, request: RequestContext, failure: Failure) -> set[Endpoint]:
        """Count the failure against the endpoints that may be at fault, and return them."""
        cause, prefiller = failure.cause, request.history.unproven_prefiller
        request.history.note(failure)
        suspects = await self._suspects(failure, prefiller)
        # With --any-model, clients can ask for names that no engine has.
        is_clients_fault = failure.refusal == 404 and request.model != request.body.model
        if cause is Cause.DECLINED and failure.refusal and not is_clients_fault:
            self.upstream.note_refusal(failure.rank, failure.refusal)
        were_we_late = self.prober.own_freezes.any_since(clock.now() - _AFTER_OWN_FREEZE)
        if not (is_clients_fault or were_we_late):
            for rank in suspects:
                pool = self._pool_of(rank.endpoint)
                self.outliers.note_failure(rank, cause, for_log(failure), pool, request.model)
        endpoints, constraints = {rank.endpoint for rank in suspects}, request.constraints
        if cause not in (Cause.STALE, Cause.FINAL, Cause.LOCAL):
            failed = frozenset(peer for e in endpoints for peer in self._pool_of(e).group_of(e))
            constraints = constraints._replace(avoid=constraints.avoid | failed, failed_last=failed)
        patience = self.patience if cause is Cause.STALLED else constraints.patience
        request.constrain(constraints._replace(is_retry=True, patience=patience))
        request.history.note_blamed(failure.rank)
        return endpoints

    def _avoid_next_time(self, request: RequestContext, failure: Failure) -> bool:
        """If the failure is no one's fault, have the next attempt avoid it, and return True."""
        history, endpoint = request.history, failure.rank.endpoint
        if request.passage.excuses_failure and failure.cause is not Cause.FINAL:
            return True
        # The ids may have taken the body over a limit that it would otherwise have kept.
        if failure.status == 413 and history.has_sent_ids:
            history.send_no_ids()
            return True
        # `dp=N` has claimed more ranks than the engine has, and it has no metrics to show that.
        count = endpoint.family.refusals.ranks_it_has(failure.reply.body) if failure.reply else 0
        if 0 < count <= (failure.rank.dp_rank or 0):
            endpoint.note_ranks_found(count)
            return True
        # Only the engine knows the prompt's true length, and it says 400 if that is too long.
        if failure.refusal == 400 and self.reserver.is_outgrown(request, endpoint):
            longer = endpoint.max_model_len + 1
            of_prefiller = longer if endpoint.role == "prefill" else 0
            return self.reserver.require_room(request, of_prefiller, longer)
        # A decoder that cannot read the KV answers 500, or on /v1/responses closes its connection.
        may_be_unreadable = failure.refusal == 500 or failure.cause is Cause.DIED
        prefiller = history.unproven_prefiller
        if not (prefiller and may_be_unreadable and self.decoder_can_prefill):
            return False
        if can_exchange_kv(prefiller.endpoint, endpoint):
            return False
        request.do_without_prefiller("unreadable_kv")
        return True

    async def _suspects(self, failure: Failure, prefiller: Rank | None) -> set[Rank]:
        # A decoder also answers 500 when the KV that it is given is bad, or its prefiller has died.
        if not (prefiller and failure.cause is Cause.FAILED and failure.refusal == 500):
            return {failure.rank}
        is_dead = await self.prober.is_gone(prefiller.endpoint)
        # One of the two may have restarted as another version since it was last asked.
        for rank in (prefiller, failure.rank):
            self.prober.doubt_listing(rank.endpoint)
        return {prefiller} if is_dead else {prefiller, failure.rank}

    async def _others(self, request: RequestContext, failure: Failure) -> Others:
        endpoint, model, avoid = failure.rank.endpoint, request.model, request.constraints.avoid
        pool, is_declined = self._pool_of(endpoint), failure.cause is Cause.DECLINED
        if any(other not in avoid for other in pool.eligible(model, avoid)):
            return Others.UNTRIED
        if is_declined or failure.cause is Cause.UNSENT:
            # Without this wait, the request would use up its tries before a probe finds the outage.
            await asyncio.gather(*map(self.prober.is_gone, pool.eligible(model)))
        if pool.why_empty(model):
            return Others.NONE_UP
        if not endpoint.lifecycle.can_serve and not is_declined:
            return Others.ALL_TRIED_AND_IT_HAS_GONE
        # One rank has declined, and another behind the same address may not.
        has_ranks = len(endpoint.ranks) > 1 or (endpoint.is_node and not endpoint.heartbeat)
        return Others.UNTRIED if is_declined and has_ranks else Others.ALL_TRIED

    async def _why_not(
        self, request: RequestContext, verdict: Verdict, suspects: set[Endpoint]
    ) -> str:
        """Return "" if there may be another try."""
        if verdict is Verdict.GIVE_UP:
            return request.history.why_given_up
        if verdict is Verdict.RETRY or self.budget.spend():
            return ""
        # A retry after a death is free. A dying engine answers 500 too, and a DP proxy needs a
        # moment to find that out.
        for delay in (0, _SECOND_LOOK):
            await asyncio.sleep(delay)
            if any(await asyncio.gather(*map(self.prober.is_gone, suspects))):
                return ""
            if (rank := request.history.failed_rank) and rank not in rank.endpoint.ranks:
                return ""
        self.counters.count_retry("over_budget")
        return "--retry-budget is used up"

    def _go_on(self, request: RequestContext, failure: Failure, decision: Decision) -> bool:
        is_resume = decision is Decision.RESUMED
        self.counters.count_retry("resumes" if is_resume else "retries")
        request.timeline.note(decision, why := for_log(failure))
        verb = "resuming" if is_resume else "retrying"
        fields = {"request_id": (request_id := printable(request.exchange.public_id))}
        log.info("%s id=%s: %s", verb, request_id, why, extra={"fields": fields})
        return True

    def _pool_of(self, endpoint: Endpoint) -> Pool:
        return self.reserver.queue_of(endpoint).pool
