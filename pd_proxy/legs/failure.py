"""An error that is known to be one rank's. No I/O."""

from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError, StartOver, read_cause
from proxy_core.http import messages as http
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.stream import ParsedReply, Stream


class Failure(ProxyError):
    """One rank has failed one attempt. Unlike other errors, this may lead to a retry."""

    def __init__(self, error: ProxyError, rank: Rank, reply: Reply | None = None) -> None:
        # The status of the rank's own refusal, if it gave one.
        self.refusal = reply.head.status if reply else None
        if error.status == 401:
            error, reply, self.refusal = ProxyError.key_refused(rank.endpoint.label), None, 401
        super().__init__(error.status, str(error), error.param, error.cause)
        self.of_kind(error.kind)
        self.rank = rank
        self.reply = reply  # the engine's own words, for a client who has been sent nothing yet

    @classmethod
    def of_reply(cls, rank: Rank, reply: Reply) -> "Failure":
        status, headers = reply.head.status, reply.head.headers
        said = http.header(headers, http.CAUSE)
        error = ProxyError.refused(rank.endpoint.label, status, reply.body, is_proxy=bool(said))
        refusals = rank.endpoint.family.refusals
        if said:
            cause = read_cause(said.decode("latin-1"))
            headers = [pair for pair in headers if pair[0] != http.CAUSE]
        else:
            cause = refusals.cause_of(status, reply.body)
            error.of_kind(refusals.kind_of(status, reply.body))
        body = refusals.without_secrets(reply.body)
        return cls(error.correct_cause(cause), rank, Reply(Head(status, headers), body))

    def drop_traceback(self) -> "Failure":
        """Its frames would form a cycle, and keep the prompt in memory until a full GC."""
        self.__context__ = self.__traceback__ = None
        return self


def refusal_in(output: Reply | Stream, rank: Rank) -> Reply | None:
    """An error in place of a stream's first output is a refusal that came after the 200."""
    if isinstance(output, Reply):
        return None if isinstance(output, ParsedReply) else output
    if not (first := output.first).is_error:
        return None
    status = rank.endpoint.family.refusals.status_of(said := first.payload)
    return Reply(Head(status, [http.JSON_CONTENT]), said)


class attributed_to:
    """Inside this block, an error is this rank's, unless it is already known to be another's."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ProxyError) and not isinstance(error, Failure | StartOver):
            raise Failure(error, self._rank) from None
