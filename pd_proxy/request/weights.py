"""Keeping a request away from KV that other weights have computed, or else refusing it."""

import asyncio
from dataclasses import dataclass

from pd_proxy.connectors.base import Connector
from pd_proxy.discovery.abilities import Abilities
from pd_proxy.discovery.kv_store import KvStore
from pd_proxy.kv.continuity import PAUSE_LASTS
from pd_proxy.kv.weights_salt import WeightsSalt
from pd_proxy.request.context import RequestContext
from pd_proxy.request.reserving import SHARE_CACHES
from pd_proxy.scheduling.matching import Matching
from proxy_core.endpoints.builds import weights_name
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError, Reason, StartOver
from proxy_core.exchange.exchange import Exchange
from proxy_core.family.requests import CACHE_SALT
from registry import clock
from registry.messages import Build

_POLL = 0.02


@dataclass(frozen=True, kw_only=True)
class WeightsGuard:
    """Does that with a salt which names the weights."""

    connector: Connector
    salt: WeightsSalt
    store: KvStore
    abilities: Abilities
    matching: Matching
    prober: Prober
    patience: float  # for an examination of the store

    async def salted(self, request: RequestContext, rank: Rank, build: Build) -> Exchange:
        """Return what both legs of this attempt send."""
        exchange, has_store = request.exchange, self.connector.has_store
        request.passage.check_adapter()
        if continuity := self.salt.continuity:
            await self.rule_out_missed_pause(request)
            # A whole pause can pass while a frozen worker's request waits for a rank.
            if not request.passage.may_resume:
                raise StartOver(Reason.PAUSE)
        pauses, adapter = request.passage.pauses, request.passage.changed_adapter
        # Engines with any connector may have a store besides, which a pause does not empty.
        if not (has_store or pauses or adapter or (continuity and continuity.private_name)):
            return exchange
        halts_seen = self.prober.halts_seen if has_store else None
        weights = self.salt.weights(weights_name(build), pauses, halts_seen)
        was_replaced = bool(adapter and adapter.was_replaced)
        is_needed = (has_store and self.salt.has_met_others(weights)) or was_replaced
        if is_needed and not await self.abilities.keeps_salt(rank.endpoint, request.route):
            why = f"the engines ignore cache_salt on {request.route.path}"
            cache = "KV store" if has_store else "caches"
            raise ProxyError(400, f"{why}, and their {cache} may hold the KV of other weights")
        if self.connector.store_may_ignore_salt:
            await self._check_store(request, rank, str(weights), was_replaced)
        if adapter:
            weights = weights._replace(name=f"{weights.name} {request.passage.adapter}")
        salt = self.salt.salt_for(request.body.raw(CACHE_SALT), weights)
        return exchange.with_body(request.body.changed({CACHE_SALT: salt}))

    async def rule_out_missed_pause(self, request: RequestContext) -> None:
        """Raise if the weights may have changed since the attempt began, or since its stream did.

        That can happen only to one of several workers, while it is frozen or cut off.
        """
        continuity, deadline = self.salt.continuity, clock.now() + 2 * PAUSE_LASTS
        while continuity and not continuity.is_sure(now := clock.now()):
            if now > deadline:
                why = "this front door lacks the shared state, and finds the engines stopped"
                raise ProxyError(503, f"the weights may be changing: {why}")
            await asyncio.sleep(_POLL)
        if request.passage.has_missed_a_pause:
            request.passage.check("this front door was out of touch")

    async def _check_store(
        self, request: RequestContext, rank: Rank, weights: str, has_new_adapter: bool
    ) -> None:
        store, partner = self.store, self.matching.partner_of(rank, request.body.model)
        look = store.examine((partner or rank, rank), weights)
        if look and (request.is_private or has_new_adapter or not store.may_serve(weights)):
            await asyncio.wait([look], timeout=self.patience)
        if not store.may_serve(weights):
            why = "the engines' KV store ignores cache_salt, and still has KV of other weights"
            raise ProxyError(503, f"{why}; an operator must empty it")
        if has_new_adapter and not store.obeys_salt:
            why = "the engines' KV store may ignore cache_salt, and have this adapter's old KV"
            raise ProxyError(503, f"{why}; an operator must load it under a new name")
        if request.is_private and not store.obeys_salt:
            why = "the engines' KV store may ignore cache_salt, so others could probe the prompt"
            raise ProxyError(400, f"{why}; {SHARE_CACHES}")
