"""Our estimate of what each rank has in its prefix cache, in bounded memory. No I/O."""

import bisect
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pd_proxy.scheduling.hashing import BLOCK_ENDS, whole_blocks
from proxy_core.scheduling.load import CacheEpoch, EndpointLoad, R, RankLoad
from proxy_core.scheduling.policy import Demand

_OFFSETS = (0, *BLOCK_ENDS)
# For a rank whose metrics do not say.
_USUAL_CACHE_TOKENS = 2**20


class _Bound(NamedTuple):
    """A limit on the memory for each rank, which falls as the ranks grow in number."""

    for_one: int
    for_all: int
    least: int

    def for_each_of(self, ranks: int) -> int:
        return min(self.for_one, max(self.least, self.for_all // ranks))


_CACHE_ENTRIES = _Bound(2**14, 2**18, 256)
_INDEXED_BLOCKS = _Bound(2**15, 2**20, 1024)
# An entry is a branch, or so many hashes, which take as much memory.
_HASHES_IN_AN_ENTRY = 48
_MOST_HOLDERS = 6


class _Branch:
    """The end of one prompt: those of its blocks that no later prompt has used."""

    __slots__ = ("hashes", "size", "start", "tokens_per_byte")

    def __init__(self, demand: Demand) -> None:
        self.start = 0  # the position in the prompt of the first of `hashes`
        self.hashes = array("Q", demand.hashes)
        self.size = demand.size  # of the whole prompt, which ends inside a further block
        self.tokens_per_byte = demand.tokens / demand.size

    @property
    def tokens(self) -> float:
        size = _OFFSETS[self.start + len(self.hashes)] - _OFFSETS[self.start]
        return size * self.tokens_per_byte

    @property
    def entries(self) -> int:
        return 1 + len(self.hashes) // _HASHES_IN_AN_ENTRY

    def shared_blocks(self, hashes: Sequence[int]) -> int:
        """Count how many of its own blocks the prompt has."""
        own, start = self.hashes, self.start
        most = min(len(own), len(hashes) - start)
        if own[most - 1] == hashes[start + most - 1]:
            return most
        return bisect.bisect(range(most), False, key=lambda at: own[at] != hashes[start + at])


class PrefixCache:
    """One rank's cache. As in vLLM, the end of the least recently used prompt goes first."""

    def __init__(self) -> None:
        self.tokens, self.entries = 0.0, 0
        self._by_first_hash: dict[int, _Branch] = {}
        self._last_used: OrderedDict[_Branch, None] = OrderedDict()
        self._last_asked: tuple[int, int] | None = None
        self._last_answer = 0

    def cached_tokens(self, demand: Demand) -> float:
        if not demand.hashes:
            return 0
        # One request asks several times: to score the rank, to charge it, and to learn.
        if (prompt := (demand.hashes[-1], demand.size)) != self._last_asked:
            self._last_asked, self._last_answer = prompt, self._cached_bytes(demand)
        return demand.tokens * self._last_answer / demand.size

    def add(self, demand: Demand, capacity: float, most_entries: int) -> None:
        if not demand.hashes:
            return
        self._last_asked = None
        for branch, shared in self._path(demand.hashes):
            self._trim(branch, shared, len(branch.hashes))
        self._last_used[branch := _Branch(demand)] = None
        self._count(branch)
        while self._last_used and (self.tokens > capacity or self.entries > most_entries):
            oldest, blocks = next(iter(self._last_used)), 0
            kept = oldest.tokens - (self.tokens - capacity)
            if kept > 0 and self.entries <= most_entries:
                end = _OFFSETS[oldest.start] + kept / oldest.tokens_per_byte
                blocks = min(whole_blocks(int(end)) - oldest.start, len(oldest.hashes) - 1)
            self._trim(oldest, 0, blocks)

    def _cached_bytes(self, demand: Demand) -> int:
        if not (path := self._path(demand.hashes)):
            return 0
        last, shared = path[-1]
        # A prompt that has all the whole blocks of another is taken to have its last bytes too.
        if (blocks := last.start + shared) == whole_blocks(last.size) < len(BLOCK_ENDS):
            return min(last.size, demand.size)
        return _OFFSETS[blocks]

    def _path(self, hashes: Sequence[int]) -> list[tuple[_Branch, int]]:
        """Return the branches that have the prompt's start, and how many blocks each has."""
        path, at = [], 0
        while at < len(hashes) and (branch := self._by_first_hash.get(hashes[at])) is not None:
            path.append((branch, shared := branch.shared_blocks(hashes)))
            at += shared
        return path

    def _trim(self, branch: _Branch, start: int, stop: int) -> None:
        """Keep only these of the branch's blocks. It keeps its age."""
        self.tokens, self.entries = self.tokens - branch.tokens, self.entries - branch.entries
        del self._by_first_hash[branch.hashes[0]]
        branch.start, branch.hashes = branch.start + start, branch.hashes[start:stop]
        if branch.hashes:
            self._count(branch)
        else:
            del self._last_used[branch]

    def _count(self, branch: _Branch) -> None:
        self.tokens, self.entries = self.tokens + branch.tokens, self.entries + branch.entries
        self._by_first_hash[branch.hashes[0]] = branch


class PrefixIndex:
    """The caches of one pool's ranks. Only `add` changes it.

    A rank's cache is dropped when its real one is emptied.
    """

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[CacheEpoch, PrefixCache] = WeakKeyDictionary()
        # The ranks that were last sent each block, in two generations. It saves asking every rank.
        self._holders: dict[int, tuple[Any, ...]] = {}
        self._old_holders: dict[int, tuple[Any, ...]] = {}

    def uncached_tokens(self, rank: RankLoad, demand: Demand) -> float:
        cache = self._caches.get(rank.cache_epoch)
        return demand.tokens - (cache.cached_tokens(demand) if cache else 0)

    def holders(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> list[R]:
        """Return those of the endpoints' choices that are likeliest to have the prompt's start."""
        ranks, _ = self._latest_holders(demand.hashes)
        return [r for r in ranks if r in r.endpoint_load.choices and r.endpoint_load in endpoints]

    def last_sent(self, demand: Demand) -> tuple[RankLoad | None, float]:
        """Return the rank that was last sent the prompt's start, and how many tokens that was."""
        ranks, blocks = self._latest_holders(demand.hashes)
        if not (ranks and ranks[0].cache_epoch in self._caches):
            return None, 0
        return ranks[0], demand.tokens * _OFFSETS[blocks] / demand.size

    def add(self, rank: RankLoad, demand: Demand, usable_share: float = 1) -> None:
        """`usable_share` is how much of the rank's cache our prompts can count on."""
        if not self._caches:  # every one was emptied, as by new weights
            self._holders, self._old_holders = {}, {}
        if (cache := self._caches.get(rank.cache_epoch)) is None:
            cache = self._caches[rank.cache_epoch] = PrefixCache()
        size = _USUAL_CACHE_TOKENS if rank.cache_tokens is None else rank.cache_tokens
        cache.add(demand, usable_share * size, _CACHE_ENTRIES.for_each_of(len(self._caches)))

        # Those that had most of the prompt stay on its list, so that a conversation can go back.
        holders, blocks = self._latest_holders(demand.hashes)
        is_known = _OFFSETS[blocks] > demand.size / 2
        others = [other for other in holders if is_known and other is not rank]
        if len(self._holders) >= _INDEXED_BLOCKS.for_each_of(len(self._caches)) * len(self._caches):
            self._old_holders, self._holders = self._holders, {}
        young, hashes, ranks = self._holders, demand.hashes, (rank, *others)[:_MOST_HOLDERS]
        # If a conversation stays on its rank, the blocks of its earlier turns are listed already.
        listed_from = bisect.bisect(hashes, False, hi=blocks, key=lambda h: young.get(h) == ranks)
        young.update(zip([*hashes[:listed_from], *hashes[blocks:]], itertools.repeat(ranks)))

    def _latest_holders(self, hashes: Sequence[int]) -> tuple[tuple[Any, ...], int]:
        """Return the holders of the longest start that has any, and that start's blocks."""
        # A generation that has a block has all those before it.
        young, old = self._holders, self._old_holders
        known = bisect.bisect(hashes, False, key=lambda one: one not in young and one not in old)
        return (young.get(hashes[known - 1]) or old[hashes[known - 1]]) if known else (), known
