"""What a client has been sent, as token ids and the text that each event showed. No I/O.

We ask the decoder for ids, and take them out again unless the client asked for them too. The notes
of ordinary tokens come ready-made from the lane.
"""

import contextlib
from dataclasses import dataclass

import msgspec

from pd_proxy.filters.base import Filter
from pd_proxy.resume.prompt_ids import PromptIds
from proxy_core.api.choices import Chunk
from proxy_core.api.events import Event, LastIds
from proxy_core.api.notes import (
    ODD_EVENT,
    Note,
    ids_of,
    is_of_call,
    notes_of,
    pack_note,
    showed_something,
    unpack_notes,
)
from proxy_core.api.reader import Reader
from proxy_core.family.requests import Json
from proxy_core.family.traits import Traits
from proxy_core.http.decoding import decode

_IDS = msgspec.json.Decoder(list[int])


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """How far a stream had got when it was cut."""

    envelope: Json  # what every event of the stream says alike
    prompt: PromptIds
    notes: list[Note]
    call_ids: list[str]
    is_finished: bool  # a finish reason has been sent
    has_usage: bool  # the event with the usage has been sent
    last_ids: list[int] | None = None  # of all the output, if the notes lack them


class Transcript(Filter):
    """The token ids of one stream: those of its prompt, and those that the client has had."""

    is_in_call = False  # what the client was shown last is a part of a tool call
    bytes_of_prompt_ids = 0
    _prompt: PromptIds | memoryview | None = None  # it is read only if the stream is cut
    _envelope: Json | None = None
    _is_faithful = True  # whether the notes account for all that the client has
    _is_finished = _has_usage = False
    _last_ids: list[int] | None = None

    def __init__(self, reader: Reader, keeps_ids: bool, ids_come_last: bool = False) -> None:
        self._reader, self.keeps_ids, self.ids_come_last = reader, keeps_ids, ids_come_last
        self._notes, self._count = bytearray(), 0  # packed, since a reply can have 100,000
        self._call_ids: list[str] = []

    def note_engine(self, traits: Traits) -> None:
        """These are the traits of the engine that begins the stream."""

    def has_ids(self, opening: list[Event]) -> bool:
        """Say whether the engine has sent the token ids that it was asked for."""
        return self.ids_come_last or any(
            one.prompt_ids or self._reader.token_id_spans(one) for one in opening
        )

    def on_notes(self, notes: list[bytes]) -> None:
        self._notes += b"".join(notes)
        self._count += len(notes)
        if last := next(filter(showed_something, reversed(notes)), None):
            self.is_in_call = is_of_call(last)

    def on_events(self, events: list[Event]) -> list[Event]:
        shown = []
        for event in events:
            if self.ids_come_last and event.parsed and event.parsed.last_ids():
                continue
            if self._prompt is None:
                self._prompt = event.prompt_ids
                self.bytes_of_prompt_ids = len(event.prompt_ids or b"")
            is_only_ids = False
            try:
                is_only_ids = not (event.is_comment or event.is_bare_end) and self._note(event)
            except ODD_EVENT:
                self._is_faithful = False
            if not self.keeps_ids:
                event.hide_token_ids(self._reader.token_id_spans(event))
            if self.keeps_ids or not is_only_ids:
                shown.append(event)
        return shown

    def note_last_ids(self, ids: LastIds) -> None:
        """The leg has been aborted for these. A resumed leg's prompt has the earlier output."""
        with contextlib.suppress(ValueError):
            self._last_ids = ids_of(self.notes()) + decode(_IDS, ids.output)
            if self._prompt is None:
                self._prompt = memoryview(ids.prompt)
                self.bytes_of_prompt_ids = len(ids.prompt)

    def notes(self) -> list[Note]:
        """Raises ValueError if a DP proxy has sent something else."""
        return unpack_notes(self._notes, self._count)

    @property
    def is_finished(self) -> bool:
        return self._is_finished

    @property
    def is_open(self) -> bool:
        """Whether the reply goes on, and we know all the text that it has shown."""
        return self._is_faithful and not self._is_finished

    def checkpoint(self) -> Checkpoint | None:
        """Return None if the stream cannot go on, because we do not know all that it has shown."""
        try:
            if not isinstance(self._prompt, PromptIds):
                self._prompt = PromptIds(self._prompt or b"")
            notes = self.notes()
        except ValueError:
            return None
        has_ids = self._last_ids is not None or all(note.ids is not None for note in notes)
        if not ((self._is_faithful and has_ids) or (self._is_finished and not self.ids_come_last)):
            return None
        rest = self._is_finished, self._has_usage, self._last_ids
        return Checkpoint(self._envelope or {}, self._prompt, notes, [*self._call_ids], *rest)

    def spoil(self) -> None:
        """It may have noted events that the client will never get."""
        self._is_faithful = self._is_finished = False

    def token_counts(self) -> tuple[int, int] | None:
        """Return the tokens of the prompt and of the output so far, if we have all their ids."""
        checkpoint = self.checkpoint()
        return (len(checkpoint.prompt), len(ids_of(checkpoint.notes))) if checkpoint else None

    def rewind_to(self, notes: list[Note]) -> None:
        """Forget the ids that will be generated again."""
        self._notes, self._count = bytearray(b"".join(map(pack_note, notes))), len(notes)
        self._last_ids = None

    def _note(self, event: Event) -> bool:
        """Return True if the engine sent the event only because we asked for ids."""
        if not isinstance(chunk := event.parsed, Chunk) or chunk.choices is None:
            raise ValueError("an event without choices")
        if self._envelope is None:
            self._envelope = chunk.identity()
        self._has_usage = not chunk.choices
        if self._has_usage:
            return False
        [choice] = chunk.choices
        delta, ids = choice.delta or {}, choice.ids()
        self._is_finished |= bool(choice.finish_reason)
        self.on_notes(list(map(pack_note, notes_of(delta, choice.text, ids))))
        for call in delta.get("tool_calls") or ():
            if call["index"] == len(self._call_ids):
                self._call_ids.append(call.get("id") or "")
        return choice.delta == {} and bool(ids) and not choice.finish_reason
