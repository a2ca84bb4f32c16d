"""What has gone wrong for one request so far, and what its next attempt does about that. No I/O."""

from typing import NamedTuple

from pd_proxy.legs.failure import Failure
from pd_proxy.request.retry_policy import Attempts, Others, RetryLimits, Verdict
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError, Reason, StartOver, for_log
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import Decision, Timeline

_MOST_STARTS = 100


class _Copy(NamedTuple):
    """A failure without its traceback, which would keep the prompt in memory until a full GC."""

    status: int
    message: str
    param: str | None
    reply: Reply | None
    kind: str

    @classmethod
    def of(cls, failure: Failure) -> "_Copy":
        return cls(failure.status, str(failure), failure.param, failure.reply, failure.kind)


class History:
    """The defaults below are those of a request for which nothing has gone wrong."""

    local_prefill_cause = ""  # why the next attempts must do without a prefiller
    distrusts_kv = False  # then they use none that their decoder has not computed for them
    may_send_ids, has_sent_ids = True, False  # the prompt's, to its decoder
    failed_rank: Rank | None = None  # if the other ranks of its DP proxy may be well
    unproven_prefiller: Rank | None = None  # no output has come from its KV yet
    _last: _Copy | None = None
    _attempts: Attempts | None = None
    _starts = 0

    def __init__(self, limits: RetryLimits, timeline: Timeline) -> None:
        self.limits, self._timeline = limits, timeline

    @property
    def failed_attempts(self) -> int:
        return self._attempts.failed if self._attempts else 0

    @property
    def why_given_up(self) -> str:
        return self._attempts.why_given_up if self._attempts else ""

    def note(self, failure: Failure) -> None:
        self._last, self.unproven_prefiller = _Copy.of(failure), None

    def note_blamed(self, rank: Rank) -> None:
        self.failed_rank = rank if rank.endpoint.is_independent else None

    def note_prefiller(self, unproven: Rank | None) -> None:
        self.unproven_prefiller = unproven

    def note_ids_sent(self) -> None:
        self.has_sent_ids = True

    def send_no_ids(self) -> None:
        self.may_send_ids = self.has_sent_ids = False

    def prefill_locally(self, cause: str, distrusts_kv: bool = False) -> None:
        self.local_prefill_cause = cause
        self.distrusts_kv |= distrusts_kv

    def note_start_over(self, reason: Reason) -> None:
        """Starting over is not a failure, so it does not count as a retry. But it has a limit."""
        if reason is Reason.SUSPENSION:
            self._starts = 0
        elif reason is not Reason.PAUSE:
            self._starts += 1
        if self._starts > _MOST_STARTS:
            raise ProxyError(503, str(StartOver(reason)))

    def judge(self, failure: Failure, got_further: bool, others: Others) -> Verdict:
        self._attempts = self._attempts or Attempts(self.limits)
        return self._attempts.judge(failure.cause, failure.status, got_further, others)

    def give_up(self, error: ProxyError, has_streamed: bool) -> Reply:
        """Return the engine's own refusal if the client can still be given it, or else raise."""
        failure = _Copy.of(error) if isinstance(error, Failure) else None
        if not failure and (has_streamed or self._last):
            decision = Decision.NOT_RESUMED if has_streamed else Decision.NOT_RETRIED
            self._timeline.note(decision, for_log(error))
        # The last engine's failure tells the client more than "no engine is serving" would.
        if not failure and error.status == 503:
            failure = self._last
        if not failure:
            raise error
        if failure.reply and not has_streamed:
            return failure.reply
        raise ProxyError(failure.status, failure.message, failure.param).of_kind(
            failure.kind
        ) from None
