"""The policies that both proxies have. Each goes by one figure of a rank."""

from collections.abc import Callable, Sequence

from proxy_core.scheduling.load import EndpointLoad, R, RankLoad
from proxy_core.scheduling.policy import Demand, Policy, Scorer


class RequestCount(Scorer):
    """A rank costs as much as it has open requests."""

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        return [rank.requests for rank in ranks]


class ContextTokens(Scorer):
    """A rank costs as much as its open requests have tokens."""

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        return [rank.tokens for rank in ranks]


class RoundRobin(Policy):
    """It has no scorer, so the least recently picked rank always wins."""

    picks_only_the_node = True

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [endpoint.next_in_turn for endpoint in endpoints]


class LeastRequests(Policy):
    """Picks the rank with the fewest open requests."""

    def __init__(self) -> None:
        super().__init__((1, RequestCount()))

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [endpoint.fewest_requests for endpoint in endpoints]


class LeastTokens(Policy):
    """Picks the rank with the fewest context tokens."""

    def __init__(self) -> None:
        super().__init__((1, ContextTokens()))

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [endpoint.fewest_tokens for endpoint in endpoints]


RANK_POLICIES: dict[str, Callable[[], Policy]] = {
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
    "least-tokens": LeastTokens,
}
