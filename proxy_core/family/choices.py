"""The fields that vLLM has added to completions and chats. Other engines have copied them."""

from collections.abc import Iterable
from typing import Any

import msgspec

from proxy_core.api import choices
from proxy_core.api.events import Abort, Event
from proxy_core.http.body import NULL, RequestBody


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
        return identity_of(self)


def identity_of(chunk: Chunk) -> dict[str, Any]:
    """`chunk` has these fields."""
    shared = ((name, getattr(chunk, name)) for name in ("id", "object", "created", "model"))
    return {name: value for name, value in shared if value is not None}
