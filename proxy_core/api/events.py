"""An event of a stream, or a whole reply, once it has been parsed. No I/O."""

import functools
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import msgspec
import stringzilla

from proxy_core.errors import Cause, ProxyError
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.events import as_event, name_and_payload

Usage = dict[str, Any]
Span = tuple[int, int]  # where some bytes start and end
_OBJECT = msgspec.json.Decoder(dict[str, Any])
_NO_SEQUENCES: Mapping[int, bool] = {}


class Ending(Enum):
    """How an engine ended its stream. The value is for the log."""

    DONE = "stream"
    ERROR = "stream that ended in an error event"


class Abort(Enum):
    """Why an engine gave up a request, in a reply whose status is 200."""

    ABORTED = 503, "aborted the request", Cause.DIED
    FAILED = 502, "ended the reply in an error", Cause.FAILED
    EVICTED = 503, "ran out of KV blocks and gave the request up", Cause.EVICTED

    def error(self, peer: str) -> ProxyError:
        status, what, cause = self.value
        return ProxyError(status, f"{peer} {what}", cause=cause)


class LastIds(NamedTuple):
    """The token ids of a whole prompt and of a whole reply, as JSON."""

    prompt: msgspec.Raw
    output: msgspec.Raw


class Payload(msgspec.Struct, gc=False):
    """The fields that we read of an event or a reply. The parser skips all others.

    Each API has a subclass that says what its fields mean. An engine family subclasses that in
    turn, for the fields that its engines add.
    """

    error: Any = None
    object: Any = None
    usage: msgspec.Raw = NULL

    # What the API says.

    def is_opening(self) -> bool:
        """For an event without a name: say whether it comes even if the request is to fail."""
        return False

    def sequences(self, name: bytes) -> Mapping[int, bool]:
        """Say for each sequence that an event of this name is about whether it has finished."""
        return _NO_SEQUENCES

    def whole_sequences(self) -> Mapping[int, bool]:
        """The same, for a reply that is not a stream."""
        return _NO_SEQUENCES

    def usage_value(self) -> msgspec.Raw:
        return self.usage

    def model_value(self) -> msgspec.Raw:
        """Only a route with `names_asked_model` reads it."""
        return NULL

    def is_only_usage(self) -> bool:
        return False

    def identity(self) -> dict[str, Any]:
        """Return the fields that all the events of a stream share. Ask only its first event."""
        return {}

    # What only an engine family can say.

    def abort(self, event: "Event", request: RequestBody) -> Abort | None:
        """Ask this only if it is about some sequence."""
        return None

    def may_be_cut_short(self) -> bool:
        """Say whether it claims a whole reply, as it also would after a shutdown or a pause."""
        return False

    def last_ids(self) -> LastIds | None:
        """Return them if it is the event that brings them, after a stream's finish reason."""
        return None

    def transfer_params(self) -> Iterable[msgspec.Raw]:
        """Return the values that name an engine's host and blocks, the one for KV first."""
        return ()


