"""Whether a reply with status 200 is a whole answer. No I/O.

vLLM aborts its open requests when it is told to stop, and vllm-ascend evicts one when it runs out
of KV blocks. Both look like a normal end unless one reads the reason. Only a reply's own fields
decide here: a tool call's input or an echoed `metadata` can hold any JSON at all.
"""

import re
from typing import Any

import msgspec

from proxy_core.api import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from proxy_core.errors import QUOTE, Cause, ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.events import DONE, Event, each_event

_EVICTION = "recomputed"
_EXCERPT_BYTES = 200
_ABSENT = msgspec.Raw()
# Each finds the few events that are worth parsing.
_FINISH = re.compile(rb'finish_reason"\s*:\s*"')
_LAST_EVENTS = {
    MESSAGES: re.compile(rb"message_(?:delta|stop)"),
    RESPONSES: re.compile(rb"response\.(?:completed|incomplete)"),
}


class _Choice(msgspec.Struct):
    index: int = 0
    finish_reason: str | msgspec.UnsetType | None = msgspec.UNSET
    stop_reason: Any = None
    text: msgspec.Raw = _ABSENT
    message: msgspec.Raw = _ABSENT

    @property
    def is_whole(self) -> bool:
        """Some servers never give a finish reason. vLLM's is null until the choice has ended."""
        if self.finish_reason is msgspec.UNSET:
            return bool(self.text or self.message)
        return self.finish_reason is not None


class _Usage(msgspec.Struct):
    output_tokens: int | None = None


class _Reply(msgspec.Struct):
    """The top-level fields that tell how a reply ended, on any route."""

    error: Any = None
    choices: list[_Choice] = []
    # Messages.
    content: list[msgspec.Raw] | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    # Responses.
    status: str | None = None
    output: list[msgspec.Raw] | None = None
    usage: _Usage | None = None


class _NamedEvent(msgspec.Struct):
    delta: _Reply = msgspec.field(default_factory=_Reply)
    response: _Reply = msgspec.field(default_factory=_Reply)


_REPLY = msgspec.json.Decoder(_Reply)
_NAMED_EVENT = msgspec.json.Decoder(_NamedEvent)
_STOPS = msgspec.json.Decoder(str | list[msgspec.Raw] | None)
_TEXT = msgspec.json.Decoder(str)


class Endings:
    """Judges the replies to one request."""

    __slots__ = ("_body", "has_one_choice", "path")

    def __init__(self, path: str, body: RequestBody, has_one_choice: bool) -> None:
        self.path = path
        self.has_one_choice = has_one_choice
        self._body = body

    def check_prefill(self, data: bytes, peer: str) -> None:
        """Raises ProxyError. A prefill's one token is thrown away, so it may be missing."""
        reply = _read(data, peer)
        if error := self._given_up(reply, peer):
            raise error

    def check_reply(self, data: bytes, peer: str) -> None:
        """Raises ProxyError unless this is a whole answer."""
        reply = _read(data, peer)
        if error := self._given_up(reply, peer):
            raise error
        if self.path == MESSAGES:
            is_whole = reply.content is not None
        elif self.path == RESPONSES:
            is_whole = reply.output is not None and reply.status not in ("failed", "in_progress")
            # A background request is answered at once, with a receipt.
            is_whole |= reply.status == "queued"
        else:
            is_whole = bool(reply.choices) and all(choice.is_whole for choice in reply.choices)
        if not is_whole:
            raise _not_an_answer(data, peer)

    def _given_up(self, reply: _Reply, peer: str) -> ProxyError | None:
        if self.path == RESPONSES:
            return _of_response(reply, peer)
        if self.path == MESSAGES:
            return self.of_message(reply, peer) if reply.content is not None else None
        return next(filter(None, (self.of_choice(one, peer) for one in reply.choices)), None)

    def of_choice(self, choice: _Choice, peer: str) -> ProxyError | None:
        if choice.finish_reason == "abort":
            return _aborted(peer)
        if choice.finish_reason == "error":
            return ProxyError(502, f"{peer} ended the reply in an error", cause=Cause.FAILED)
        return self._eviction(choice.stop_reason, "stop", peer)

    def of_message(self, message: _Reply, peer: str) -> ProxyError | None:
        if message.stop_reason is None:
            return _aborted(peer)
        return self._eviction(message.stop_sequence, "stop_sequences", peer)

    def _eviction(self, matched: object, stops_field: str, peer: str) -> ProxyError | None:
        # A client's own stop string may be that very word.
        if matched != _EVICTION or _has_stop(self._body.raw(stops_field), _EVICTION):
            return None
        message = f"{peer} ran out of KV blocks and gave the request up"
        return ProxyError(503, message, cause=Cause.EVICTED)


