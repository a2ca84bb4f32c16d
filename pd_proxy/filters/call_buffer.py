"""Keeping tool calls from the client until they are whole, for --hold-tool-calls. No I/O.

A cut inside a call that the client has not seen can be resumed on any engine, from before the call.
Calls that follow each other are kept together, because some models wrap them in one pair of
delimiters.
"""

from pd_proxy.filters.base import Filter
from proxy_core.api.choices import Chunk
from proxy_core.api.events import Event
from proxy_core.errors import ProxyError


class CallBuffer(Filter):
    """Keeps the events from the start of a call until text follows, or the reply ends."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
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
        if self._size > self._max_size:
            raise ProxyError(502, f"a tool call is over --max-reply-size, {self._max_size} bytes")
        return free

    def on_cut(self) -> None:
        self._buffer, self._size, self.needs_tokens = [], 0, False

    def _is_in_call(self, event: Event) -> bool:
        choices = event.parsed.choices if isinstance(event.parsed, Chunk) else None
        if not choices or (delta := choices[0].delta) is None:
            return bool(self._buffer)
        has_text = bool(str(delta.get("content") or "").strip())
        is_in_call = delta.get("tool_calls") or (self._buffer and not has_text)
        return bool(is_in_call) and not choices[0].finish_reason
