"""Whether a request gets another try. No I/O.

1. A failure that no other try could mend ends the request.
2. Some failures are not counted as attempts. One is a try that reached no engine, if there is an
   untried endpoint or its own has gone. So are the first few stale connections and leases.
3. A stream that sent its client something is resumed, up to --max-resumes times. Its count of
   attempts then starts again.
4. Otherwise a request gets --max-attempts tries.
5. If the engine that failed is alive, the cluster may be failing from load, which a retry adds to.
   Such a retry also needs a token from the budget. A stream that stalled does not.
6. A request that an engine has declined goes to another, without the budget. If there is no other,
   only a 503 is worth repeating.
"""

from dataclasses import dataclass
from enum import Enum, auto

from proxy_core.errors import Cause

_STALE_TRIES_FORGIVEN = 2
_OUTAGES_FORGIVEN = 3
_FIRST_TOKENS = 10.0
_MOST_TOKENS = 100.0


class Verdict(Enum):
    """Whether there may be another try."""

    GIVE_UP = auto()
    RETRY = auto()
    RETRY_ON_BUDGET = auto()


class Others(Enum):
    """What is left of the role in which an endpoint has failed."""

    UNTRIED = auto()
    ALL_TRIED = auto()
    ALL_TRIED_AND_IT_HAS_GONE = auto()  # so the next try cannot fail in the same way
    NONE_UP = auto()


@dataclass(frozen=True)
class RetryLimits:
    """The operator's limits on retries."""

    attempts: int
    resumes: int
    budget: float  # retries earned by each request


class Budget:
    """A token bucket that keeps retries to a share of all requests."""

    def __init__(self, earned_per_request: float) -> None:
        self._earned = self._tokens = 0.0
        self.configure(earned_per_request)

    def configure(self, earned_per_request: float) -> None:
        """What has been earned is kept, unless the rate changes."""
        if earned_per_request != self._earned:
            self._earned = earned_per_request
            self._tokens = _FIRST_TOKENS if earned_per_request else 0.0

    def earn(self) -> None:
        self._tokens = min(_MOST_TOKENS, self._tokens + self._earned)

    def spend(self) -> bool:
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


@dataclass(slots=True)
class Attempts:
    """Counts one request's failures, and judges each by the rules above."""

    limits: RetryLimits
    failed: int = 0
    stale: int = 0
    outages: int = 0
    resumes: int = 0
    why_given_up: str = ""

    def judge(self, cause: Cause, status: int, got_further: bool, others: Others) -> Verdict:
        why_final = "another try would fare no better"
        if cause is Cause.DECLINED and others is not Others.UNTRIED:
            why_final = "no other member is left to ask"
            is_paused = others is Others.NONE_UP and status == 503
            cause = Cause.UNSENT if is_paused else Cause.FAILED if status == 503 else Cause.FINAL
        if cause in (Cause.FINAL, Cause.LOCAL):
            return self._give_up(why_final)
        if got_further:
            self.failed, self.resumes = 0, self.resumes + 1
            if self.resumes > self.limits.resumes:
                return self._give_up(f"--max-resumes is {self.limits.resumes}")
            return Verdict.RETRY_ON_BUDGET if cause is Cause.FAILED else Verdict.RETRY
        if cause is Cause.UNSENT and others is Others.UNTRIED:
            return Verdict.RETRY
        has_gone = others in (Others.NONE_UP, Others.ALL_TRIED_AND_IT_HAS_GONE)
        if cause is Cause.UNSENT and has_gone and self.outages < _OUTAGES_FORGIVEN:
            self.outages += 1
            return Verdict.RETRY
        if cause in (Cause.STALE, Cause.STALLED) and self.stale < _STALE_TRIES_FORGIVEN:
            self.stale += 1
            return Verdict.RETRY
        self.failed += 1
        if self.failed >= self.limits.attempts:
            return self._give_up(f"--max-attempts is {self.limits.attempts}")
        return Verdict.RETRY_ON_BUDGET if cause in (Cause.FAILED, Cause.SILENT) else Verdict.RETRY

    def _give_up(self, why: str) -> Verdict:
        self.why_given_up = why
        return Verdict.GIVE_UP
