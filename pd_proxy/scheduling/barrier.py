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

from proxy_core.scheduling.load import BY_TOKENS, EndpointLoad, R, RankLoad, RankSummary, summary_of
from proxy_core.scheduling.policy import Demand, Policy, Scorer

# The streams that a request slows are on average half done.
_SHARE_OF_STREAMS = 0.5
# For contexts that are all prompt. With 1 the slowest requests suffer, and with 8 the mean does.
_WEIGHT_OF_OWN_RANK = 3
_DECAY = 0.995


class BarrierCost(Scorer):
    """The sum of the three costs above."""

    def __init__(self) -> None:
        # Sums over recent requests: of their prompts, and of the mean context that each joined.
        self._prompts = self._contexts = 1.0

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        return self.of_summaries(list(map(summary_of, ranks)), demand.tokens)

    def of_summaries(
        self,
        summaries: Sequence[RankSummary[Any]],
        tokens: float,
        share: float = _SHARE_OF_STREAMS,
        weight_of_own_rank: float = _WEIGHT_OF_OWN_RANK,
    ) -> list[float]:
        weight = weight_of_own_rank * max(1.0, self._contexts / self._prompts)
        tokens = float(tokens)
        return [
            one.heaviest
            + weight * one.tokens
            + (rise * (1.0 + share * one.streams) if rise > 0.0 else 0.0)
            for one in summaries
            for rise in [one.tokens + tokens - one.heaviest]
        ]

    def note_choice(self, rank: RankLoad, demand: Demand) -> None:
        ranks = rank.endpoint_load.ranks
        context = sum([one.tokens for one in ranks]) / sum([one.requests for one in ranks])
        self._prompts = _DECAY * self._prompts + demand.tokens + 1
        self._contexts = _DECAY * self._contexts + context + 1


class Barrier(Policy):
    """Picks by `BarrierCost`, and admits the waiting request that fits best."""

    tie_break = BY_TOKENS

    def __init__(self) -> None:
        self.cost = BarrierCost()
        super().__init__((1, self.cost))

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        """Only an endpoint's lightest rank can win, and its summary is enough to score it."""
        lightest = [it for one in endpoints if (it := one.lightest or one.find_lightest())]
        least = min(costs := self.cost.of_summaries(lightest, demand.tokens))
        equals = [one.rank for one, cost in zip(lightest, costs, strict=True) if cost == least]
        return [min(equals, key=self.tie_break)]

    def admit(self, endpoints: Sequence[EndpointLoad[Any]], waiting: Sequence[Demand]) -> int:
        """Prefer the longest request that fits below its group's heaviest rank."""

        def regret(position: int) -> float:
            tokens = waiting[position].tokens
            best = summary_of(self.pick(endpoints, waiting[position]))
            rise = max(0, best.tokens + tokens - best.heaviest)
            return rise * (1 + _SHARE_OF_STREAMS * best.streams) - tokens

        return min(range(len(waiting)), key=regret)
