"""Trying a request until it has been answered, or may not be tried again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from pd_proxy.cluster import Cluster
from pd_proxy.hand_off.journey import Journey
from pd_proxy.recovery.attempts import Attempts, Budget, RetryLimits, Verdict
from pd_proxy.recovery.ejection import Ejector
from pd_proxy.recovery.failure import Failure
from pd_proxy.recovery.release import Releaser
from pd_proxy.resume.seam import Seams
from proxy_core.errors import Cause, ProxyError, for_log
from proxy_core.exchange import printable
from proxy_core.members.engine import Engine
from proxy_core.members.prober import Prober
from proxy_core.members.queue import Need
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply

log = logging.getLogger(__name__)

_SECOND_LOOK = 0.25

Attempt = Callable[[Journey], Awaitable[Reply | Ending]]


class Retrying:
    def __init__(
        self,
        limits: RetryLimits,
        cluster: Cluster,
        prober: Prober,
        ejector: Ejector,
        releaser: Releaser,
        seams: Seams,
    ) -> None:
        self.limits = limits
        self.counts = dict.fromkeys(("retries", "resumes", "over_budget"), 0)
        self._budget = Budget(limits.budget)
        self._cluster = cluster
        self._prober = prober
        self._ejector = ejector
        self._releaser = releaser
        self._seams = seams

    async def run(self, journey: Journey, attempt: Attempt) -> Reply | Ending:
        self._budget.earn()
        attempts, failure = Attempts(self.limits), None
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
                suspects = self._blame(journey, failure)
                if got_further and journey.client.finish_if_complete():
                    return Ending.DONE
                if not await self._prepare_retry(journey, attempts, failure, got_further, suspects):
                    return _give_up(journey, failure)
        finally:
            journey.client.close()
            if journey.held:
                self._releaser.release(journey.held)

    def _blame(self, journey: Journey, failure: Failure) -> set[Engine]:
        """Returns the engines that may be at fault."""
        need, suspects = journey.need, {failure.member}
        # A decoder also fails when the KV that it is given is bad, or its prefiller has died.
        if failure.cause is Cause.FAILED and journey.unproven_prefiller:
            suspects.add(journey.unproven_prefiller)
        if not journey.held:
            journey.unproven_prefiller = None
        for member in suspects:
            pool = self._cluster.pool_of(member.engine)
            self._ejector.note_failure(member, failure.cause, for_log(failure), pool, need.model)
        engines = {member.engine for member in suspects}
        blameless = failure.cause in (Cause.STALE, Cause.FINAL)
        groups = (self._cluster.pool_of(engine).group_of(engine) for engine in engines)
        journey.need = Need(
            need.model, need.avoid if blameless else need.avoid.union(*groups), True
        )
        return engines

    async def _prepare_retry(
        self,
        journey: Journey,
        attempts: Attempts,
        failure: Failure,
        got_further: bool,
        suspects: set[Engine],
    ) -> bool:
        need = journey.need
        others = self._cluster.pool_of(failure.member.engine).serving(need.model, need.avoid)
        has_untried = any(other.engine not in need.avoid for other in others)
        verdict = attempts.judge(failure.cause, got_further, has_untried)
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

    async def _can_afford(self, suspects: set[Engine]) -> bool:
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
