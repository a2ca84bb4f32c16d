"""Whether a reply with status 200 is a whole answer. No I/O.

An engine that gives up a request can still end its reply in the usual way. Its family says how that
shows, and this file decides what the client may see of it.
"""

from collections.abc import Mapping

from pd_proxy.legs.failure import Failure
from pd_proxy.request.context import RequestContext
from proxy_core.api.events import Event
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.messages import Reply
from proxy_core.relay.leg import Leg

_EXCERPT_BYTES = 200


def check_prefill(request: RequestContext, reply: Event, peer: str) -> Mapping[int, bool]:
    """Raises ProxyError. A prefill's one token is thrown away, so it may be missing."""
    if not reply.parsed or reply.parsed.error:
        raise _not_an_answer(reply.raw, peer)
    sequences = reply.parsed.whole_sequences()
    if sequences and (abort := reply.parsed.abort(reply, request.body)):
        raise abort.error(peer)
    return sequences


def read_prefill(request: RequestContext, rank: Rank, leg: Leg, reply: Reply) -> Event:
    """Return the reply to a request for one token. Raises ProxyError unless that is an answer."""
    if reply.head.status != 200:
        raise Failure.of_reply(rank, reply)
    check_prefill(request, said := leg.reader.whole(reply.body), leg.peer)
    leg.note_events(1)
    return said


def check_reply(request: RequestContext, reply: Event, peer: str) -> None:
    sequences = check_prefill(request, reply, peer)
    if not (sequences and all(sequences.values())):
        raise _not_an_answer(reply.raw, peer)


class StreamValidator:
    """Follows one decode leg's events, so that a stream which ends too soon never looks whole."""

    __slots__ = ("_body", "_expected", "_finish_events", "_has_finished", "_peer", "_saw_error")

    def __init__(self, request: RequestContext, peer: str) -> None:
        self._body, self._finish_events = request.body, request.route.finish_events
        self._peer, self._expected = peer, request.sequences.choices
        self._has_finished: dict[int, bool] = {}  # by each sequence that we have seen
        self._saw_error = False

    @property
    def needs_tokens(self) -> bool:
        """Whether a choice could begin in the lane, and then be left unfinished unseen."""
        return self._expected != 1 and len(self._has_finished) < self._expected

    def follow(self, event: Event) -> ProxyError | None:
        """If the client must not see the event, return what it meant."""
        if event.is_error:
            self._saw_error = True
        elif event.is_bare_end:
            if not (self._saw_error or (self._has_finished and all(self._has_finished.values()))):
                message = f"{self._peer} ended its stream without a finish reason"
                return ProxyError(502, message, cause=Cause.FAILED)
        elif not (parsed := event.parsed):
            if event.name in self._finish_events:
                return _not_an_answer(event.payload, self._peer)
        elif sequences := parsed.sequences(event.name):
            if abort := parsed.abort(event, self._body):
                return abort.error(self._peer)
            for number, is_finished in sequences.items():
                if is_finished or self._expected != 1:
                    self._has_finished[number] = is_finished
        return None


def _not_an_answer(data: bytes, peer: str) -> ProxyError:
    said = data[:_EXCERPT_BYTES].decode(errors="replace")
    message = f"{peer} sent a reply that we cannot use as an answer{QUOTE}{said!r}"
    return ProxyError(502, message, cause=Cause.FAILED)
