"""The policies that both proxies have. Each goes by one figure of a rank."""

from collections.abc import Callable, Sequence

from proxy_core.scheduling.load import BY_REQUESTS, BY_TOKENS, BY_TURN, EndpointLoad, R
from proxy_core.scheduling.policy import Demand, Policy


class RoundRobin(Policy):
    """Picks the least recently picked rank."""

    picks_only_the_node = True

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [min([endpoint.next_in_turn for endpoint in endpoints], key=BY_TURN)]


class LeastRequests(Policy):
    """Picks the rank with the fewest open requests."""

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [min([endpoint.fewest_requests for endpoint in endpoints], key=BY_REQUESTS)]


class LeastTokens(Policy):
    """Picks the rank with the fewest context tokens."""

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [min([endpoint.fewest_tokens for endpoint in endpoints], key=BY_TOKENS)]


RANK_POLICIES: dict[str, Callable[[], Policy]] = {
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
    "least-tokens": LeastTokens,
}
