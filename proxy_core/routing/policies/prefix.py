"""Sends a prompt to the rank that has most of it cached, unless that rank has too much to do.

A rank is charged only for what it has to compute. Besides its queue, the work that it has had of
late counts a little: or else, while no one queues, one cache would do the work of all.
"""

from collections.abc import Sequence

from proxy_core.routing.books import Charge, NodeBooks, RankBooks
from proxy_core.routing.policies.base import Demand, Policy
from proxy_core.routing.prefixes import GENERATION

# A token computed again also delays all who queue later, and pushes another out of a cache.
_WEIGHT_OF_A_MISS = 16
_WEIGHT_OF_PAST_WORK = 0.25
# How far below the mean a rank's past work can be, so that a new one is not flooded.
_MOST_CREDIT = 200_000
# For attention and for the transfer.
_WORK_OF_A_CACHED_TOKEN = 0.05
# A rank may have this many prompts more than twice the next in line, however well it is placed.
_MOST_SURPLUS = 4
# For a generation of the index. At the most, that is about two million tokens on one rank.
_BLOCKS_FOR_ONE, _BLOCKS_FOR_ALL = 2**15, 2**20


class Prefix(Policy):
    reads_prefixes = True

    def __init__(self) -> None:
        super().__init__()
        self._ranks = 1
        self._least_work: float = -_MOST_CREDIT  # rises as the mean does

    def pick(self, nodes: Sequence[NodeBooks], demand: Demand) -> RankBooks:
        floor, hashes = self._least_work, demand.hashes

        def backlog(rank: RankBooks) -> tuple[float, float]:
            past = rank.past_work if rank.past_work > floor else floor
            return rank.tokens + _WEIGHT_OF_PAST_WORK * past, rank.last_turn

        def cost(rank: RankBooks) -> tuple[float, float]:
            tokens, turn = backlog(rank)
            return tokens + _WEIGHT_OF_A_MISS * _uncached(rank, demand), turn

        self._ranks = sum([len(node.ranks) for node in nodes])
        idlest = min([node.lightest for node in nodes], key=backlog)
        if (blocks := idlest.cache.shared_blocks(hashes)) == len(hashes):
            return idlest
        # Only a rank that has the next block can do better.
        block, most_requests = hashes[blocks], 2 * idlest.requests + _MOST_SURPLUS
        rivals = [
            rank
            for node in nodes
            for rank in node.choices
            if (block in rank.cache.young or block in rank.cache.old)
            and rank.requests <= most_requests
        ]
        return min([idlest, *rivals], key=cost) if rivals else idlest

    def charge(self, rank: RankBooks, demand: Demand) -> Charge:
        uncached = _uncached(rank, demand)
        work = uncached + _WORK_OF_A_CACHED_TOKEN * (demand.tokens - uncached)
        rank.past_work = max(rank.past_work, self._least_work) + work
        self._least_work += work / self._ranks
        # At once, so that prompts which arrive together find each other.
        generation = min(_BLOCKS_FOR_ONE, max(GENERATION, _BLOCKS_FOR_ALL // self._ranks))
        rank.cache.add(demand.hashes, generation)
        return super().charge(rank, Demand(round(work)))


def _uncached(rank: RankBooks, demand: Demand) -> float:
    cached = rank.cache.shared_bytes(demand.hashes)
    return demand.tokens * (1 - cached / demand.size) if cached else demand.tokens
