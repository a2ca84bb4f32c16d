"""What both writers do: group a chat's deltas into runs of reasoning, text and calls. No I/O."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from proxy_core.api.choices import Chunk
from proxy_core.api.events import Event, Usage
from proxy_core.api.notes import REASONING_KEYS, Kind, unpack_shown
from proxy_core.http.decoding import is_whole_json

encode = msgspec.json.Encoder().encode
# A global is found faster than the member of an enum.
_KINDS, _ARGUMENTS = list(Kind), Kind.ARGUMENTS


class RunWriter(ABC):
    """A run opens when the kind of output changes. Its subclass writes the events."""

    events_written = 0
    _kind: Kind | None = None  # of the open run; that of a call is ARGUMENTS
    _kind_of_text = -1  # the same as a plain number, unless it is a call
    _call_index: object = None  # of the last call, in the chat's events
    _has_begun = False
    _finish_reason: object = None
    _matched_stop: object = None

    def __init__(self) -> None:
        self._usage: Usage = {}
        self._arguments = bytearray()  # of the last call
        self._held_text = ""  # it came during a call

    @abstractmethod
    def _begin(self, identity: dict[str, Any]) -> bytes: ...

    @abstractmethod
    def _open(self, kind: Kind, call_id: object, name: str) -> bytes: ...

    @abstractmethod
    def _grow(self, text: str) -> bytes: ...

    @abstractmethod
    def _close(self, is_last: bool) -> bytes: ...

    @abstractmethod
    def _end(self) -> bytes: ...

    @abstractmethod
    def _text_waits_for_call(self) -> bool: ...

    def write_token(self, packed_note: bytes) -> bytes:
        # This runs once per token.
        note = unpack_shown(packed_note)
        if note.kind == self._kind_of_text:
            events = self._grow(note.text)
        elif not (note.kind and (events := self._add(_KINDS[note.kind], note.text))):
            return b""
        return b"%x\r\n%b\r\n" % (len(events), events)

    def write(self, event: Event) -> bytes:
        if event.is_bare_end:
            return self._close_run(is_last=True) + self._end()
        if not isinstance(chunk := event.parsed, Chunk):
            raise ValueError("not an event of a chat")
        written = b"" if self._has_begun else self._begin(chunk.identity())
        self._has_begun, self._usage = True, event.usage or self._usage
        for choice in chunk.choices or ():
            if choice.finish_reason:
                self._finish_reason = choice.finish_reason
                self._matched_stop = choice.matched_stop()
            written += self._write_delta(choice.delta or {})
        return written

    @property
    def _has_whole_call(self) -> bool:
        return is_whole_json(bytes(self._arguments))

    def _write_delta(self, delta: dict[str, Any]) -> bytes:
        written = b""
        # vLLM passes on empty reasoning too, as for a token that is a part of a character.
        reasoning = delta.get(REASONING_KEYS[0])
        if reasoning or (reasoning == "" and self._kind in (None, Kind.REASONING)):
            written += self._add(Kind.REASONING, reasoning)
        if text := delta.get("content"):
            written += self._add(Kind.CONTENT, text)
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            if (name := function.get("name")) and call["index"] != self._call_index:
                written += self._open_run(_ARGUMENTS, call.get("id"), name)
                self._call_index, self._arguments = call["index"], bytearray()
            if (arguments := function.get("arguments")) and call["index"] == self._call_index:
                written += self._add(_ARGUMENTS, arguments)
        return written

    def _add(self, kind: Kind, text: str) -> bytes:
        if kind is _ARGUMENTS:
            # As in vLLM, those of a call that is no longer open are dropped.
            if self._kind is not kind:
                return b""
            self._arguments += text.encode()
        elif kind is Kind.CONTENT and self._kind is _ARGUMENTS and self._text_waits_for_call():
            self._held_text += text
            return b""
        return (b"" if kind is self._kind else self._open_run(kind)) + self._grow(text)

    def _open_run(self, kind: Kind, call_id: object = None, name: str = "") -> bytes:
        closing = self._close_run(is_last=False)
        self._kind, self._kind_of_text = kind, -1 if kind is _ARGUMENTS else int(kind)
        return closing + self._open(kind, call_id, name)

    def _close_run(self, is_last: bool) -> bytes:
        written = self._close(is_last) if self._kind else b""
        self._kind, self._kind_of_text = None, -1
        text, self._held_text = self._held_text, ""
        return (
            written + self._add(Kind.CONTENT, text) + self._close_run(is_last) if text else written
        )
