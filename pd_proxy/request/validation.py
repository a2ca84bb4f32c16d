"""Whether a reply with status 200 is a whole answer. No I/O.

An engine that gives up a request can still end its reply in the usual way. The request's `Route`
reads the reply, and this file decides what the client may see of it.
"""

from collections.abc import Sequence

from proxy_core.api.events import has_output, is_error
from proxy_core.api.route import Progress, Route
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import Event, each_event

_EXCERPT_BYTES = 200


class ReplyValidator:
    """Judges the replies to one request. Each check raises ProxyError."""

    __slots__ = ("has_one_choice", "request", "route")

    def __init__(self, route: Route, request: RequestBody, has_one_choice: bool) -> None:
        self.route, self.request, self.has_one_choice = route, request, has_one_choice

    def check_prefill(self, reply: bytes, peer: str) -> None:
        """A prefill's one token is thrown away, so it may be missing."""
        self._read(reply, peer)

    def check_reply(self, reply: bytes, peer: str) -> None:
        sequences = self._read(reply, peer)
        if not (sequences and all(sequence.is_finished for sequence in sequences)):
            raise _not_an_answer(reply, peer)

    def check_opening(self, events: bytes, peer: str) -> None:
        """Raise if a stream is given up before any output, while it can still be retried."""
        trouble = StreamValidator(self, peer).find(events)
        if trouble and not has_output(events[: trouble[0]]):
            raise trouble[1]

    def _read(self, reply: bytes, peer: str) -> Sequence[Progress]:
        try:
            sequences = self.route.read_reply(reply, self.request)
        except (ValueError, RecursionError):
            raise _not_an_answer(reply, peer) from None
        for sequence in sequences:
            if sequence.abort:
                raise sequence.abort.error(peer)
        return sequences


class StreamValidator:
    """Follows one decode leg's events, so that a stream which ends too soon never looks whole."""

    __slots__ = ("_peer", "_saw_finish", "_unfinished", "_validator")

    def __init__(self, validator: ReplyValidator, peer: str) -> None:
        self._validator = validator
        self._peer = peer
        self._saw_finish = False  # a finish reason, a stop reason or an error has come
        self._unfinished: set[int] = set()

    def find(self, events: bytes) -> tuple[int, ProxyError] | None:
        """Find the first event that the client must not see. Return its offset and its meaning."""
        validator = self._validator
        if validator.has_one_choice and not validator.route.may_end_in(events):
            return None
        for event in each_event(events):
            if error := self._follow(event):
                return event.start, error
        return None

    def _follow(self, event: Event) -> ProxyError | None:
        validator, peer = self._validator, self._peer
        if is_error(event):
            self._saw_finish = True
            self._unfinished.clear()
            return None
        if validator.route.is_bare_end(event):
            if self._saw_finish and not self._unfinished:
                return None
            message = f"{peer} ended its stream without a finish reason"
            return ProxyError(502, message, cause=Cause.FAILED)
        try:
            sequences = validator.route.read_event(event, validator.request)
        except (ValueError, RecursionError):
            return _not_an_answer(event.payload, peer)
        for is_finished, abort, number in sequences:
            if abort:
                return abort.error(peer)
            if is_finished:
                self._saw_finish = True
                self._unfinished.discard(number)
            elif not validator.has_one_choice:
                self._unfinished.add(number)
        return None


def _not_an_answer(data: bytes, peer: str) -> ProxyError:
    said = data[:_EXCERPT_BYTES].decode(errors="replace")
    message = f"{peer} sent a reply that we cannot use as an answer{QUOTE}{said!r}"
    return ProxyError(502, message, cause=Cause.FAILED)
