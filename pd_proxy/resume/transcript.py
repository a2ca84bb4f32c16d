"""The token ids that a client has been sent, noted on their way out. No I/O.

We ask the decoder for ids, and take them out again unless the client asked for them too. Nothing
is parsed until a stream is cut. Then its last few events say where it can be picked up.
"""

import re
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy_core.api import CHAT, COMPLETIONS
from proxy_core.relay.events import payloads

Json = dict[str, Any]
Write = Callable[[bytes], None]

# Enough to look back over a character that is split into several tokens.
_RECENT_WRITES = 6
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?(\[[^\]]*\])')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[([^\]]*\])')
_ANY_IDS = re.compile(rb'token_ids": ?\[')
_OBJECT = msgspec.json.Decoder(Json)
_IDS = msgspec.json.Decoder(list[int])

# How vLLM ends the event of a token that is not the last: this, the ids, and then the tail.
_MARKERS = {
    COMPLETIONS: b'"stop_reason":null,"prompt_token_ids":null,"token_ids":[',
    CHAT: b'"finish_reason":null,"token_ids":[',
}
_TAIL = b"}]}\n\n\r\n"
_NO_MARKER = b"\0"
# By the length of what follows the marker, an ending of equal length: the chunk's size still holds.
_ENDINGS = {
    path: {
        len(b"]" + _TAIL) + digits: marker[:-1] + b"null".ljust(digits + 2) + _TAIL
        for digits in range(2, 48)
    }
    for path, marker in _MARKERS.items()
}


@dataclass(frozen=True, slots=True)
class Progress:
    envelope: Json  # the first event, but for its choices
    prompt: list[int]
    output: list[int]
    is_finished: bool  # a finish reason has been sent
    has_usage: bool  # and so has the last event


class Transcript:
    __slots__ = (
        *("_clean_events", "_first_event", "_ids", "_is_plain", "_keeps_ids"),
        *("_marker", "_path", "_prompt", "_recent"),
    )

    def __init__(self, path: str, keeps_ids: bool) -> None:
        self._path = path
        self._keeps_ids = keeps_ids
        self._prompt = self._first_event = b""
        self._ids = bytearray()  # each event's, as they were written, with their closing bracket
        self._recent: deque[bytes] = deque(maxlen=_RECENT_WRITES)
        self._clean_events = 0  # so many are known to end on a whole character
        self._is_plain: bool | None = None  # known from the first token on
        self._marker = _NO_MARKER

    @staticmethod
    def has_ids(opening: bytes) -> bool:
        return _ANY_IDS.search(opening) is not None

    def note(self, events: bytes) -> bytes:
        """Returns the events as the client is to get them."""
        without_prompt = events
        if found := _PROMPT_IDS.search(events):
            without_prompt = b"%bnull%b" % (events[: found.start(1)], events[found.end(1) :])
            self._prompt = self._prompt or found[1]
        self._recent.append(without_prompt)
        ids = _TOKEN_IDS.findall(without_prompt)
        self._ids += b"".join(ids)
        if self._is_plain is None:
            self._read_opening(without_prompt, has_token=bool(ids))
        return events if self._keeps_ids else _TOKEN_IDS.sub(b'"token_ids":null', without_prompt)

    def fast_path(self, forward: Write, otherwise: Write) -> Write:
        """Like `note`, for an HTTP chunk that holds one ordinary token. This runs for each."""
        ids, remember, endings = self._ids, self._recent.append, _ENDINGS[self._path].get
        keeps_ids = self._keeps_ids

        def forward_chunk(chunk: bytes) -> None:
            start, _, rest = chunk.partition(self._marker)
            if ending := endings(len(rest)):
                ids.extend(rest[:-7])
                remember(chunk)
                forward(chunk if keeps_ids else start + ending)
            else:
                otherwise(chunk)

        return forward_chunk

    def rewind(self) -> Progress | None:
        """How far the client has got, or None if the stream cannot be picked up from there."""
        try:
            return self._rewind()
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            return None

    def _read_opening(self, events: bytes, has_token: bool) -> None:
        texts = payloads(events)
        self._first_event = self._first_event or next(iter(texts), b"")
        if has_token:
            # A reasoning parser shows itself at the start, and keeps state that we cannot restore.
            self._is_plain = self._path == COMPLETIONS or all(map(_is_plain_chat, texts))
            if events.endswith(b"]" + _TAIL[:-2]):
                self._marker = _MARKERS[self._path]

    def _rewind(self) -> Progress | None:
        texts = [text for text in payloads(b"".join(self._recent)) if text != b"[DONE]"]
        events = [_OBJECT.decode(text) for text in texts]
        choices = [choice for event in events for choice in event["choices"]]
        is_finished = any(choice.get("finish_reason") for choice in choices)
        by_event = self._ids.split(b"]")[:-1]
        if not is_finished:
            if self._is_plain is False or not all(map(is_plain, choices)):
                return None
            # Tokens with no text yet are part of a character. They are made again.
            with_ids = [choice for choice in choices if choice.get("token_ids") is not None]
            silent = next((i for i, c in enumerate(reversed(with_ids)) if _text(c)), len(with_ids))
            self._recent.clear()
            del by_event[len(by_event) - silent :]
            is_unsure = silent == len(with_ids) and len(by_event) > self._clean_events
            if is_unsure or (silent and self._keeps_ids):
                return None
            self._ids[:] = b"".join(ids + b"]" for ids in by_event)
            self._clean_events = len(by_event)
        first = _OBJECT.decode(self._first_event)
        return Progress(
            envelope={
                key: first[key] for key in ("id", "object", "created", "model") if key in first
            },
            prompt=_IDS.decode(self._prompt),
            output=_IDS.decode(b"[%b]" % b",".join(filter(None, by_event))),
            is_finished=is_finished,
            has_usage=any(event["choices"] == [] for event in events),
        )


def is_plain(choice: Json) -> bool:
    """True for text alone: no reasoning, no tool call, and nothing held back by their parsers."""
    delta = choice.get("delta", {"content": ""})
    extras = any(value for key, value in delta.items() if key not in ("role", "content"))
    return not extras and (delta.get("content") is not None or not choice.get("token_ids"))


def _is_plain_chat(payload: bytes) -> bool:
    try:
        return payload == b"[DONE]" or all(map(is_plain, _OBJECT.decode(payload)["choices"]))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return False


def _text(choice: Json) -> object:
    return choice["delta"].get("content") if "delta" in choice else choice.get("text")
