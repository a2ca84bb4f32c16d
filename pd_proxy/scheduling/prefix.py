"""The `prefix` policy sends a prompt to the rank that has most of it cached, unless that is busy.

A rank's cost is the tokens in its queue, plus the tokens of this prompt that it lacks. The work
that it has had in the past counts a little too. Otherwise, while no one queues, one rank would get
every prompt and the other caches would stay empty.
"""

import math
from collections.abc import Sequence

from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import WORK_OF_A_CACHED_TOKEN
from proxy_core.scheduling.load import EndpointLoad, R, RankLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy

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


class Prefix(Policy):
    """Scores the idlest rank against the ranks that have more of the prompt than it does."""

    reads_prefixes = True

    def __init__(self, caches: PrefixIndex) -> None:
        super().__init__()
        self._caches, self._rank_count = caches, 1
        self._least_past_work: float = -_MOST_CREDIT  # rises as the mean does

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        # Ranks without a free slot are not among the endpoints, but they still have caches.
        self._rank_count = max(self._rank_count, len(endpoints) * len(endpoints[0].ranks))
        lightest = [endpoint.fewest_tokens for endpoint in endpoints]
        most_requests = 2 * min([rank.requests for rank in lightest]) + _MOST_SURPLUS
        idlest = self._idlest(lightest, most_requests)
        most_requests += demand.tokens // _TOKENS_FOR_ONE_MORE
        holders = self._caches.holders(endpoints, demand)
        return [idlest, *(r for r in holders if r.requests <= most_requests and r is not idlest)]

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        (last, tokens), costs = self._caches.last_sent(demand), []
        for rank, past_work in zip(ranks, self._past_work(ranks), strict=True):
            misses = self._caches.uncached_tokens(rank, demand)
            if rank is last:
                misses = min(misses, demand.tokens - _SHARE_IN_A_LOWER_TIER * tokens)
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * past_work
            costs.append(backlog + _WEIGHT_OF_A_MISS * misses)
        return costs

    def charge(self, rank: RankLoad, demand: Demand) -> float:
        uncached = self._caches.uncached_tokens(rank, demand)
        return uncached + WORK_OF_A_CACHED_TOKEN * (demand.tokens - uncached)

    def note_choice(self, reservation: Reservation[R], demand: Demand) -> None:
        # This does not wait for the prefill, so that prompts which arrive together find each other.
        self.note_given(reservation.rank, demand, reservation.tokens, self._rank_count)
        self._caches.announce(reservation.rank, demand, reservation.tokens)

    def note_given(self, rank: RankLoad, demand: Demand, work: int, rank_count: int) -> None:
        """This or another worker has given the prompt to one of so many ranks."""
        self._caches.add(rank, demand)
        least = self._least_past_work
        rank.set_past_work(max(least, rank.past_work or least + _MOST_CREDIT) + work)
        self._least_past_work += work / rank_count

    def lead_of(self, rank: RankLoad) -> float:
        """Return how far its past work is above the mean."""
        return self._past_work([rank])[0] - (self._least_past_work + _MOST_CREDIT)

    def set_lead(self, rank: RankLoad, tokens: float) -> None:
        rank.set_past_work(self._least_past_work + _MOST_CREDIT + tokens)

    def _past_work(self, ranks: Sequence[RankLoad]) -> list[float]:
        """Return the tokens that each rank has ever been given. A new one starts at the mean."""
        least, mean = self._least_past_work, self._least_past_work + _MOST_CREDIT
        return [work if (work := rank.past_work or mean) > least else least for rank in ranks]

    def _idlest(self, ranks: Sequence[R], most_requests: int) -> R:
        best, least = ranks[0], math.inf
        for rank, past_work in zip(ranks, self._past_work(ranks), strict=True):
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * past_work
            is_better = backlog < least or (backlog == least and rank.last_turn < best.last_turn)
            if is_better and rank.requests <= most_requests:
                best, least = rank, backlog
        return best
