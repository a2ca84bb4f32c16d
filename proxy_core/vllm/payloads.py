"""The fields that vLLM adds to each API's replies, and how it shows that it gave a request up.

vLLM aborts its open requests when it is told to stop, and vllm-ascend evicts one when it runs out
of KV blocks. Both look like a normal end unless one reads the reason.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from proxy_core.api import choices, messages, responses
from proxy_core.api.events import Abort, Event
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode_or_none

_EVICTION = "recomputed"


class Choice(choices.Choice):
    """One choice of a completion or a chat. In a whole reply, its text is skipped."""

    text: msgspec.Raw = NULL
    stop_reason: Any = None

    def matched_stop(self) -> object:
        return self.stop_reason


class Completion(choices.Chunk):
    """A whole completion or chat."""

    choices: list[Choice] | None = None  # type: ignore[assignment]
    kv_transfer_params: msgspec.Raw = NULL
    ec_transfer_params: msgspec.Raw = NULL

    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        for choice in self.choices or ():
            if choice.finish_reason in ("abort", "error"):
                return Abort.ABORTED if choice.finish_reason == "abort" else Abort.FAILED
            if choice.stop_reason == _EVICTION and not _stops_at_eviction(request.raw("stop")):
                return Abort.EVICTED
        return None

    def transfer_params(self) -> Iterable[msgspec.Raw]:
        return self.kv_transfer_params, self.ec_transfer_params


class ChunkChoice(Choice):
    """One choice of an event, with all that a note needs."""

    text: Any = None
    token_ids: list[int] | None = None
    prompt_token_ids: msgspec.Raw = NULL

    def ids(self) -> list[int] | None:
        return self.token_ids


class Chunk(Completion):
    """An event of a completion or a chat."""

    choices: list[ChunkChoice] | None = None  # type: ignore[assignment]


class ChunkWithIdentity(Chunk):
    """These fields are too dear to parse for every token."""

    id: Any = None
    created: Any = None
    model: Any = None

    def identity(self) -> dict[str, Any]:
        shared = {
            "id": self.id,
            "object": self.object,
            "created": self.created,
            "model": self.model,
        }
        return {key: value for key, value in shared.items() if value is not None}


class Message(messages.Message):
    """A reply or an event of /v1/messages."""

    kv_transfer_params: msgspec.Raw = NULL
    ec_transfer_params: msgspec.Raw = NULL

    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        end = self.delta or self
        if end.stop_reason is None:
            return Abort.ABORTED
        is_evicted = end.stop_sequence == _EVICTION
        if is_evicted and not _stops_at_eviction(request.raw("stop_sequences")):
            return Abort.EVICTED
        return None

    def transfer_params(self) -> Iterable[msgspec.Raw]:
        return self.kv_transfer_params, self.ec_transfer_params


class Response(responses.Response):
    """A reply or an event of /v1/responses."""

    response: "Response | None" = None
    kv_transfer_params: msgspec.Raw = NULL
    ec_transfer_params: msgspec.Raw = NULL

    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        # Only gpt-oss says "cancelled". For other models an aborted reply is "completed" and empty.
        # A real reply is never empty, because even the end of text is a token.
        reply, tokens = self.response or self, event.usage.get("output_tokens")
        is_empty = tokens == 0 or (tokens is None and reply.output == [])
        is_aborted = reply.status == "cancelled" or (reply.status == "completed" and is_empty)
        return Abort.ABORTED if is_aborted else None

    def may_be_cut_short(self) -> bool:
        return (self.response or self).status == "completed"

    def transfer_params(self) -> Iterable[msgspec.Raw]:
        inner = self.response.transfer_params() if self.response else ()
        return self.kv_transfer_params, self.ec_transfer_params, *inner


def _stops_at_eviction(field: msgspec.Raw) -> bool:
    """A client's own stop string may be that very word."""
    stops = decode_or_none(ANY_JSON, field)
    return bool(stops == _EVICTION or (isinstance(stops, list) and _EVICTION in stops))
