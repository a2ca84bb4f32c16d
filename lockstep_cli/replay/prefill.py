"""A model of prefillers, each with a prefix cache, that compute one prompt after another."""

import heapq
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xxhash

from lockstep_cli.replay.trace import Request
from pd_proxy.scheduling.prefixes import block_hashes
from proxy_core.scheduling.load import EndpointLoad, RankLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Prefillers:
    count: int
    cache_blocks: int
    block_tokens: int
    tokens_per_second: float


@dataclass(frozen=True)
class PrefillOutcome:
    hit_rate: float  # of prompt tokens
    most_work: float  # of one prefiller, over the mean
    times: list[float]  # from arrival to the end of the prefill, in rising order


class _Prefiller(RankLoad):
    """A prefill rank with a cache that drops its least recently used blocks."""

    def __init__(self, cache_blocks: int) -> None:
        super().__init__()
        self.free_at, self.work = 0.0, 0
        self._capacity = cache_blocks
        self._cache: OrderedDict[int, None] = OrderedDict()

    def take(self, blocks: Sequence[int]) -> int:
        """Returns how many were cached."""
        cache = self._cache
        hits = sum(1 for _ in itertools.takewhile(cache.__contains__, blocks))
        # As in vLLM, a prompt's last block is the first to go.
        for block in reversed(blocks):
            cache[block] = None
            cache.move_to_end(block)
        while len(cache) > self._capacity:
            cache.popitem(last=False)
        return hits


def run(
    requests: Sequence[Request], cluster: Prefillers, policy: Policy, on_request: Callable[[], None]
) -> PrefillOutcome:
    prefillers = [_Prefiller(cluster.cache_blocks) for _ in range(cluster.count)]
    endpoints = [EndpointLoad[_Prefiller]() for _ in prefillers]
    for endpoint, prefiller in zip(endpoints, prefillers, strict=True):
        endpoint.set_ranks([prefiller])
    running: list[tuple[float, int, Reservation[_Prefiller]]] = []
    times = []
    for number, request in enumerate(requests):
        while running and running[0][0] <= request.arrival:
            heapq.heappop(running)[2].release()
        demand = _demand(request, cluster.block_tokens, policy.reads_prefixes)
        prefiller = policy.pick(endpoints, demand)
        work = max(0, request.prompt_tokens - prefiller.take(request.blocks) * cluster.block_tokens)
        prefiller.work += work
        prefiller.free_at = (
            max(prefiller.free_at, request.arrival) + work / cluster.tokens_per_second
        )
        heapq.heappush(running, (prefiller.free_at, number, policy.reserve(prefiller, demand)))
        times.append(prefiller.free_at - request.arrival)
        on_request()
    works = [prefiller.work for prefiller in prefillers]
    asked = sum(request.prompt_tokens for request in requests)
    return PrefillOutcome(
        1 - sum(works) / asked if asked else 0.0,
        max(works) * cluster.count / sum(works) if sum(works) else 1.0,
        sorted(times),
    )


def _demand(request: Request, block_tokens: int, with_hashes: bool) -> Demand:
    """A policy knows prompts by their text, so each block id is spelled out as one."""
    if not with_hashes:
        return Demand(request.prompt_tokens)
    size = request.prompt_tokens * _BYTES_PER_TOKEN
    words = (xxhash.xxh32_digest(str(block).encode()) for block in request.blocks)
    text = b"".join(word * block_tokens for word in words)[:size]
    return Demand(request.prompt_tokens, block_hashes(b"", text), size)
