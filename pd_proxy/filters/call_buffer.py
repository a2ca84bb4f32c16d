"""Keeping tool calls from the client until they are whole, for --hold-tool-calls. No I/O.

A cut inside a call that the client has not seen can be resumed on any engine, from before the call.
Calls that follow each other are kept together, because some models wrap them in one pair of
delimiters.
"""

from collections.abc import Callable

from pd_proxy.filters.base import Filter
from proxy_core.api.choices import Chunk
from proxy_core.api.events import Event


class CallBuffer(Filter):
    """Keeps one leg's events from the start of a call until text follows, or the reply ends."""

    def __init__(self, check_size: Callable[[int], None]) -> None:
        self._check_size = check_size
        self._buffer: list[Event] = []
        self._size = 0

    def on_events(self, events: list[Event]) -> list[Event]:
        free = []
        for event in events:
            # After an error, the call will never be whole.
            if event.is_error:
                self._buffer = []
            is_kept = self._is_in_call(event)
            self._buffer.append(event)
            self._size += len(event.raw)
            if not is_kept:
                free += self._buffer
                self._buffer, self._size = [], 0
        self.needs_tokens = bool(self._buffer)
        self._check_size(self._size)
        return free

    def _is_in_call(self, event: Event) -> bool:
        choices = event.said.choices if isinstance(event.said, Chunk) else None
        if not choices or (delta := choices[0].delta) is None:
            return bool(self._buffer)
        has_text = bool(str(delta.get("content") or "").strip())
        is_in_call = delta.get("tool_calls") or (self._buffer and not has_text)
        return bool(is_in_call) and not choices[0].finish_reason
