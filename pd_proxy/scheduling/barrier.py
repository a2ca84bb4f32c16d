"""Sends a request where it adds least to everyone's time.

A group's step takes as long as its heaviest rank's. So in tokens of context, a request costs:

- the rise in that rank, for each stream that the group runs;
- the pace that it will get itself, which is the heaviest rank after it has joined;
- the tokens on its own rank. Contexts grow, and the heaviest rank now will not be so for long.
  The more of them is reply and not prompt, the more this counts, until it is all that does.

Long contexts then gather in one group, where they cause no rise, and short ones keep a fast one.
"""

import math
from collections.abc import Sequence

from proxy_core.scheduling.load import BY_TOKENS, Charge, EndpointLoad, RankLoad
from proxy_core.scheduling.policy import Demand, Policy

# The streams that it slows are on average half done.
_SHARE_OF_STREAMS = 0.5
# For contexts that are all prompt. With 1 the slowest requests suffer, and with 8 the mean does.
_WEIGHT_OF_OWN_RANK = 3
_DECAY = 0.995


class Barrier(Policy):
    def __init__(self) -> None:
        super().__init__()
        # Sums over recent requests: of their prompts, and of the mean context that each joined.
        self._prompts = self._contexts = 1.0

    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        tokens, best, least = demand.tokens, nodes[0].lightest, math.inf
        weight = _WEIGHT_OF_OWN_RANK * max(1, self._contexts / self._prompts)
        for node in nodes:
            rank, group = node.lightest, node.group
            cost: float = group.heaviest + weight * rank.tokens
            if cost > least:
                continue
            if (rise := rank.tokens + tokens - group.heaviest) > 0:
                cost += rise * (1 + _SHARE_OF_STREAMS * group.streams)
            if cost < least or (cost == least and BY_TOKENS(rank) < BY_TOKENS(best)):
                best, least = rank, cost
        return best

    def charge(self, rank: RankLoad, demand: Demand) -> Charge:
        charge, ranks = super().charge(rank, demand), rank.node.ranks
        context = sum([one.tokens for one in ranks]) / sum([one.requests for one in ranks])
        self._prompts = _DECAY * self._prompts + demand.tokens + 1
        self._contexts = _DECAY * self._contexts + context + 1
        return charge

    def admit(self, nodes: Sequence[EndpointLoad], waiting: Sequence[Demand]) -> int:
        """The longest that fits below its group's heaviest rank, where it costs no one anything."""

        def regret(position: int) -> float:
            tokens = waiting[position].tokens
            rank = self.pick(nodes, waiting[position])
            group = rank.node.group
            rise = max(0, rank.tokens + tokens - group.heaviest)
            return rise * (1 + _SHARE_OF_STREAMS * group.streams) - tokens

        return min(range(len(waiting)), key=regret)
