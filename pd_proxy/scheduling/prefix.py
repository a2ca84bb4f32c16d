"""Sends a prompt to the rank that has most of it cached, unless that rank has too much to do.

A rank is charged only for what it has to compute. Besides its queue, the work that it has had of
late counts a little: or else, while no one queues, one cache would do the work of all.
"""

import math
from collections.abc import Sequence

from proxy_core.scheduling.load import Charge, EndpointLoad, RankLoad
from proxy_core.scheduling.policy import Demand, Policy
from proxy_core.scheduling.prefixes import GENERATION

# A token computed again also delays all who queue later, and pushes another out of a cache.
_WEIGHT_OF_A_MISS = 24
_WEIGHT_OF_PAST_WORK = 0.25
# How far below the mean a rank's past work can be, so that one that was away is not flooded.
_MOST_CREDIT = 200_000
# For attention and for the transfer.
_WORK_OF_A_CACHED_TOKEN = 0.05
# A rank may have this many prompts more than twice the least asked, however well it is placed.
_MOST_SURPLUS = 4
# For a generation of the index. At the most, that is about two million tokens on one rank.
_BLOCKS_FOR_ONE, _BLOCKS_FOR_ALL = 2**15, 2**20


class Prefix(Policy):
    reads_prefixes = True

    def __init__(self) -> None:
        super().__init__()
        self._ranks = 1
        self._least_work: float = -_MOST_CREDIT  # rises as the mean does
        # Who was last sent each block, in two generations. It saves asking every rank's index.
        self._holders: dict[int, RankLoad] = {}
        self._old_holders: dict[int, RankLoad] = {}

    def pick(self, nodes: Sequence[EndpointLoad], demand: Demand) -> RankLoad:
        hashes = demand.hashes

        def cost(rank: RankLoad) -> tuple[float, float]:
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * self._past_work(rank)
            return backlog + _WEIGHT_OF_A_MISS * _uncached(rank, demand), rank.last_turn

        # Ranks without a free slot are not among the nodes' choices, but still have caches.
        self._ranks = max(self._ranks, len(nodes) * len(nodes[0].ranks))
        most_requests = 2 * min([node.lightest.requests for node in nodes]) + _MOST_SURPLUS
        idlest = self._idlest(nodes, most_requests)
        lacking = hashes[idlest.cache.shared_blocks(hashes) :]
        holders = {*map(self._holders.get, lacking), *map(self._old_holders.get, lacking)}
        rivals = [
            rank
            for rank in holders
            if rank and rank.requests <= most_requests and _is_open(rank, nodes)
        ]
        return min([idlest, *rivals], key=cost) if rivals else idlest

    def charge(self, rank: RankLoad, demand: Demand) -> Charge:
        uncached = _uncached(rank, demand)
        work = uncached + _WORK_OF_A_CACHED_TOKEN * (demand.tokens - uncached)
        rank.past_work = self._past_work(rank) + work
        self._least_work += work / self._ranks
        # At once, so that prompts which arrive together find each other.
        generation = min(_BLOCKS_FOR_ONE, max(GENERATION, _BLOCKS_FOR_ALL // self._ranks))
        rank.cache.add(demand.hashes, generation)
        if len(self._holders) >= generation * self._ranks:
            self._old_holders, self._holders = self._holders, {}
        self._holders.update(dict.fromkeys(demand.hashes, rank))
        return super().charge(rank, Demand(round(work)))

    def _past_work(self, rank: RankLoad) -> float:
        """A rank that is new starts at the mean."""
        return max(rank.past_work or self._least_work + _MOST_CREDIT, self._least_work)

    def _idlest(self, nodes: Sequence[EndpointLoad], most_requests: int) -> RankLoad:
        best, least, floor = nodes[0].lightest, math.inf, self._least_work
        for node in nodes:
            rank = node.lightest
            past = rank.past_work or floor + _MOST_CREDIT  # as `_past_work`, without the call
            backlog = rank.tokens + _WEIGHT_OF_PAST_WORK * (past if past > floor else floor)
            is_better = backlog < least or (backlog == least and rank.last_turn < best.last_turn)
            if is_better and rank.requests <= most_requests:
                best, least = rank, backlog
        return best


def _is_open(rank: RankLoad, nodes: Sequence[EndpointLoad]) -> bool:
    return rank in rank.node.choices and rank.node in nodes


def _uncached(rank: RankLoad, demand: Demand) -> float:
    cached = rank.cache.shared_bytes(demand.hashes)
    return demand.tokens * (1 - cached / demand.size) if cached else demand.tokens
