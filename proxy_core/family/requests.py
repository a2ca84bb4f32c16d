"""What a family's engines take in a request beyond each API's own fields."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

import msgspec

from proxy_core.api.route import Route
from proxy_core.family.traits import Traits
from proxy_core.http.body import RequestBody
from proxy_core.http.messages import Headers
from proxy_core.http.patch import Patch

TokenIds = list[int] | msgspec.Raw
Json = dict[str, Any]

CACHE_SALT = "cache_salt"  # requests share cached KV only if this field is equal
RETURN_TOKEN_IDS = "return_token_ids"  # if this field is true, the reply has token ids


class LastLeg(NamedTuple):
    """A leg that is about to be sent to an engine, and not to a DP proxy."""

    route: Route
    body: RequestBody
    headers: Headers  # with those of its patch
    traits: Traits
    base_models: Sequence[str]


class RequestFields(Protocol):
    """Reads and writes them. A module with these functions will do."""

    # Puts a leg in the engine's own terms, if those are not our API's.
    LAST_PATCH: Callable[[LastLeg], Patch] | None

    def check(self, route: Route, body: RequestBody, max_model_len: Callable[[], float]) -> None:
        """Raise a 400 for what only a decoder would refuse, before a prefill is spent on it."""

    def without_transfer_params(self, body: RequestBody) -> RequestBody:
        """Remove the fields with which a client could steer an engine or a hand-off."""

    def wants_prompt_logprobs(self, body: RequestBody) -> bool: ...

    def hides_reasoning(self, body: RequestBody) -> bool: ...

    def id_patch(self, route: Route, request_id: str) -> Patch:
        """Give the request this id in the engine."""

    def one_token_patch(self, route: Route, body: RequestBody) -> Patch:
        """Ask for the same prompt, with exactly one token and no stream."""

    def has_token_ids(self, route: Route) -> bool:
        """Say whether the route can return token ids, and take them as its prompt."""

    def prompt_as_ids(self, route: Route, ids: TokenIds, beside: Mapping[str, Any]) -> Json:
        """Return the fields `beside`, with those that replace the prompt by these ids."""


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
