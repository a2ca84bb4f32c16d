"""The policies that go by one figure of each rank."""

from collections.abc import Sequence

from proxy_core.scheduling.load import BY_REQUESTS, BY_TOKENS, BY_TURN, EndpointLoad, RankLoad
from proxy_core.scheduling.policy import Demand, Policy


class RoundRobin(Policy):
    picks_only_the_node = True

    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        return min([node.next_in_turn for node in nodes], key=BY_TURN)


class LeastRequests(Policy):
    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        return min([node.least_asked for node in nodes], key=BY_REQUESTS)


class LeastTokens(Policy):
    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        return min([node.lightest for node in nodes], key=BY_TOKENS)


RANK_POLICIES: dict[str, type[Policy]] = {
    "round-robin": RoundRobin,
    "least-requests": LeastRequests,
    "least-tokens": LeastTokens,
}