class StreamEnding:
    """Follows one decode leg's events, so that a stream which ends too soon never looks whole."""

    __slots__ = ("_endings", "_has_reason", "_peer", "_unfinished")

    def __init__(self, endings: Endings, peer: str) -> None:
        self._endings = endings
        self._peer = peer
        self._has_reason = False  # to end: a finish reason, a stop reason or an error
        self._unfinished: set[int] = set()

    def find(self, events: bytes) -> tuple[int, ProxyError] | None:
        """Where the first event that the client must not see starts, and what it means."""
        endings = self._endings
        if endings.path in (COMPLETIONS, CHAT):
            judge = self._of_chunk
            is_worth_reading = (
                not endings.has_one_choice
                or _FINISH.search(events)
                or DONE in events
                or b'"error"' in events
            )
        else:
            judge = self._of_named_event
            is_worth_reading = _LAST_EVENTS[endings.path].search(events) or b"error" in events
        for event in each_event(events) if is_worth_reading else ():
            if event.is_error:
                self._has_reason = True
                self._unfinished.clear()
            elif error := judge(event):
                return event.start, error
        return None

    def _of_chunk(self, event: Event) -> ProxyError | None:
        if event.payload == DONE:
            return self._unless_finished()
        try:
            choices = _REPLY.decode(event.payload).choices
        except (ValueError, RecursionError):
            return None
        for choice in choices:
            if error := self._endings.of_choice(choice, self._peer):
                return error
            if choice.finish_reason:
                self._has_reason = True
                self._unfinished.discard(choice.index)
            elif not self._endings.has_one_choice:
                self._unfinished.add(choice.index)
        return None

    def _of_named_event(self, event: Event) -> ProxyError | None:
        if event.name == b"message_stop":
            return self._unless_finished()
        if not _LAST_EVENTS[self._endings.path].fullmatch(event.name):
            return None
        try:
            fields = _NAMED_EVENT.decode(event.payload)
        except (ValueError, RecursionError):
            return _not_an_answer(event.payload, self._peer)
        self._has_reason = True
        if self._endings.path == MESSAGES:
            return self._endings.of_message(fields.delta, self._peer)
        return _of_response(fields.response, self._peer)

    def _unless_finished(self) -> ProxyError | None:
        if self._has_reason and not self._unfinished:
            return None
        message = f"{self._peer} ended its stream without a finish reason"
        return ProxyError(502, message, cause=Cause.FAILED)


def _of_response(response: _Reply, peer: str) -> ProxyError | None:
    # Only gpt-oss says "cancelled". For other models an aborted reply is "completed", and even a
    # model that has nothing to say spends one token on saying so.
    tokens = response.usage.output_tokens if response.usage else None
    is_empty = tokens == 0 or (tokens is None and response.output == [])
    if response.status == "cancelled" or (response.status == "completed" and is_empty):
        return _aborted(peer)
    return None


def _read(data: bytes, peer: str) -> _Reply:
    try:
        reply = _REPLY.decode(data)
    except (ValueError, RecursionError):
        raise _not_an_answer(data, peer) from None
    if reply.error:
        raise _not_an_answer(data, peer)
    return reply


def _has_stop(field: msgspec.Raw, word: str) -> bool:
    try:
        stops = _STOPS.decode(field)
        return stops == word or (isinstance(stops, list) and word in map(_TEXT.decode, stops))
    except (ValueError, RecursionError):
        return False


def _aborted(peer: str) -> ProxyError:
    return ProxyError(503, f"{peer} aborted the request", cause=Cause.DIED)


def _not_an_answer(data: bytes, peer: str) -> ProxyError:
    said = data[:_EXCERPT_BYTES].decode(errors="replace")
    message = f"{peer} sent a reply that we cannot use as an answer{QUOTE}{said!r}"
    return ProxyError(502, message, cause=Cause.FAILED)
