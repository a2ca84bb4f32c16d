"""What a family's engines take in a request beyond each API's own fields, and how they refuse."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol

import msgspec

from proxy_core.api.route import Route
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Headers
from proxy_core.http.patch import Patch

TokenIds = list[int] | msgspec.Raw
Json = dict[str, Any]


class RequestFields(Protocol):
    """Reads and writes them. A module with these functions will do."""

    CACHE_SALT: str  # requests share cached KV only if this field is equal
    RETURN_TOKEN_IDS: str  # if this field is true, the reply has token ids

    def check(self, route: Route, body: RequestBody, max_model_len: Callable[[], float]) -> None:
        """Raise a 400 for what only a decoder would refuse, before a prefill is spent on it."""

    def without_transfer_params(self, body: RequestBody) -> RequestBody:
        """Remove the fields with which a client could make an engine dial another host."""

    def wants_prompt_logprobs(self, body: RequestBody) -> bool: ...

    def hides_reasoning(self, body: RequestBody) -> bool: ...

    def priority_asked_for(self, headers: Headers, body: RequestBody) -> int:
        """A lower number goes first, whichever way the engines count."""

    def with_priority(
        self, headers: Headers, body: RequestBody, priority: int
    ) -> tuple[Headers, RequestBody]: ...

    def dp_rank_header(self, dp_rank: int | None) -> Headers:
        """Pick one of the ranks behind an engine's port. With None, the engine picks."""

    def id_patch(self, route: Route, request_id: str) -> Patch:
        """Give the request this id in the engine."""

    def one_token_patch(self, route: Route, body: RequestBody) -> Patch:
        """Ask for the same prompt, with exactly one token and no stream."""

    def has_token_ids(self, route: Route) -> bool:
        """Say whether the route can return token ids, and take them as its prompt."""

    def prompt_as_ids(self, route: Route, ids: TokenIds, beside: Mapping[str, Any]) -> Json:
        """Return the fields `beside`, with those that replace the prompt by these ids."""

    def chat_ids_in(self, body: RequestBody) -> msgspec.Raw:
        """Return the ids that `prompt_as_ids` has put in a chat."""


class RefusalReader(Protocol):
    """Tells a refusal that is about the engine from one that is about the request."""

    def status_of(self, error_event: bytes) -> int:
        """Return the status that an error event's payload stands for."""

    def cause_of(self, status: int, body: bytes) -> Cause: ...

    def kind_of(self, status: int, body: bytes) -> str:
        """Return a fixed word for the log, such as `prompt_too_long`, or "" if none fits."""

    def ranks_it_has(self, body: bytes) -> int:
        """If the engine has refused the rank that we named, return how many it has, and else 0."""

    def as_error(self, status: int, body: bytes) -> ProxyError:
        """Turn a refusal into an error with its status, message and `param`, for an error event."""


class Grammar(Enum):
    """What a grammar constrains. On a new engine it starts again at its root."""

    NOTHING = auto()
    CALLS = auto()  # the text before the first tool call is free
    ALL_BUT_REASONING = auto()


class ResumeRules(Protocol):
    """Which requests give the same reply from token ids as they would from their text."""

    # The keys under which a choice has its token ids, and the stop string that has ended it.
    TOKEN_IDS: str
    MATCHED_STOP: str

    def is_resumable(self, route: Route, body: RequestBody) -> bool:
        """Say whether a stream can go on from the ids of its prompt and its output so far."""

    def why_not_resumable(self, route: Route, body: RequestBody) -> str:
        """Say what stands in the way, for the log. It names a field, but never quotes a value."""

    def why_too_large(self, body: RequestBody) -> str:
        """The same, going only by its size."""

    def needs_prompt_text(self, body: RequestBody) -> bool:
        """Say whether the reply could differ if the prompt came as ids, as it does with `echo`."""

    def grammar_of(self, body: RequestBody) -> Grammar: ...

    def derender_fields(
        self,
        chat: msgspec.Raw,
        prompt: msgspec.Raw,
        earlier: Sequence[list[int]],
        call_ids: Sequence[str],
        ids: list[int],
        finish_reason: str | None,
    ) -> Json:
        """Ask for the delta of `ids`, after the parser has been fed each list in `earlier`."""

    def derendered_delta(self, answer: bytes) -> Json:
        """Return the delta as the chat route would write it. Raises ValueError."""
