"""The policies that go by one figure of each rank."""

from collections.abc import Sequence

from proxy_core.routing.books import BY_REQUESTS, BY_TOKENS, BY_TURN, NodeBooks, RankBooks
from proxy_core.routing.policies.base import Demand, Policy


class RoundRobin(Policy):
    picks_only_the_node = True

    def pick(self, nodes: Sequence[NodeBooks], demand: Demand) -> RankBooks:
        return min([node.next_in_turn for node in nodes], key=BY_TURN)


class LeastRequests(Policy):
    def pick(self, nodes: Sequence[NodeBooks], demand: Demand) -> RankBooks:
        return min([node.least_asked for node in nodes], key=BY_REQUESTS)


class LeastTokens(Policy):
    def pick(self, nodes: Sequence[NodeBooks], demand: Demand) -> RankBooks:
        return min([node.lightest for node in nodes], key=BY_TOKENS)
