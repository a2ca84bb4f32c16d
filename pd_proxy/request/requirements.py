"""What an engine must be able to do for one request, or else the request is safer refused."""

import asyncio

from pd_proxy.fleet.deployment import Deployment
from pd_proxy.kv.weights_salt import Weights
from proxy_core.api.route import Route
from proxy_core.endpoints.builds import weights_name
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.exchange.exchange import Exchange
from registry.messages import Build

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

    async def kept_to_weights(
        self, exchange: Exchange, rank: Rank, build: Build, pauses: int
    ) -> Exchange:
        """Salt the request if the engines could otherwise find the KV of other weights.

        `pauses` is how many there had been when it passed the gate.
        """
        state, connector = self._deployment.state, self._deployment.connector
        # Engines with any connector may have a store besides, which a pause does not empty.
        if not (connector.has_store or pauses):
            return exchange
        halts = state.prober.halts_seen if connector.has_store else 0
        weights = Weights(weights_name(build), pauses + halts)
        is_needed = connector.has_store and state.weights_salt.has_met_others(weights)
        if is_needed and not await state.abilities.keeps_salt(rank.endpoint, self._route):
            why = f"the engines ignore cache_salt on {self._route.path}"
            raise ProxyError(400, f"{why}, and their KV store may hold the KV of other weights")
        if connector.store_may_ignore_salt:
            await self._check_store(rank, exchange.body.model, str(weights))
        return exchange.with_body(state.weights_salt.applied(exchange.body, weights))

    async def _check_store(self, rank: Rank, model: str, weights: str) -> None:
        deployment, store = self._deployment, self._deployment.state.kv_store
        pair = deployment.state.matching.partner_of(rank, model) or rank, rank
        look = store.examine(pair, weights)
        if look and (self._is_private or not store.may_serve(weights)):
            await asyncio.wait([look], timeout=deployment.deadlines.first_token)
        if not store.may_serve(weights):
            why = "the engines' KV store ignores cache_salt, and still has KV of other weights"
            raise ProxyError(503, f"{why}; an operator must empty it")
        if self._is_private and not store.obeys_salt:
            why = "the engines' KV store may ignore cache_salt, so others could probe the prompt"
            raise ProxyError(400, f"{why}; {_SHARE_CACHES}")
