"""Trying a request until it has been answered, or may not be tried again."""

import logging
from collections.abc import Awaitable, Callable

from pd_proxy.cluster import Cluster
from pd_proxy.hand_off.journey import Journey
from pd_proxy.recovery.attempts import Attempts, Budget, RetryLimits, Verdict
from pd_proxy.recovery.ejection import Ejector
from pd_proxy.recovery.failure import Failure
from pd_proxy.recovery.release import Releaser
from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange import printable
from proxy_core.members.prober import Prober
from proxy_core.members.queue import Need
from proxy_core.relay.events import Ending
from proxy_core.relay.http import Reply

log = logging.getLogger(__name__)

Attempt = Callable[[Journey], Awaitable[Reply | Ending]]


class Retrying:
    def __init__(
        self,
        limits: RetryLimits,
        cluster: Cluster,
        prober: Prober,
        ejector: Ejector,
        releaser: Releaser,
    ) -> None:
        self.limits = limits
        self.counts = dict.fromkeys(("retries", "resumes", "over_budget"), 0)
        self._budget = Budget(limits.budget)
        self._cluster = cluster
        self._prober = prober
        self._ejector = ejector
        self._releaser = releaser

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
                self._note(journey, failure)
                if got_further and journey.client.finish_if_complete():
                    return Ending.DONE
                if not await self._prepare_retry(journey, attempts, failure, got_further):
                    return _give_up(journey, failure)
        finally:
            journey.client.close()
            if journey.held:
                self._releaser.release(journey.held)

    def _note(self, journey: Journey, failure: Failure) -> None:
        member, need = failure.member, journey.need
        pool = self._cluster.pool_of(member.engine)
        self._ejector.note_failure(member, failure.cause, str(failure), pool, need.model)
        blameless = failure.cause in (Cause.STALE, Cause.FINAL)
        avoid = need.avoid if blameless else need.avoid | {member.engine}
        journey.need = Need(need.model, avoid, is_retry=True)

    async def _prepare_retry(
        self, journey: Journey, attempts: Attempts, failure: Failure, got_further: bool
    ) -> bool:
        need = journey.need
        others = self._cluster.pool_of(failure.member.engine).serving(need.model, need.avoid)
        has_untried = any(other.engine not in need.avoid for other in others)
        verdict = attempts.judge(failure.cause, got_further, has_untried)
        if verdict is Verdict.GIVE_UP or (got_further and not journey.rewind()):
            return False
        if verdict is Verdict.RETRY_ON_BUDGET and not await self._can_afford(journey, failure):
            self.counts["over_budget"] += 1
            return False
        self.counts["resumes" if got_further else "retries"] += 1
        what = "resuming" if got_further else "retrying"
        log.info("%s id=%s: %s", what, printable(journey.exchange.id), failure)
        return True

    async def _can_afford(self, journey: Journey, failure: Failure) -> bool:
        if self._budget.spend():
            return True
        # A dying engine answers 500, and so does a decoder whose prefiller has died.
        for member in {failure.member, journey.last_prefiller or failure.member}:
            if await self._prober.is_gone(member.engine):
                return True
        return False


def _give_up(journey: Journey, failure: Failure) -> Reply:
    if failure.reply and not journey.client.streams_relayed:
        return failure.reply
    raise ProxyError(failure.status, str(failure), failure.param) from None
