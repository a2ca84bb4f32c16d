"""Which prompt prefixes each rank has been sent lately, in bounded memory. No I/O."""

import bisect
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import xxhash

from proxy_core.api.prompt import Prompt
from proxy_core.scheduling.load import CacheEpoch, RankLoad
from proxy_core.scheduling.policy import Demand, Policy

# Blocks grow with the offset, so that a long prompt takes few hashes and a short one is still seen
# finely. Text past the last block is never taken to be cached.
_BLOCK_ENDS = (*range(64, 2**12, 64), *range(2**12, 2**15, 256), *range(2**15, 2**21 + 1, 1024))
_BLOCKS = tuple(map(slice, (0, *_BLOCK_ENDS), _BLOCK_ENDS))
# Two generations of this many blocks are of the order of one decode rank's KV cache.
GENERATION = 2048


def block_hashes(scope: bytes, text: bytes) -> list[int]:
    """For each whole block, hash the scope and the text up to that block's end."""
    digest = xxhash.xxh3_64_intdigest
    chain = digest(scope)
    blocks = _BLOCKS[: bisect.bisect_right(_BLOCK_ENDS, len(text))]
    return [chain := digest(text[block], chain) for block in blocks]


def prompt_hashes(prompt: Prompt) -> list[int]:
    return block_hashes(prompt.scope, prompt.text(_BLOCK_ENDS[-1]))


def demand_of(prompt: Prompt, tokens: int, policy: Policy) -> Demand:
    if not policy.reads_prefixes:
        return Demand(tokens)
    return Demand(tokens, prompt_hashes(prompt), prompt.size)


class RecentPrefixes:
    """The blocks that one rank has seen. When the young set is full, the old one is dropped."""

    __slots__ = ("old", "young")

    def __init__(self) -> None:
        self.young: set[int] = set()
        self.old: set[int] = set()

    def __len__(self) -> int:
        return len(self.young) + len(self.old)

    def add(self, hashes: Sequence[int], generation: int = GENERATION) -> None:
        if len(self.young) >= generation:
            self.old, self.young = self.young, set()
        self.young.update(hashes)

    def shared_blocks(self, hashes: Sequence[int]) -> int:
        """Count the blocks at the prompt's start that have been seen."""
        # A generation that has a block has all those before it.
        young, old = self.young, self.old
        return bisect.bisect(hashes, False, key=lambda one: one not in young and one not in old)

    def shared_bytes(self, hashes: Sequence[int]) -> int:
        seen = self.shared_blocks(hashes)
        return _BLOCK_ENDS[seen - 1] if seen else 0


class PrefixCaches:
    """Our estimate of each rank's prefix cache. It is dropped when the real one is emptied."""

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[CacheEpoch, RecentPrefixes] = WeakKeyDictionary()

    def of(self, rank: RankLoad) -> RecentPrefixes:
        if (cache := self._caches.get(rank.cache_epoch)) is None:
            cache = self._caches[rank.cache_epoch] = RecentPrefixes()
        return cache
