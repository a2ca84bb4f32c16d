"""Sends a request where it adds least to everyone's time.

A group's step takes as long as its heaviest rank's. So in tokens of context, a request costs:

- the rise in that rank, for each stream that the group runs;
- the pace that it will get itself, which is the heaviest rank after it has joined;
- the tokens on its own rank. Contexts grow, and the heaviest rank now will not be so for long.

Long contexts then gather in one group, where they cause no rise, and short ones keep a fast one.
"""

import math
from collections.abc import Sequence

from proxy_core.routing.books import BY_TOKENS, NodeBooks, RankBooks
from proxy_core.routing.policies.base import Demand, Policy

# The streams that it slows are on average half done.
_SHARE_OF_STREAMS = 0.5
# With 1 or less, long replies pile up in the group that was fastest when they were short. With 8,
# the gain on long prompts shrinks.
_WEIGHT_OF_OWN_RANK = 3


class Barrier(Policy):
    def pick(self, nodes: Sequence[NodeBooks], demand: Demand) -> RankBooks:
        tokens, best, least = demand.tokens, nodes[0].lightest, math.inf
        for node in nodes:
            rank, group = node.lightest, node.group
            cost: float = group.heaviest + _WEIGHT_OF_OWN_RANK * rank.tokens
            if cost > least:
                continue
            if (rise := rank.tokens + tokens - group.heaviest) > 0:
                cost += rise * (1 + _SHARE_OF_STREAMS * group.streams)
            if cost < least or (cost == least and BY_TOKENS(rank) < BY_TOKENS(best)):
                best, least = rank, cost
        return best

    def admit(self, nodes: Sequence[NodeBooks], waiting: Sequence[Demand]) -> int:
        """The longest that fits below its group's heaviest rank, where it costs no one anything."""

        def regret(position: int) -> float:
            tokens = waiting[position].tokens
            rank = self.pick(nodes, waiting[position])
            group = rank.node.group
            rise = max(0, rank.tokens + tokens - group.heaviest)
            return rise * (1 + _SHARE_OF_STREAMS * group.streams) - tokens

        return min(range(len(waiting)), key=regret)
