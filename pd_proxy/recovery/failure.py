"""One member's failing of one attempt. No I/O."""

import msgspec

from proxy_core.errors import Cause, ProxyError, read_cause
from proxy_core.members.engine import Member
from proxy_core.relay import http
from proxy_core.relay.events import find_error, has_output, payloads
from proxy_core.relay.http import Head, Reply


class _Detail(msgspec.Struct):
    code: int = 500


class _ErrorEvent(msgspec.Struct):
    error: _Detail


class Failure(ProxyError):
    def __init__(self, error: ProxyError, member: Member, reply: Reply | None = None) -> None:
        super().__init__(error.status, str(error), error.param, error.cause)
        self.member = member
        self.reply = reply  # the engine's own words, for a client who has been sent nothing yet

    @classmethod
    def of_reply(cls, member: Member, reply: Reply) -> "Failure":
        status, headers = reply.head.status, reply.head.headers
        said = http.header(headers, http.CAUSE)
        error = ProxyError.refused(member.engine.label, status, reply.body, is_proxy=bool(said))
        if said:
            error.cause = read_cause(said.decode("latin-1"))
            headers = [pair for pair in headers if pair[0] != http.CAUSE]
        elif status >= 500:
            error.cause = Cause.FAILED
        return cls(error, member, Reply(Head(status, headers), reply.body))

    @classmethod
    def of_opening(cls, member: Member, events: bytes) -> "Failure | None":
        """An error in place of a stream's first output is a refusal that came after the 200."""
        start = find_error(events)
        if start < 0 or has_output(events[:start]):
            return None
        [payload, *_] = payloads(events[start:]) or [b"{}"]
        return cls.of_reply(member, Reply(Head(status_of(payload), [http.JSON_CONTENT]), payload))


class Blaming:
    """Inside this block, an error is this member's, unless it is already known to be another's."""

    __slots__ = ("_member",)

    def __init__(self, member: Member) -> None:
        self._member = member

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ProxyError) and not isinstance(error, Failure):
            raise Failure(error, self._member) from None


def status_of(error_payload: bytes) -> int:
    try:
        code = msgspec.json.decode(error_payload, type=_ErrorEvent).error.code
    except (ValueError, RecursionError):
        return 500
    return code if 400 <= code < 600 else 500
