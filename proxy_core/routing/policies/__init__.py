"""The policies, by the names that flags give them."""

from proxy_core.routing.policies.barrier import Barrier
from proxy_core.routing.policies.base import Policy
from proxy_core.routing.policies.prefix import Prefix
from proxy_core.routing.policies.simple import LeastRequests, LeastTokens, RoundRobin

RANK_POLICIES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
    "least-tokens": LeastTokens,
}
DECODE_POLICIES: dict[str, type[Policy]] = {**RANK_POLICIES, "barrier": Barrier}
PREFILL_POLICIES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-tokens": LeastTokens,
    "prefix": Prefix,
}
