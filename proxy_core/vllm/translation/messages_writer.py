"""Writing a chat's stream as the events of /v1/messages. No I/O."""

import secrets
from typing import Any

from proxy_core.api.events import Usage
from proxy_core.api.notes import Kind
from proxy_core.api.route import count_in
from proxy_core.http.events import as_named_event
from proxy_core.vllm.translation.writer import RunWriter, encode

# For each kind of output: the type of its deltas, and their field.
_DELTAS = {
    Kind.REASONING: (b"thinking_delta", b"thinking"),
    Kind.CONTENT: (b"text_delta", b"text"),
    Kind.ARGUMENTS: (b"input_json_delta", b"partial_json"),
}
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","delta":{"type":"%b","%b":%%b},"index":%d}\n\n'
)
_CACHE_COUNTS = {
    "cache_creation_input_tokens": "created_cache_tokens",
    "cache_read_input_tokens": "cached_tokens",
}


class MessagesWriter(RunWriter):
    """Each run is a content block."""

    _index = 0
    _delta = b""  # an event of the open block, with a place for its text

    def __init__(self, prompt_tokens: int) -> None:
        super().__init__()
        self._prompt_tokens = prompt_tokens

    def _begin(self, identity: dict[str, Any]) -> bytes:
        message = {"id": identity["id"], "type": "message", "role": "assistant", "content": []}
        message |= {"model": identity["model"], "stop_reason": None, "stop_sequence": None}
        message["usage"] = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        return as_named_event({"type": "message_start", "message": message})

    def _add(self, kind: Kind, text: str) -> bytes:
        return super()._add(kind, text) if text else b""

    def _open(self, kind: Kind, call_id: object, name: str) -> bytes:
        self._delta = _DELTA % (*_DELTAS[kind], self._index)
        block: dict[str, object] = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        if kind is not Kind.ARGUMENTS:
            field = _DELTAS[kind][1].decode()
            block = {"type": field, field: ""}
        start = {"type": "content_block_start", "content_block": block, "index": self._index}
        return as_named_event(start)

    def _grow(self, text: str) -> bytes:
        return self._delta % encode(text)

    def _close(self, is_last: bool) -> bytes:
        written = as_named_event({"type": "content_block_stop", "index": self._index})
        if self._kind is Kind.REASONING:
            signature = _DELTA % (b"signature_delta", b"signature", self._index)
            written = signature % encode(secrets.token_hex(16)) + written
        self._index += 1
        return written

    def _end(self) -> bytes:
        reason = self._stop_reason()
        matched = self._matched_stop if reason == "stop_sequence" else None
        delta = {"stop_reason": reason, "stop_sequence": matched}
        last = {"type": "message_delta", "delta": delta, "usage": self._counts()}
        return as_named_event(last) + as_named_event({"type": "message_stop"})

    def _text_waits_for_call(self) -> bool:
        return True

    def _stop_reason(self) -> str:
        if self._finish_reason == "length":
            return "max_tokens"
        # A client must not run a call that a stop string has cut short.
        if isinstance(self._matched_stop, str) and not self._has_whole_call:
            return "stop_sequence"
        return "end_turn" if self._call_index is None else "tool_use"

    def _counts(self) -> Usage:
        """`input_tokens` leaves out what was read from the cache, and what was written to it."""
        details = self._usage.get("prompt_tokens_details") or {}
        counts = {ours: count_in(details, theirs) for ours, theirs in _CACHE_COUNTS.items()}
        known = {name: count for name, count in counts.items() if count is not None}
        rest = max(0, self._prompt_tokens - sum(known.values()))
        return {"input_tokens": rest, "output_tokens": self._usage["completion_tokens"]} | known
