"""The token ids that a client has been sent, noted on their way out. No I/O.

We ask the decoder for ids, and take them out again unless the client asked for them too. The
ids of ordinary tokens come already split from their chunks. Any other event is parsed here.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy_core.api.choices import DONE
from proxy_core.http.events import payloads
from proxy_core.vllm.token_ids import Write, WriteToken, split_prompt_ids

Json = dict[str, Any]

_ANY_IDS = re.compile(rb'token_ids": ?\[')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_OBJECT = msgspec.json.Decoder(Json)
_IDS = msgspec.json.Decoder(list[int])
_ENVELOPE = ("id", "object", "created", "model")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far a stream had got when it was cut."""

    envelope: Json  # what every event of the stream says alike
    prompt: list[int]
    output: list[int]
    last_text: str  # of the last event that had any
    last_event_ids: int  # how many that one had
    is_finished: bool  # a finish reason has been sent
    has_usage: bool  # the event with the usage has been sent


class Transcript:
    """The token ids of one stream: those of its prompt, and those that the client has had."""

    __slots__ = (
        "_envelope",
        "_forward",
        "_has_usage",
        "_ids",
        "_is_faithful",
        "_is_finished",
        "_last_event_ids",
        "_last_text",
        "_last_token",
        "_prompt",
        "_silent",
        "keeps_ids",
    )

    def __init__(self, keeps_ids: bool) -> None:
        self.keeps_ids = keeps_ids
        self._prompt = b""
        self._envelope: Json | None = None
        self._ids = bytearray()  # as JSON text, with "]" after each event's: b"1]2,3]"
        self._silent = slice(0, 0)  # the latest run in `_ids` that brought no text
        self._last_text, self._last_event_ids = "", 0
        self._last_token = b""  # the latest chunk on the fast path, until it has been read
        self._is_faithful = True  # whether the ids still account for all that the client has
        self._is_finished = self._has_usage = False

    @staticmethod
    def has_ids(opening: bytes) -> bool:
        return _ANY_IDS.search(opening) is not None

    def take_prompt(self, events: bytes) -> bytes:
        events, ids = split_prompt_ids(events)
        self._prompt = self._prompt or ids
        return events

    def note(self, events: bytes) -> bytes:
        """Note the events' ids, and return the events as the client is to get them."""
        self._read_last_token()
        short = self.take_prompt(events)
        try:
            for payload in payloads(short):
                if payload != DONE:
                    self._note_event(_OBJECT.decode(payload))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            self._is_faithful = False
        return events if self.keeps_ids else _TOKEN_IDS.sub(b'"token_ids":null', short)

    def fast_path_to(self, forward: Write) -> WriteToken:
        """Return a function that notes an ordinary token's ids, and forwards its chunk."""
        self._forward = forward
        return self._forward_token

    def _forward_token(self, chunk: bytes, ids: bytes) -> None:
        # This runs once per token.
        self._ids += ids
        self._last_token = chunk
        self._forward(chunk)

    def _read_last_token(self) -> None:
        if not (chunk := self._last_token):
            return
        self._last_token = b""
        try:
            self._last_text = _text(_OBJECT.decode(payloads(chunk)[0])["choices"][0])
        except (ValueError, TypeError, LookupError, AttributeError):
            self._is_faithful = False
        self._last_event_ids = self._ids.count(b",", self._ids.rfind(b"]", 0, -1) + 1) + 1

    def drop(self, count: int) -> None:
        """Forget this many ids at the end. The last event must have more than that."""
        self._ids[:] = self._ids.rsplit(b",", count)[0] + b"]"
        self._last_event_ids -= count

    def rewind(self) -> Checkpoint | None:
        """Return how far the client has got, or None if the stream cannot go on from there."""
        self._read_last_token()
        if not self._is_finished:
            # Tokens with no text yet are part of a character. They are made again.
            is_mid_character = self._silent.start < self._silent.stop == len(self._ids)
            if not self._is_faithful or (is_mid_character and self.keeps_ids):
                return None
            if is_mid_character:
                del self._ids[self._silent]
                self._silent = slice(0, 0)
        try:
            prompt = _IDS.decode(self._prompt)
            output = _IDS.decode(b"[" + self._ids[:-1].replace(b"]", b",") + b"]")
        except ValueError:
            return None
        last, ended = (self._last_text, self._last_event_ids), (self._is_finished, self._has_usage)
        return Checkpoint(self._envelope or {}, prompt, output, *last, *ended)

    def _note_event(self, event: Json) -> None:
        if self._envelope is None:
            self._envelope = {key: event[key] for key in _ENVELOPE if key in event}
        self._has_usage = not event["choices"]
        for choice in event["choices"]:
            ids, text = choice.get("token_ids"), _text(choice)
            self._is_finished |= bool(choice.get("finish_reason"))
            is_withheld = bool(ids) and "delta" in choice and choice["delta"].get("content") is None
            self._is_faithful &= is_plain(choice) and not is_withheld and bool(ids or not text)
            if ids:
                before = len(self._ids)
                self._ids += msgspec.json.encode(ids)[1:]
                if text:
                    self._last_text, self._last_event_ids = text, len(ids)
                else:
                    run_start = self._silent.start if self._silent.stop == before else before
                    self._silent = slice(run_start, len(self._ids))


def is_plain(choice: Json) -> bool:
    """True for text alone. A reasoning or tool parser keeps state that we could not restore."""
    delta = choice.get("delta", {})
    return not any(value for key, value in delta.items() if key not in ("role", "content"))


def _text(choice: Json) -> str:
    return str((choice["delta"].get("content") if "delta" in choice else choice.get("text")) or "")
