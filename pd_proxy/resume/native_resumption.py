"""A stream of /generate goes on from the last id that its client has had.

An engine withholds ids whose text could begin a stop string, so no stop string spans a cut. But it
sends those that end inside a character, and a new engine would lose that character.
"""

import msgspec

from pd_proxy.resume.native_splice import NativeSplice
from pd_proxy.resume.native_transcript import NativeTranscript
from pd_proxy.resume.plan import BROKEN_CHARACTER, CONTEXT, CannotResume, Original, Plan
from pd_proxy.resume.prompt_ids import PromptIds
from pd_proxy.resume.resumption import Resumption, Rewind
from pd_proxy.resume.splice import BaseSplice
from pd_proxy.resume.tokenizer import NoText, Tokenizer
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.choices import DONE_EVENT
from proxy_core.api.events import Event
from proxy_core.api.notes import Kind, ids_of
from proxy_core.http.body import NULL


class NativeResumption(Resumption):
    """Finds the prompt's ids, and checks that the client's text is that of all its ids."""

    def __init__(
        self, original: Original, transcript: NativeTranscript, tokenizer: Tokenizer
    ) -> None:
        super().__init__(original, transcript, tokenizer)
        self._sent, self._reader = transcript, original.family.readers[original.route]

    async def missing_end(self) -> list[Event]:
        return self._reader.events(DONE_EVENT) if self._sent.is_finished else []

    async def prepare(self) -> Rewind:
        try:
            if not self._sent.bytes_of_prompt_ids:
                ids = await self._prompt_ids()
                self._sent.note_prompt(PromptIds(memoryview(ids)), len(ids))
            return await super().prepare()
        except NoText:
            raise CannotResume("no engine answered on /tokenize or /detokenize") from None
        except ValueError:
            raise CannotResume("we cannot read its prompt's token ids") from None

    def splice(self) -> BaseSplice:
        assert self._planned is not None
        return NativeSplice(self._reader, self._planned[0], bool(self._sent.streams_deltas))

    async def _prompt_ids(self) -> msgspec.Raw:
        ids = self._request.raw(self._original.route.ids_field)
        return await self._tokenizer.ids(self._request.raw("text")) if ids == NULL else ids

    async def _plan(self, checkpoint: Checkpoint) -> Plan:
        event, meta = checkpoint.envelope, checkpoint.envelope["meta_info"]
        if self._sent.streams_deltas is None:
            raise CannotResume("we cannot tell yet whether its events repeat the output")
        if meta.get("prompt_tokens") != len(checkpoint.prompt):
            raise CannotResume("its engine has changed the prompt's token ids")
        # An engine without a tokenizer sends no text.
        if "text" in event:
            text = await self._tokenizer.text(ids_of(checkpoint.notes)[-CONTEXT:])
            is_behind = meta.get("completion_tokens") != len(event["output_ids"])
            if is_behind or text.endswith(BROKEN_CHARACTER):
                raise CannotResume("the client has token ids whose text it has not had")
        return Plan(checkpoint.notes, Kind.NOTHING)
