"""Trying a request until it has been answered, or may not be tried again."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from pd_proxy.discovery.membership import Membership
from pd_proxy.discovery.outliers import OutlierDetector
from pd_proxy.failure import Failure
from pd_proxy.kv.release import Releaser
from pd_proxy.request.generation import Journey
from pd_proxy.resume.boundary import BoundaryCheck
from pd_proxy.retry_policy import Budget, Others, RetryLimits, Verdict
from pd_proxy.scheduling.queue import Need
from proxy_core.endpoints.endpoint import Endpoint, Member
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.exchange.exchange import printable
from proxy_core.http.events import Ending
from proxy_core.http.messages import Reply
from proxy_core.upstream import Upstream

log = logging.getLogger(__name__)

_SECOND_LOOK = 0.25
# After a pause of our own, peers that gave up on us meanwhile fail our requests for this long.
_AFTER_OWN_PAUSE = 5.0

Attempt = Callable[[Journey], Awaitable[Reply | Ending]]


class Retrying:
    def __init__(
        self,
        limits: RetryLimits,
        membership: Membership,
        prober: Prober,
        ejector: OutlierDetector,
        releaser: Releaser,
        seams: BoundaryCheck,
        upstream: Upstream,
        patience: float,
    ) -> None:
        """`patience` is how long a request waits for an engine that has paused under it."""
        self._upstream = upstream
        self._patience = patience
        self.limits = limits
        self.counts = dict.fromkeys(("retries", "resumes", "over_budget"), 0)
        self._budget = Budget(limits.budget)
        self._membership = membership
        self._prober = prober
        self._ejector = ejector
        self._releaser = releaser
        self._seams = seams

    async def run(self, journey: Journey, attempt: Attempt) -> Reply | Ending:
        self._budget.earn()
        failure = None
        try:
            while True:
                relayed = journey.client.streams_relayed
                try:
                    return await attempt(journey)
                except Failure as new:
                    # Its traceback would tie the prompt into a cycle.
                    failure, new.__context__, new.__traceback__ = new, None, None
                except ProxyError as error:
                    # That there is no one left to try says less than why the last one failed.
                    if failure is None or error.status != 503:
                        raise
                    return _give_up(journey, failure)
                got_further = journey.client.streams_relayed > relayed
                if got_further and journey.client.finish_if_complete():
                    await self._blame(journey, failure)
                    return Ending.DONE
                if not await self.may_retry(journey, failure, got_further):
                    return _give_up(journey, failure)
        finally:
            journey.client.close()
            if journey.held:
                self._releaser.release(journey.held)

    async def may_retry(
        self, journey: Journey, failure: Failure, got_further: bool = False
    ) -> bool:
        """Blame the failure on someone, and prepare the next try if there is to be one."""
        suspects = await self._blame(journey, failure)
        others = await self._others(journey.need, failure)
        verdict = journey.attempts.judge(failure.cause, failure.status, got_further, others)
        if verdict is Verdict.GIVE_UP or (got_further and not await journey.rewind(self._seams)):
            return False
        if verdict is Verdict.RETRY_ON_BUDGET and not await self._can_afford(suspects):
            self.counts["over_budget"] += 1
            return False
        self.counts["resumes" if got_further else "retries"] += 1
        what = "resuming" if got_further else "retrying"
        request_id = printable(journey.exchange.public_id)
        fields = {"request_id": request_id}
        log.info("%s id=%s: %s", what, request_id, for_log(failure), extra={"fields": fields})
        return True

    async def _blame(self, journey: Journey, failure: Failure) -> set[Endpoint]:
        """Returns the engines that may be at fault."""
        cause, suspects = failure.cause, await self._suspects(journey, failure)
        if cause is Cause.DECLINED and failure.refusal:
            self._upstream.note_refusal(failure.member, failure.refusal)
        need = journey.need
        if not self._prober.own_pauses.any_since(time.monotonic() - _AFTER_OWN_PAUSE):
            for member in suspects:
                pool = self._membership.pool_of(member.endpoint)
                self._ejector.note_failure(member, cause, for_log(failure), pool, need.model)
        endpoints = {member.endpoint for member in suspects}
        blameless = cause in (Cause.STALE, Cause.FINAL, Cause.LOCAL)
        groups = (self._membership.pool_of(endpoint).group_of(endpoint) for endpoint in endpoints)
        avoid = need.avoid if blameless else need.avoid.union(*groups)
        patience = self._patience if cause is Cause.STALLED else need.patience
        journey.need = Need(need.model, avoid, True, patience)
        return endpoints

    async def _suspects(self, journey: Journey, failure: Failure) -> set[Member]:
        prefiller = journey.unproven_prefiller
        if not journey.held:
            journey.unproven_prefiller = None
        # A decoder also answers 500 when the KV that it is given is bad, or its prefiller has died.
        if not (prefiller and failure.cause is Cause.FAILED and failure.refusal == 500):
            return {failure.member}
        is_dead = await self._prober.is_gone(prefiller.endpoint)
        return {prefiller} if is_dead else {prefiller, failure.member}

    async def _others(self, need: Need, failure: Failure) -> Others:
        endpoint = failure.member.endpoint
        pool, is_declined = self._membership.pool_of(endpoint), failure.cause is Cause.DECLINED
        if any(other not in need.avoid for other in pool.eligible(need.model, need.avoid)):
            return Others.UNTRIED
        if is_declined or failure.cause is Cause.UNSENT:
            # Or the request would use up its tries before the first probe has found the outage.
            await asyncio.gather(*map(self._prober.is_gone, pool.eligible(need.model)))
        if pool.why_empty(need.model):
            return Others.NONE_UP
        # One rank has declined, and another behind the same address may not.
        has_ranks = len(endpoint.books.ranks) > 1 or (endpoint.is_node and not endpoint.heartbeat)
        return Others.UNTRIED if is_declined and has_ranks else Others.ALL_TRIED

    async def _can_afford(self, suspects: set[Endpoint]) -> bool:
        if self._budget.spend():
            return True
        # A dying engine answers 500 too, and a DP proxy needs a moment to find that out.
        for pause in (0, _SECOND_LOOK):
            await asyncio.sleep(pause)
            if any(await asyncio.gather(*map(self._prober.is_gone, suspects))):
                return True
        return False


def _give_up(journey: Journey, failure: Failure) -> Reply:
    if failure.reply and not journey.client.streams_relayed:
        return failure.reply
    raise ProxyError(failure.status, str(failure), failure.param) from None
