"""What a client of /generate has been sent. No I/O.

That is the last event which had all the output so far, and what the later events have added.
"""

import contextlib

import msgspec

from pd_proxy.resume.prompt_ids import PromptIds
from pd_proxy.resume.transcript import Checkpoint, Transcript
from proxy_core.api.events import Event
from proxy_core.api.native_results import Result
from proxy_core.api.notes import ODD_EVENT, Kind, Note, ids_of
from proxy_core.api.reader import Reader
from proxy_core.family.requests import Json
from proxy_core.family.traits import Traits
from proxy_core.http.events import name_and_payload

_OBJECT = msgspec.json.Decoder(Json)


class NativeTranscript(Transcript):
    """Its checkpoint's `envelope` is that last event, and has the logprobs to repeat."""

    streams_deltas: bool | None = None  # None until an engine or its events have told
    _from_start = b""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader, keeps_ids=True)
        self._prompt = PromptIds(b"[]")

    def note_engine(self, traits: Traits) -> None:
        self.streams_deltas = traits.streams_deltas

    def note_prompt(self, ids: PromptIds, size: int) -> None:
        """An engine would repeat the ids in every event, so they are found only after a cut."""
        self._prompt, self.bytes_of_prompt_ids = ids, size

    def has_ids(self, opening: list[Event]) -> bool:
        return True

    def on_notes(self, notes: list[bytes]) -> None:
        for note in notes:
            if not note.startswith(b"data:"):
                self._notes += note
                self._count += 1
                self.streams_deltas = True
                continue
            if self._from_start and self.streams_deltas is None:
                self.streams_deltas = False
            self._from_start = note

    def on_events(self, events: list[Event]) -> list[Event]:
        for event in events:
            if isinstance(result := event.parsed, Result) and result.meta_info:
                self._is_finished |= bool(result.finish)
                with contextlib.suppress(*ODD_EVENT):
                    self.on_notes([result.note(event.raw)])
                    continue
            self._is_faithful &= event.is_comment or event.is_bare_end
        return events

    def checkpoint(self) -> Checkpoint | None:
        assert isinstance(self._prompt, PromptIds)
        try:
            event = _OBJECT.decode(name_and_payload(self._from_start)[1] or b"")
            first = Note(Kind.CONTENT, event.get("text") or "", [*map(int, event["output_ids"])])
            notes = [first, *self.notes()]
        except ODD_EVENT:
            return None
        if not (self._is_faithful or self._is_finished):
            return None
        return Checkpoint(event, self._prompt, notes, [], self._is_finished, has_usage=True)

    def token_counts(self) -> tuple[int, int] | None:
        if not (checkpoint := self.checkpoint()):
            return None
        prompt = checkpoint.envelope["meta_info"].get("prompt_tokens")
        return (prompt, len(ids_of(checkpoint.notes))) if prompt else None

    def rewind_to(self, notes: list[Note]) -> None:
        """The client has had every id, so none is generated again."""
