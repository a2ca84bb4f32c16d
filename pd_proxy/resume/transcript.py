"""What a client has been sent, as token ids and the text that each event showed. No I/O.

We ask the decoder for ids, and take them out again unless the client asked for them too. The notes
of ordinary tokens come ready-made from the fast path. Any other event is parsed here.
"""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from proxy_core.api.choices import DONE
from proxy_core.http.events import payloads, split_events
from proxy_core.vllm.token_ids import NO_IDS, Kind, Note, pack_note, split_prompt_ids, unpack_notes

Json = dict[str, Any]
# What reading an event raises if it has not the shape that we expect.
ODD_EVENT = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)

_ANY_IDS = re.compile(rb'token_ids": ?\[')
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
_OBJECT = msgspec.json.Decoder(Json)
_IDS = msgspec.json.Decoder(list[int])
_ENVELOPE = ("id", "object", "created", "model")
REASONING_KEYS = ("reasoning", "reasoning_content")
_KNOWN_KEYS = frozenset(["role", "content", "tool_calls", *REASONING_KEYS])


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far a stream had got when it was cut."""

    envelope: Json  # what every event of the stream says alike
    prompt: list[int]
    notes: list[Note]
    call_ids: list[str]
    is_finished: bool  # a finish reason has been sent
    has_usage: bool  # the event with the usage has been sent


class Transcript:
    """The token ids of one stream: those of its prompt, and those that the client has had."""

    __slots__ = (
        "_call_ids",
        "_count",
        "_envelope",
        "_has_usage",
        "_is_faithful",
        "_is_finished",
        "_notes",
        "_prompt",
        "keeps_ids",
    )

    def __init__(self, keeps_ids: bool) -> None:
        self.keeps_ids = keeps_ids
        self._prompt = b""
        self._envelope: Json | None = None
        self._notes, self._count = bytearray(), 0  # packed, since a reply can have 100,000
        self._call_ids: list[str] = []
        self._is_faithful = True  # whether the notes account for all that the client has
        self._is_finished = self._has_usage = False

    @staticmethod
    def has_ids(opening: bytes) -> bool:
        return _ANY_IDS.search(opening) is not None

    def take_prompt(self, events: bytes) -> bytes:
        events, ids = split_prompt_ids(events)
        self._prompt = self._prompt or ids
        return events

    def add_notes(self, packed: list[bytes]) -> None:
        self._notes += b"".join(packed)
        self._count += len(packed)

    def note(self, events: bytes) -> bytes:
        """Note the events, and return them as the client is to get them."""
        short, for_client = self.take_prompt(events), []
        for event in split_events(short):
            is_only_ids = False
            try:
                for payload in payloads(event):
                    is_only_ids = payload != DONE and self._note_event(_OBJECT.decode(payload))
            except ODD_EVENT:
                self._is_faithful = False
            if not is_only_ids:
                for_client.append(event)
        return events if self.keeps_ids else _TOKEN_IDS.sub(NO_IDS, b"".join(for_client))

    def checkpoint(self) -> Checkpoint | None:
        """Return None if the stream cannot go on, because we do not know all that it has shown."""
        try:
            prompt, notes = _IDS.decode(self._prompt), unpack_notes(self._notes, self._count)
        except ValueError:
            return None
        is_faithful = self._is_faithful and all(note.ids is not None for note in notes)
        if not (is_faithful or self._is_finished):
            return None
        ended = self._is_finished, self._has_usage
        return Checkpoint(self._envelope or {}, prompt, notes, [*self._call_ids], *ended)

    def rewind_to(self, notes: list[Note]) -> None:
        """Forget the ids that will be generated again."""
        self._notes, self._count = bytearray(b"".join(map(pack_note, notes))), len(notes)

    def _note_event(self, event: Json) -> bool:
        """Return True if the engine sent the event only because we asked for ids."""
        if self._envelope is None:
            self._envelope = {key: event[key] for key in _ENVELOPE if key in event}
        self._has_usage = not event["choices"]
        if self._has_usage:
            return False
        [choice] = event["choices"]
        self._is_finished |= bool(choice.get("finish_reason"))
        self.add_notes([pack_note(note) for note in notes_of(choice)])
        for call in calls_in(choice):
            if call["index"] == len(self._call_ids):
                self._call_ids.append(call.get("id") or "")
        is_empty = choice.get("delta") == {} and not choice.get("finish_reason")
        return is_empty and bool(choice.get("token_ids"))


def calls_in(choice: Json) -> list[Json]:
    return choice.get("delta", {}).get("tool_calls") or []


def notes_of(choice: Json) -> list[Note]:
    """Return a note for each thing that a choice shows. The last one has the ids.

    Raises one of ODD_EVENT if the choice shows something that we could not continue.
    """
    delta, ids = choice.get("delta", {}), choice.get("token_ids")
    if any(value for key, value in delta.items() if key not in _KNOWN_KEYS):
        raise ValueError("an unknown kind of output")
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    texts = (Kind.REASONING, reasoning), (Kind.CONTENT, delta.get("content") or choice.get("text"))
    shown = [(kind, str(text)) for kind, text in texts if text]
    for call in calls_in(choice):
        function = call.get("function") or {}
        kind = Kind.CALL_NAME if function.get("name") else Kind.ARGUMENTS
        shown.append((kind, str(function.get("arguments") or "")))
    if not shown:
        return [Note(Kind.NOTHING, "", ids)] if ids else []
    *first, last = shown
    return [*(Note(*one, []) for one in first), Note(*last, ids)]
