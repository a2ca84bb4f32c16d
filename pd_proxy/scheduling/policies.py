"""The policies, by the names that flags give them."""

from collections.abc import Callable

from pd_proxy.scheduling.barrier import Barrier
from pd_proxy.scheduling.prefix import Prefix
from proxy_core.scheduling.policy import Policy
from proxy_core.scheduling.simple import RANK_POLICIES, LeastTokens, RoundRobin

DECODE_POLICIES: dict[str, Callable[[], Policy]] = {**RANK_POLICIES, "barrier": Barrier}
PREFILL_POLICIES: dict[str, Callable[[], Policy]] = {
    "round-robin": RoundRobin,
    "least-tokens": LeastTokens,
    "prefix": Prefix,
}
POLICIES = DECODE_POLICIES | PREFILL_POLICIES
