"""Making a resumed leg's events on /generate look like the rest of the first leg's. No I/O."""

from typing import Any

import msgspec

from pd_proxy.resume.plan import CannotResume
from pd_proxy.resume.splice import BaseSplice
from pd_proxy.resume.transcript import Checkpoint
from proxy_core.api.choices import DONE_EVENT
from proxy_core.api.events import Event
from proxy_core.api.native_results import OUTPUT_LOGPROBS, Result
from proxy_core.api.notes import ODD_EVENT, ids_of
from proxy_core.api.reader import Reader
from proxy_core.family.requests import Json
from proxy_core.family.resumes import extend_spans
from proxy_core.http.events import as_event

_OBJECT = msgspec.json.Decoder(Json)
_OUTPUT = ("text", "output_ids")
_OF_FIRST_LEG = ("id", "prompt_tokens", "cached_tokens", "cached_tokens_details")
_COUNTS = ("completion_tokens", "output_token_logprobs_length")


class NativeSplice(BaseSplice):
    """The client's events stay as they began, whether or not this engine's repeat the output."""

    def __init__(self, reader: Reader, checkpoint: Checkpoint, streams_deltas: bool) -> None:
        self._reader, self._streams_deltas = reader, streams_deltas
        self._kept = len(ids_of(checkpoint.notes))
        self._prompt_tokens = len(checkpoint.prompt) + self._kept
        event, meta = checkpoint.envelope, checkpoint.envelope["meta_info"]
        self._prompt_ids = {key: event[key] for key in event.keys() & {"prompt_token_ids"}}
        self._same = {key: meta[key] for key in _OF_FIRST_LEG if key in meta}
        self._so_far = {key: holder[key][:] for holder, key in _growing(event)}
        self._had_of_leg = dict.fromkeys((*_OUTPUT, *OUTPUT_LOGPROBS), 0)

    async def adapt(self, events: list[Event]) -> list[Event]:
        try:
            adapted = [self._adapt(event) for event in events if not event.is_comment]
        except ODD_EVENT:
            raise CannotResume("the next decoder sent an event that we cannot read") from None
        return self._reader.events(b"".join(adapted))

    def _adapt(self, theirs: Event) -> bytes:
        if theirs.is_bare_end:
            return DONE_EVENT
        if not isinstance(theirs.parsed, Result):
            raise ValueError("not a result")
        event = _OBJECT.decode(theirs.payload) | self._prompt_ids
        if event["meta_info"]["prompt_tokens"] != self._prompt_tokens:
            raise CannotResume("the next decoder did not take the token ids that we sent it")
        is_from_start = theirs.parsed.is_from_start
        for holder, key in _growing(event):
            holder[key] = self._joined(key, holder[key], is_from_start)
        self._count_from_start(event["meta_info"])
        return as_event(event)

    def _joined(self, key: str, value: Any, is_from_start: bool) -> Any:
        new = value[self._had_of_leg[key] :] if is_from_start else value
        self._had_of_leg[key] += len(new)
        if self._streams_deltas:
            return new
        self._so_far[key] += new
        return self._so_far[key]

    def _count_from_start(self, meta: Json) -> None:
        meta |= self._same
        for key in meta.keys() & _COUNTS:
            meta[key] += self._kept
        if "length" in (meta["finish_reason"] or ()):
            meta["finish_reason"]["length"] += self._kept
        extend_spans(meta.get("weight_versions"), self._kept)


def _growing(event: Json) -> list[tuple[Json, str]]:
    """Return the name of each field that grows with the output, with the object that has it."""
    holders = ((event, _OUTPUT), (event["meta_info"], OUTPUT_LOGPROBS))
    return [(holder, key) for holder, keys in holders for key in keys if key in holder]
