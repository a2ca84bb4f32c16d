"""The token ids that a client has been sent, noted on their way out. No I/O.

We ask the decoder for ids, and take them out again unless the client asked for them too. An
`IdSplitter` adds those of ordinary tokens. Any other event is parsed here.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy_core.http.events import payloads, split_prompt_ids

Json = dict[str, Any]

_ANY_IDS = re.compile(rb'token_ids": ?\[')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_OBJECT = msgspec.json.Decoder(Json)
_IDS = msgspec.json.Decoder(list[int])
_ENVELOPE = ("id", "object", "created", "model")


@dataclass(frozen=True, slots=True)
class Progress:
    envelope: Json  # what every event of the stream says alike
    prompt: list[int]
    output: list[int]
    last_text: str  # of the last event that had any
    last_event_ids: int  # how many that one had
    is_finished: bool  # a finish reason has been sent
    has_usage: bool  # and so has the last event


class Transcript:
    __slots__ = (
        "_envelope",
        "_has_usage",
        "_is_faithful",
        "_is_finished",
        "_last_event_ids",
        "_last_text",
        "_prompt",
        "_silent",
        "ids",
        "keeps_ids",
    )

    def __init__(self, keeps_ids: bool) -> None:
        self.keeps_ids = keeps_ids
        self._prompt = b""
        self._envelope: Json | None = None
        self.ids = bytearray()  # as JSON has them, but with a bracket after each event's
        self._silent = slice(0, 0)  # in there, the latest run of tokens that brought no text
        self._last_text, self._last_event_ids = "", 0
        self._is_faithful = True
        self._is_finished = self._has_usage = False

    @staticmethod
    def has_ids(opening: bytes) -> bool:
        return _ANY_IDS.search(opening) is not None

    def take_prompt(self, events: bytes) -> bytes:
        events, ids = split_prompt_ids(events)
        self._prompt = self._prompt or ids
        return events

    def note(self, events: bytes) -> bytes:
        """Returns the events as the client is to get them."""
        short = self.take_prompt(events)
        try:
            for payload in payloads(short):
                if payload != b"[DONE]":
                    self._note_event(_OBJECT.decode(payload))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            self._is_faithful = False
        return events if self.keeps_ids else _TOKEN_IDS.sub(b'"token_ids":null', short)

    def note_last_token(self, chunk: bytes) -> None:
        """The latest of those whose ids came by an `IdSplitter`."""
        try:
            self._last_text = _text(_OBJECT.decode(payloads(chunk)[0])["choices"][0])
        except (ValueError, TypeError, LookupError, AttributeError):
            self._is_faithful = False
        self._last_event_ids = self.ids.count(b",", self.ids.rfind(b"]", 0, -1) + 1) + 1

    def drop(self, count: int) -> None:
        """Forget so many ids of the last event, which has more than that."""
        self.ids[:] = self.ids.rsplit(b",", count)[0] + b"]"
        self._last_event_ids -= count

    def rewind(self) -> Progress | None:
        """How far the client has got, or None if the stream cannot be picked up from there."""
        if not self._is_finished:
            # Tokens with no text yet are part of a character. They are made again.
            is_mid_character = self._silent.start < self._silent.stop == len(self.ids)
            if not self._is_faithful or (is_mid_character and self.keeps_ids):
                return None
            if is_mid_character:
                del self.ids[self._silent]
                self._silent = slice(0, 0)
        try:
            prompt = _IDS.decode(self._prompt)
            output = _IDS.decode(b"[" + self.ids[:-1].replace(b"]", b",") + b"]")
        except ValueError:
            return None
        last, ended = (self._last_text, self._last_event_ids), (self._is_finished, self._has_usage)
        return Progress(self._envelope or {}, prompt, output, *last, *ended)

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
                before = len(self.ids)
                self.ids += msgspec.json.encode(ids)[1:]
                if text:
                    self._last_text, self._last_event_ids = text, len(ids)
                else:
                    run_start = self._silent.start if self._silent.stop == before else before
                    self._silent = slice(run_start, len(self.ids))


def is_plain(choice: Json) -> bool:
    """True for text alone. A reasoning or tool parser keeps state that we could not restore."""
    delta = choice.get("delta", {})
    return not any(value for key, value in delta.items() if key not in ("role", "content"))


def _text(choice: Json) -> str:
    return str((choice["delta"].get("content") if "delta" in choice else choice.get("text")) or "")
