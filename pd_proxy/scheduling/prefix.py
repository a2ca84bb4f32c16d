"""The `prefix` policy sends a prompt to the rank that has most of it cached, unless that is busy.

A rank's cost is the tokens in its queue, plus the tokens of this prompt that it lacks. The work
that it has had in the past counts a little too. Otherwise, while no one queues, one rank would get
every prompt and the other caches would stay empty.
"""

import math
from collections.abc import Sequence
from typing import Any

from pd_proxy.scheduling.prefixes import GENERATION, PrefixCaches
from proxy_core.scheduling.load import EndpointLoad, R, RankLoad
from proxy_core.scheduling.policy import Demand, Policy, Scorer
from proxy_core.scheduling.simple import ContextTokens

# A token computed again also delays all who queue later, and pushes another out of a cache.
_WEIGHT_OF_A_MISS = 24
_WEIGHT_OF_PAST_WORK = 0.25
# How far below the mean a rank's past work can be, so that one that was away is not flooded.
_MOST_CREDIT = 200_000
# A cached token still costs some attention and some transfer.
_WORK_OF_A_CACHED_TOKEN = 0.05
# A rank is skipped while it has more prompts than twice the least busy rank's, plus this many.
_MOST_SURPLUS = 4
# The blocks in a generation of the index. At the most, that is about two million tokens on a rank.
_BLOCKS_FOR_ONE, _BLOCKS_FOR_ALL = 2**15, 2**20


class CacheMisses(Scorer):
    """A rank costs as many tokens of the prompt as it probably lacks."""

    def __init__(self) -> None:
        self.caches = PrefixCaches()
        self._rank_count = 1
        # Which rank was last sent each block, in two generations. It saves asking every rank.
        self._holders: dict[int, RankLoad] = {}
        self._old_holders: dict[int, RankLoad] = {}

    def expect_ranks(self, count: int) -> None:
        self._rank_count = count

    def costs(self, ranks: Sequence[RankLoad], demand: Demand) -> Sequence[float]:
        return [self.uncached(rank, demand) for rank in ranks]

    def uncached(self, rank: RankLoad, demand: Demand) -> float:
        cached = self.caches.of(rank).shared_bytes(demand.hashes)
        return demand.tokens * (1 - cached / demand.size) if cached else demand.tokens

    def ranks_with_more(self, than: RankLoad, demand: Demand) -> set[Any]:
        """Return the ranks that were last sent a block of the prompt which this one lacks."""
        lacking = demand.hashes[self.caches.of(than).shared_blocks(demand.hashes) :]
        return {*map(self._holders.get, lacking), *map(self._old_holders.get, lacking)} - {None}

    def note_choice(self, rank: RankLoad, demand: Demand) -> None:
        # This does not wait for the prefill, so that prompts which arrive together find each other.
        generation = min(_BLOCKS_FOR_ONE, max(GENERATION, _BLOCKS_FOR_ALL // self._rank_count))
        self.caches.of(rank).add(demand.hashes, generation)
        if len(self._holders) >= generation * self._rank_count:
            self._old_holders, self._holders = self._holders, {}
        self._holders.update(dict.fromkeys(demand.hashes, rank))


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

    def __init__(self) -> None:
        self.misses, self._past_work = CacheMisses(), PastWork()
        self._rank_count = 1
        super().__init__(
            (1, ContextTokens()),
            (_WEIGHT_OF_PAST_WORK, self._past_work),
            (_WEIGHT_OF_A_MISS, self.misses),
        )

    def candidates(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> Sequence[R]:
        # Ranks without a free slot are not among the endpoints, but they still have caches.
        self._rank_count = max(self._rank_count, len(endpoints) * len(endpoints[0].ranks))
        self.misses.expect_ranks(self._rank_count)
        lightest = [endpoint.fewest_tokens for endpoint in endpoints]
        most_requests = 2 * min([rank.requests for rank in lightest]) + _MOST_SURPLUS
        idlest = self._idlest(lightest, most_requests, demand)
        rivals = [
            rank
            for rank in self.misses.ranks_with_more(idlest, demand)
            if rank.requests <= most_requests
            and rank in rank.endpoint_load.choices
            and rank.endpoint_load in endpoints
        ]
        return [idlest, *rivals]

    def charge(self, rank: RankLoad, demand: Demand) -> float:
        uncached = self.misses.uncached(rank, demand)
        work = uncached + _WORK_OF_A_CACHED_TOKEN * (demand.tokens - uncached)
        self._past_work.add(rank, work, self._rank_count)
        return work

    def _idlest(self, ranks: Sequence[R], most_requests: int, demand: Demand) -> R:
        best, least = ranks[0], math.inf
        for rank, past_work in zip(ranks, self._past_work.costs(ranks, demand), strict=True):
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * past_work
            is_better = backlog < least or (backlog == least and rank.last_turn < best.last_turn)
            if is_better and rank.requests <= most_requests:
                best, least = rank, backlog
        return best
