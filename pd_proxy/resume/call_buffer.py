"""Keeping tool calls from the client until they are whole, for --hold-tool-calls. No I/O.

A cut inside a call that the client has not seen can be resumed on any engine, from before the call.
Calls that follow each other are held together, because some models wrap them in one pair of marks.
"""

from typing import Any

import msgspec

from proxy_core.api.events import find_error
from proxy_core.http.events import each_event


class _Delta(msgspec.Struct):
    content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta
    finish_reason: str | None = None


class _Event(msgspec.Struct):
    choices: tuple[_Choice]


_EVENT = msgspec.json.Decoder(_Event)


class CallBuffer:
    """Holds one leg's events from the start of a call until text follows, or the reply ends."""

    def __init__(self) -> None:
        self._held = bytearray()

    @property
    def size(self) -> int:
        return len(self._held)

    def pass_on(self, events: bytes) -> bytes:
        """Return those of the events so far that the client may have now."""
        if not self._held and b"tool_calls" not in events:
            return events
        found, free = list(each_event(events)), bytearray()
        ends = [event.start for event in found[1:]] + [len(events)] * bool(found)
        for event, end in zip(found, ends, strict=True):
            try:
                [choice] = _EVENT.decode(event.payload).choices
            except (ValueError, RecursionError):
                # After an error, the call will never be whole.
                if find_error(events[event.start : end]):
                    self._held.clear()
                (self._held or free).extend(events[event.start : end])
                continue
            self._held += events[event.start : end]
            has_text = (choice.delta.content or "").strip()
            was_holding = len(self._held) > end - event.start
            is_in_call = choice.delta.tool_calls or (was_holding and not has_text)
            if choice.finish_reason or not is_in_call:
                free += self._held
                self._held.clear()
        return bytes(free)
