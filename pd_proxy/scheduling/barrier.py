"""The `barrier` policy sends a request where it adds least to everyone's time.

A group's step takes as long as its heaviest rank's. So a request has three costs, each in tokens of
context:

- It may make the heaviest rank heavier, which slows every stream of the group.
- It runs at the pace of the heaviest rank, as that is after the request has joined.
- It adds to its own rank. Contexts grow, so another rank may soon be the heaviest. This counts for
  more when replies are long compared with prompts.

Long contexts then gather in one group, where they slow no one, and short ones keep a fast group.
"""

from collections.abc import Sequence
from typing import Any

from proxy_core.scheduling.load import BY_TOKENS, EndpointLoad, R, RankLoad
from proxy_core.scheduling.policy import Demand, Policy, Scorer

# The streams that a request slows are on average half done.
_SHARE_OF_STREAMS = 0.5
# For contexts that are all prompt. With 1 the slowest requests suffer, and with 8 the mean does.
_WEIGHT_OF_OWN_RANK = 3
_DECAY = 0.995


def _group_of(rank: RankLoad) -> tuple[int, int]:
    """Return the tokens on the heaviest of the ranks that it steps with, and all their streams."""
    load = rank.endpoint_load
    if load.is_independent:
        return rank.tokens, rank.requests
    return load.group.heaviest, load.group.streams


class BarrierCost(Scorer):
    """The sum of the three costs above."""

    def __init__(self) -> None:
        # Sums over recent requests: of their prompts, and of the mean context that each joined.
        self._prompts = self._contexts = 1.0

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        weight = _WEIGHT_OF_OWN_RANK * max(1, self._contexts / self._prompts)
        tokens, costs = demand.tokens, []
        for rank in ranks:
            (heaviest, streams), own = _group_of(rank), rank.tokens
            cost = heaviest + weight * own
            if (rise := own + tokens - heaviest) > 0:
                cost += rise * (1 + _SHARE_OF_STREAMS * streams)
            costs.append(cost)
        return costs

    def note_choice(self, rank: RankLoad, demand: Demand) -> None:
        ranks = rank.endpoint_load.ranks
        context = sum([one.tokens for one in ranks]) / sum([one.requests for one in ranks])
        self._prompts = _DECAY * self._prompts + demand.tokens + 1
        self._contexts = _DECAY * self._contexts + context + 1


class Barrier(Policy):
    """Picks by `BarrierCost`, and admits the waiting request that fits best."""

    tie_break = BY_TOKENS

    def __init__(self) -> None:
        super().__init__((1, BarrierCost()))

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [endpoint.fewest_tokens for endpoint in endpoints]

    def admit(self, endpoints: Sequence[EndpointLoad[Any]], waiting: Sequence[Demand]) -> int:
        """Prefer the longest request that fits below its group's heaviest rank."""

        def regret(position: int) -> float:
            tokens = waiting[position].tokens
            rank: RankLoad = self.pick(endpoints, waiting[position])
            heaviest, streams = _group_of(rank)
            rise = max(0, rank.tokens + tokens - heaviest)
            return rise * (1 + _SHARE_OF_STREAMS * streams) - tokens

        return min(range(len(waiting)), key=regret)
