"""The replies and events of /generate. No I/O.

An event repeats all the output so far, or has only what is new, as its engine was started. Its
count of tokens tells which, except in a stream's first event, which is the same either way.
"""

from collections.abc import Mapping

import msgspec
import stringzilla

from proxy_core.api.events import Abort, Event, Payload, Usage
from proxy_core.api.notes import Kind, pack_note
from proxy_core.http.body import NULL, RequestBody

OUTPUT_LOGPROBS = ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs")
_IDS = msgspec.json.Decoder(list[int])
_TEXT = msgspec.json.Decoder(str | None)
_CONTENT = int(Kind.CONTENT)


class Finish(msgspec.Struct, gc=False):
    """Why a sequence has ended."""

    type: str = ""
    status_code: int | None = None
    message: object = None


class Meta(msgspec.Struct, gc=False):
    """What we read of `meta_info`. The parser skips the logprobs."""

    finish_reason: Finish | None = None
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int | None = None


class Result(Payload):
    """One sequence's reply, or one of its events."""

    text: msgspec.Raw = NULL
    output_ids: msgspec.Raw = NULL
    meta_info: Meta | None = None

    @property
    def finish(self) -> Finish | None:
        return self.meta_info.finish_reason if self.meta_info else None

    @property
    def is_from_start(self) -> bool:
        """Whether it has all the output so far. Its ids can run ahead of its count."""
        ids = memoryview(self.output_ids)
        count = stringzilla.count(ids, b",") + 1 if len(ids) > len("[]") else 0
        return self.meta_info is not None and count >= self.meta_info.completion_tokens

    def counts(self) -> Usage:
        if not (meta := self.meta_info):
            return {}
        return {
            "prompt_tokens": meta.prompt_tokens,
            "completion_tokens": meta.completion_tokens,
            "cached_tokens": meta.cached_tokens,
        }

    def note(self, event: bytes) -> bytes:
        """Return the event itself if it has all so far, or else a packed `Note` of what it adds."""
        if self.is_from_start:
            return event
        return pack_note((_CONTENT, _TEXT.decode(self.text) or "", _IDS.decode(self.output_ids)))

    def sequences(self, name: bytes) -> Mapping[int, bool]:
        return self.whole_sequences()

    def whole_sequences(self) -> Mapping[int, bool]:
        return {0: self.finish is not None} if self.meta_info else {}

    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        if not (self.finish and self.finish.type == "abort"):
            return None
        return Abort.FAILED if self.finish.status_code else Abort.ABORTED
