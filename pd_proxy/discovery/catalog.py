"""Which model a request is for, and whether the cluster can serve it."""

import math

from pd_proxy.discovery.membership import Membership
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.prober import Prober
from proxy_core.errors import ProxyError

_NAMES_SHOWN = 20
_NO_COMMON_MODEL = "no model is being served by both a prefiller and a decoder"


class Catalog:
    """Answers questions about models from what the endpoints of both roles have listed."""

    def __init__(self, membership: Membership, prober: Prober) -> None:
        self._membership = membership
        self._prober = prober

    async def require(self, model: str) -> None:
        """Raise 404 for a model that no one has, and 503 for one that cannot be served now."""
        pools = self._membership.prefillers, self._membership.decoders
        if not _why_unserved(model, pools):
            return
        if reason := _why_unserved("", pools):
            raise ProxyError(502 if any(pool.refuses_our_key() for pool in pools) else 503, reason)
        await self._prober.refresh_models()
        if not (reason := _why_unserved(model, pools)):
            return
        endpoints = self._membership.endpoints()
        listed = sorted({name for endpoint in endpoints for name in endpoint.model_names})
        if not model or model in listed or model in self._membership.models_of_the_departed:
            is_key = any(pool.refuses_our_key(model) for pool in pools)
            raise ProxyError(502 if is_key else 503, reason)
        others = ", ".join(listed[:_NAMES_SHOWN]) + ", ..." * (len(listed) > _NAMES_SHOWN)
        message = f"The model `{model[:200]}` does not exist. This cluster has: {others}."
        raise ProxyError(404, message, "model")

    def why_not_serving(self) -> str:
        """Return "" while some model has both a prefiller and a decoder."""
        pools = self._membership.decoders, self._membership.prefillers
        if reason := _why_unserved("", pools[::-1]):
            return reason
        decoded, prefilled = (
            {endpoint.model_names for endpoint in pool.serving()} for pool in pools
        )
        # An engine that lists no models serves any.
        is_served = any(
            not (ours and theirs) or ours & theirs for ours in decoded for theirs in prefilled
        )
        return "" if is_served else _NO_COMMON_MODEL

    def max_model_len(self, model: str) -> float:
        """Return the longest context of any decoder that has the model, whether or not it is up."""
        endpoints = self._membership.decoders.endpoints.values()
        return max((e.max_model_len for e in endpoints if e.serves(model)), default=math.inf)

    def default_model(self) -> str:
        """Choose the model for a request that names none. It is "" if all engines agree.

        Left to their own defaults, a prefiller could hand one model's KV to another's decoder.
        """
        listings = {one.model_names for one in self._membership.endpoints() if one.models}
        if len(listings) <= 1:
            return ""
        pools = self._membership.decoders, self._membership.prefillers
        for endpoint in (endpoint for pool in pools for endpoint in pool.endpoints.values()):
            for model in endpoint.models:
                if not _why_unserved(model["id"], pools):
                    return str(model["id"])
        raise ProxyError(503, _NO_COMMON_MODEL)


def _why_unserved(model: str, pools: tuple[Pool, ...]) -> str:
    return "; ".join(filter(None, (pool.why_empty(model) for pool in pools)))
