"""What a family's engines take in a request beyond each API's own fields."""

from collections.abc import Callable, Mapping, Sequence, Set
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
    model_names: Set[str]  # with those of its adapters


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

    def chat_ids_in(self, body: RequestBody) -> msgspec.Raw:
        """Return the ids that `prompt_as_ids` has put in a chat."""
