"""The `prefix` policy sends a prompt to the rank that has most of it cached, unless that is busy.

A rank's cost is the tokens in its queue, plus the tokens of this prompt that it lacks. The work
that it has had in the past counts a little too. Otherwise, while no one queues, one rank would get
every prompt and the other caches would stay empty.
"""

import math
from collections.abc import Callable, Sequence

from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import WORK_OF_A_CACHED_TOKEN
from proxy_core.scheduling.load import EndpointLoad, R, RankLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy, Scorer
from proxy_core.scheduling.simple import ContextTokens

# A token computed again also delays all who queue later, and pushes another out of a cache.
_WEIGHT_OF_A_MISS = 24
_WEIGHT_OF_PAST_WORK = 0.25
# No metric says what a rank keeps in CPU memory or on disk, so what it once had counts a little.
_SHARE_IN_A_LOWER_TIER = 0.05
# How far below the mean a rank's past work can be, so that one that was away is not flooded.
_MOST_CREDIT = 200_000
# A rank is skipped while it has more prompts than twice the least busy rank's, plus this many, so
# that a popular prefix spreads. A long prompt allows more, because a second copy of it costs more.
_MOST_SURPLUS, _TOKENS_FOR_ONE_MORE = 4, 4096


class CacheMisses(Scorer):
    """A rank costs as many tokens of the prompt as it probably lacks."""

    def __init__(self, index: PrefixIndex) -> None:
        self.index = index

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        costs = [self.index.uncached_tokens(rank, demand) for rank in ranks]
        last, tokens = self.index.last_sent(demand)
        if last in ranks:
            at = ranks.index(last)
            costs[at] = min(costs[at], demand.tokens - _SHARE_IN_A_LOWER_TIER * tokens)
        return costs

    def note_choice(self, rank: RankLoad, demand: Demand) -> None:
        # This does not wait for the prefill, so that prompts which arrive together find each other.
        self.index.add(rank, demand)


class PastWork(Scorer):
    """A rank costs as many tokens as it has ever been given. A new one starts at the mean."""

    def __init__(self) -> None:
        self._floor: float = -_MOST_CREDIT  # rises as the mean does

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        floor, mean = self._floor, self._floor + _MOST_CREDIT
        return [work if (work := rank.past_work or mean) > floor else floor for rank in ranks]

    def add(self, rank: RankLoad, work: float, rank_count: int) -> None:
        rank.set_past_work(self.costs([rank], Demand())[0] + work)
        self._floor += work / rank_count


class Prefix(Policy):
    """Scores the idlest rank against the ranks that have more of the prompt than it does."""

    reads_prefixes = True

    def __init__(self, caches: PrefixIndex) -> None:
        self.misses, self._past_work = CacheMisses(caches), PastWork()
        self._rank_count = 1
        super().__init__(
            (1, ContextTokens()),
            (_WEIGHT_OF_PAST_WORK, self._past_work),
            (_WEIGHT_OF_A_MISS, self.misses),
        )

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        # Ranks without a free slot are not among the endpoints, but they still have caches.
        self._rank_count = max(self._rank_count, len(endpoints) * len(endpoints[0].ranks))
        lightest = [endpoint.fewest_tokens for endpoint in endpoints]
        most_requests = 2 * min([rank.requests for rank in lightest]) + _MOST_SURPLUS
        idlest = self._idlest(lightest, most_requests, demand)
        most_requests += demand.tokens // _TOKENS_FOR_ONE_MORE
        holders = self.misses.index.holders(endpoints, demand)
        return [idlest, *(rank for rank in holders if rank.requests <= most_requests)]

    def charge(self, rank: RankLoad, demand: Demand) -> float:
        uncached = self.misses.index.uncached_tokens(rank, demand)
        return uncached + WORK_OF_A_CACHED_TOKEN * (demand.tokens - uncached)

    def reserve(
        self, rank: R, demand: Demand, on_release: Callable[[], None] | None = None
    ) -> Reservation[R]:
        reservation = super().reserve(rank, demand, on_release)
        self._past_work.add(rank, reservation.tokens, self._rank_count)
        return reservation

    def _idlest(self, ranks: Sequence[R], most_requests: int, demand: Demand) -> R:
        best, least = ranks[0], math.inf
        for rank, past_work in zip(ranks, self._past_work.costs(ranks, demand), strict=True):
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * past_work
            is_better = backlog < least or (backlog == least and rank.last_turn < best.last_turn)
            if is_better and rank.requests <= most_requests:
                best, least = rank, backlog
        return best
