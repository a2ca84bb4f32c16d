"""The policies, by the names that flags give them."""

from collections.abc import Callable

from pd_proxy.scheduling.auto import Auto
from pd_proxy.scheduling.barrier import Barrier
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.scheduling.policy import Policy
from proxy_core.scheduling.simple import RANK_POLICIES, LeastTokens, RoundRobin

DECODE_POLICIES: dict[str, Callable[..., Policy]] = {
    **RANK_POLICIES,
    "barrier": Barrier,
    "auto": Auto,
}
PREFILL_POLICIES: dict[str, Callable[..., Policy]] = {
    "round-robin": RoundRobin,
    "least-tokens": LeastTokens,
    "prefix": Prefix,
}
POLICIES = DECODE_POLICIES | PREFILL_POLICIES


def new_policy(name: str, timings: Timings, caches: PrefixIndex) -> Policy:
    """`caches` is the index of the pool in which the policy will choose."""
    parts = {"auto": (timings, caches), "prefix": (caches,)}
    return POLICIES[name](*parts.get(name, ()))