class Event:
    """An event's bytes, and what they say. Change it only through its methods.

    Most changes replace one value, and keep all other bytes. Only `to_bytes` shows those.
    """

    # A reader sets these where they differ.
    name = b""
    is_comment = False  # it has no data
    is_output = True  # it is neither a comment, nor one of the events that open a stream
    is_error = False
    is_last = False  # nothing need follow it
    is_bare_end = False  # it ends the stream without telling why, as `[DONE]` does
    prompt_ids: memoryview | None = None  # as JSON

    _edits: dict[Span, bytes | memoryview] | None = None
    _is_rewritten = False

    def __init__(self, raw: bytes, parsed: Payload | None = None, source: bytes = b"") -> None:
        """`parsed` is None if there was no need to parse it, or if that failed.

        `source` is what the parser was given, if that was a copy of the end of `raw`.
        """
        self.raw, self.parsed, self._source = raw, parsed, source or raw
        value = parsed.usage_value() if parsed else NULL
        self.usage: Usage = {} if value is NULL else decode_or_none(_OBJECT, value) or {}

    @classmethod
    def comment(cls, raw: bytes) -> "Event":
        event = cls(raw)
        event.is_comment, event.is_output = True, False
        return event

    def note_meaning(
        self, name: bytes, is_output: bool, is_error: bool, is_last: bool, is_bare_end: bool
    ) -> None:
        self.name, self.is_output, self.is_error = name, is_output, is_error
        self.is_last, self.is_bare_end = is_last, is_bare_end

    def note_usage(self, usage: Usage) -> None:
        """We have counted this for a reply that has none. The client's bytes stay the same."""
        self.usage = usage

    def note_prompt_ids(self, ids: memoryview, span: Span) -> None:
        """`raw` has null in place of the ids, so that nothing has to wade through them."""
        self.prompt_ids, self._edits = ids, {span: ids}

    @property
    def payload(self) -> bytes:
        return bytes(name_and_payload(self.raw)[1] or b"")

    @functools.cached_property
    def prompt_id_count(self) -> int:
        """It is 0 if there are none."""
        ids = self.prompt_ids
        return stringzilla.count(ids, b",") + 1 if ids and len(ids) > len("[]") else 0

    def set_usage(self, usage: Usage) -> None:
        assert self.parsed is not None
        self.usage = usage
        self._replace(self._span_of(self.parsed.usage_value()), msgspec.json.encode(usage))

    def set_model(self, name: msgspec.Raw) -> None:
        if self.parsed and (value := self.parsed.model_value()) is not NULL and value != name:
            self._replace(self._span_of(value), bytes(name))

    def transfer_param_spans(self) -> list[Span]:
        values = self.parsed.transfer_params() if self.parsed else ()
        return [self._span_of(value) for value in values if value is not NULL and value != NULL]

    def hide_transfer_params(self) -> None:
        for span in self.transfer_param_spans():
            self._replace(span, b"null")

    def hide_token_ids(self, spans: list[Span]) -> None:
        """Put null in place of the prompt's ids, and of those at these places."""
        if self._edits and self.prompt_ids:
            self._edits = {at: new for at, new in self._edits.items() if new is not self.prompt_ids}
        for span in spans:
            self._replace(span, b"null")

    def rewrite(self, change: Callable[[dict[str, Any]], object]) -> None:
        """Let `change` alter its JSON object, if it has one. It is then no longer `parsed`."""
        name, payload = name_and_payload(raw := self.to_bytes())
        if (value := decode_or_none(_OBJECT, payload or raw)) is None:
            return
        change(value)
        if payload:
            self.raw = (b"event: %b\n" % name if name else b"") + as_event(value)
        else:
            self.raw = msgspec.json.encode(value)
        self.parsed = self.prompt_ids = self._edits = None
        self._is_rewritten = True

    @property
    def is_changed(self) -> bool:
        edits = (self._edits or {}).values()
        return self._is_rewritten or any(new is not self.prompt_ids for new in edits)

    def to_bytes(self) -> bytes:
        if not self._edits:
            return self.raw
        raw, at = memoryview(self.raw), 0
        pieces: list[bytes | memoryview] = []
        for (start, end), new in sorted(self._edits.items()):
            if start >= at:  # or else it is inside a value that has been replaced
                pieces += raw[at:start], new
                at = end
        return b"".join([*pieces, raw[at:]])

    def _span_of(self, value: msgspec.Raw) -> Span:
        # The parser's raw values are views into the bytes that it was given.
        start = stringzilla.Str(memoryview(value)).offset_within(stringzilla.Str(self._source))
        start += len(self.raw) - len(self._source)
        return start, start + len(value)

    def _replace(self, span: Span, new: bytes) -> None:
        self._edits = self._edits or {}
        self._edits[span] = new
