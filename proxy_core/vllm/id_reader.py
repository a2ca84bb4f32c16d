"""Reading the replies of /inference/v1/generate, whose output is token ids."""

from typing import Any

import msgspec

from proxy_core.api import GENERATE
from proxy_core.api.events import Abort, Event, Span
from proxy_core.api.notes import ODD_EVENT, Kind, pack_note
from proxy_core.api.reader import Sift
from proxy_core.family.choices_reader import ChoicesReader
from proxy_core.family.resumes import extend_spans
from proxy_core.http.body import NULL, RequestBody
from proxy_core.http.decoding import decode_or_none
from proxy_core.http.events import framed
from proxy_core.vllm.payloads import Chunk, Completion

_NO_TEXT = int(Kind.NOTHING)


class _Reply(Completion):
    def abort(self, event: Event, request: RequestBody) -> Abort | None:
        return super().abort(event, GENERATE.sampling(request))


class _Chunk(Chunk, _Reply):
    request_id: Any = None
    output_mode: Any = None
    prompt_token_ids: msgspec.Raw = NULL

    def identity(self) -> dict[str, Any]:
        shared = {"request_id": self.request_id, "output_mode": self.output_mode}
        return {key: value for key, value in shared.items() if value is not None}


_CHUNK = msgspec.json.Decoder(_Chunk)


class IdReader(ChoicesReader):
    """The ids of the output are the client's answer, so they are never hidden."""

    def __init__(self) -> None:
        super().__init__(GENERATE, _Reply, _Chunk, _Chunk)

    def whole(self, body: bytes) -> Event:
        reply = super().whole(body)
        # Older versions give no usage.
        if not reply.usage and (said := decode_or_none(_CHUNK, body)) and said.choices:
            made = sum(len(choice.token_ids or ()) for choice in said.choices)
            reply.note_usage({self.route.completion_tokens_key: made})
        return reply

    def token_id_spans(self, event: Event) -> list[Span]:
        return []

    def with_ids(self, event: bytes, packed_note: bytes) -> bytes:
        return event

    def count_from_start(self, choice: dict[str, Any], earlier_tokens: int) -> None:
        extend_spans(choice.get("weight_versions"), earlier_tokens)

    def _new_sift(self, takes_notes: bool, hides_ids: bool) -> Sift:
        """An event is ordinary if it only adds ids, with their logprobs or text, to one choice."""

        def sift(event: bytes) -> tuple[bytes, bytes] | None:
            # This runs once per token.
            try:
                chunk = _CHUNK.decode(event.removeprefix(b"data:"))
                [choice] = chunk.choices or []
                if choice.finish_reason or chunk.error or not choice.token_ids:
                    return None
                note = pack_note((_NO_TEXT, "", choice.token_ids)) if takes_notes else b""
            except ODD_EVENT:
                return None
            params = chunk.kv_transfer_params, chunk.ec_transfer_params
            is_ordinary = chunk.prompt_token_ids == NULL and params == (NULL, NULL)
            return (framed(event), note) if is_ordinary else None

        return sift
