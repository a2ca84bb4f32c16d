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

from pd_proxy.scheduling.first_picks import agreed_for
from proxy_core.scheduling.load import (
    BY_TOKENS,
    EndpointLoad,
    R,
    RankSummary,
    Reservation,
    summary_of,
)
from proxy_core.scheduling.policy import Demand, Policy

# The streams that a request slows are on average half done.
_SHARE_OF_STREAMS = 0.5
# For contexts that are all prompt. With 1 the slowest requests suffer, and with 8 the mean does.
_WEIGHT_OF_OWN_RANK = 3
_DECAY = 0.995


class Barrier(Policy):
    """Picks by the sum of the three costs, and admits the waiting request that fits best."""

    tie_break = BY_TOKENS

    def __init__(self) -> None:
        super().__init__()
        # Sums over recent requests: of their prompts, and of the mean context that each joined.
        self._prompts = self._contexts = 1.0

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        return [self.best_fit(endpoints, demand)]

    def best_fit(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> R:
        """Only an endpoint's lightest rank can win, and its summary is enough to score it."""
        lightest = [one.lightest or one.find_lightest() for one in endpoints]
        costs = self.in_tokens(lightest, demand, _SHARE_OF_STREAMS, _WEIGHT_OF_OWN_RANK)
        least = min(costs)
        equals = [one.rank for one, cost in zip(lightest, costs, strict=True) if cost == least]
        if self._turns < len(endpoints):
            equals = agreed_for(demand.tokens, equals)
        return min(equals, key=self.tie_break)

    def in_tokens(
        self, ranks: Sequence[RankSummary[Any]], demand: Demand, share: float, own_weight: float
    ) -> list[float]:
        weight = own_weight * max(1.0, self._contexts / self._prompts)
        tokens = float(demand.tokens)
        return [
            one.heaviest
            + weight * one.tokens
            + (rise * (1.0 + share * one.streams) if rise > 0.0 else 0.0)
            for one in ranks
            for rise in [one.tokens + tokens - one.heaviest]
        ]

    def note_choice(self, reservation: Reservation[R], demand: Demand) -> None:
        ranks = reservation.rank.endpoint_load.ranks
        context = sum([one.tokens for one in ranks]) / sum([one.sequences for one in ranks])
        self._prompts = _DECAY * self._prompts + demand.tokens + 1
        self._contexts = _DECAY * self._contexts + context + 1

    def admit(self, endpoints: Sequence[EndpointLoad[Any]], waiting: Sequence[Demand]) -> int:
        """Prefer the longest request that fits below its group's heaviest rank."""

        def regret(position: int) -> float:
            tokens = waiting[position].tokens
            best = summary_of(self.best_fit(endpoints, waiting[position]))
            rise = max(0, best.tokens + tokens - best.heaviest)
            return rise * (1 + _SHARE_OF_STREAMS * best.streams) - tokens

        return min(range(len(waiting)), key=regret)
