"""What an engine must be able to do for one request, or else the request is safer refused."""

from pd_proxy.deployment import Deployment
from pd_proxy.kv.weights_salt import Weights
from proxy_core.api.route import Route
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError

_SHARE_CACHES = "an operator can set `private-cache: false` for this tenant"


class Requirements:
    """Most requests have none."""

    __slots__ = ("_deployment", "_is_private", "_needs_chat_ids", "_route")

    def __init__(self, deployment: Deployment, route: Route, is_private: bool) -> None:
        """`is_private` is whether other tenants must not find the request in a cache."""
        self._deployment, self._route = deployment, route
        self._is_private = is_private and route.runs_model
        self._needs_chat_ids = False

    def __bool__(self) -> bool:
        return self._is_private or self._needs_chat_ids

    def note_continuation(self) -> None:
        """From now on, the prompt is given as token ids."""
        self._needs_chat_ids = self._route.has_parsers

    async def unmet_by(self, rank: Rank) -> ProxyError | None:
        """Return the error for the client, should no other engine do better."""
        abilities, endpoint, path = (
            self._deployment.state.abilities,
            rank.endpoint,
            self._route.path,
        )
        if self._is_private and not await abilities.keeps_salt(endpoint, self._route):
            why = (
                f"the engines ignore cache_salt on {path}, so other tenants could probe the prompt"
            )
            return ProxyError(400, f"{why}; use a newer vLLM, or {_SHARE_CACHES}")
        needs_ids = self._needs_chat_ids and endpoint.role == "decode"
        if needs_ids and await abilities.takes_chat_ids(endpoint) is False:
            why = "no decoder takes a chat's token ids; see `lockstep check`"
            return ProxyError(502, f"the stream was cut, and could not be resumed: {why}")
        return None

    async def check_store(self, decoder: Rank, model: str, weights: Weights) -> None:
        """Raise unless the engines' KV store keeps the request from KV that it must not have."""
        deployment, state = self._deployment, self._deployment.state
        has_others = state.weights_salt.has_met_others(weights)
        if has_others and not await state.abilities.keeps_salt(decoder.endpoint, self._route):
            why = f"the engines ignore cache_salt on {self._route.path}"
            raise ProxyError(400, f"{why}, and their KV store may hold the KV of other weights")
        if not deployment.connector.store_may_ignore_salt:
            return
        pair = state.matching.partner_of(decoder, model) or decoder, decoder
        try:
            is_mixed = await state.kv_store.serves_other_weights(pair, weights)
            is_shared = self._is_private and not await state.kv_store.obeys_salt(pair, weights)
        except ProxyError:
            if not (has_others or self._is_private):
                return
            raise ProxyError(503, "the engines' KV store could not be examined just now") from None
        if is_mixed:
            why = "the engines' KV store ignores cache_salt, and still has KV of other weights"
            raise ProxyError(503, f"{why}; an operator must empty it")
        if is_shared:
            why = "the engines' KV store may ignore cache_salt, so others could probe the prompt"
            raise ProxyError(400, f"{why}; {_SHARE_CACHES}")
