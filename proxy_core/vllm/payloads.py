"""The fields that vLLM adds to each API's replies, and how it shows that it gave a request up.

vLLM aborts its open requests when it is told to stop, and vllm-ascend evicts one when it runs out
of KV blocks. Both look like a normal end unless one reads the reason.
"""

from collections.abc import Iterable

import msgspec

from proxy_core.api import messages, responses
from proxy_core.api.events import Abort, Event
from proxy_core.family import choices
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import ANY_JSON, decode_or_none

_EVICTION = "recomputed"


class Completion(choices.Completion):
    """A whole completion or chat."""

    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        for choice in self.choices or ():
            if choice.stop_reason == _EVICTION and not _stops_at_eviction(request.raw("stop")):
                return Abort.EVICTED
        return super().abort(event, request)


class Chunk(choices.Chunk, Completion):
    """An event of one."""


class ChunkWithIdentity(choices.ChunkWithIdentity, Chunk):
    """The same, with the fields that all its events share."""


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
