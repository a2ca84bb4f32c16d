"""Our estimate of what each rank has in its prefix cache, in bounded memory. No I/O."""

from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pd_proxy.scheduling.hashing import BLOCK_ENDS, whole_blocks
from pd_proxy.scheduling.holders import Holders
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


class Stretch(NamedTuple):
    """A branch, as another index can take it over."""

    start: int
    hashes: Sequence[int]
    size: int
    tokens_per_byte: float


class _Branch:
    """The end of one prompt: those of its blocks that no later prompt has used."""

    __slots__ = ("entries", "hashes", "size", "start", "tokens", "tokens_per_byte")

    def __init__(self, start: int, hashes: Sequence[int], size: int, tokens_per_byte: float):
        self.start = start  # the position in the prompt of the first of `hashes`
        self.hashes = array("Q", hashes)
        self.size = size  # of the whole prompt, which ends inside a further block
        self.tokens_per_byte = tokens_per_byte
        self.tokens = (_OFFSETS[start + len(hashes)] - _OFFSETS[start]) * tokens_per_byte
        self.entries = 1 + len(hashes) // _HASHES_IN_AN_ENTRY

    def shared_blocks(self, hashes: Sequence[int]) -> int:
        """Count how many of its own blocks the prompt has."""
        own, start = self.hashes, self.start
        most = min(len(own), len(hashes) - start)
        if own[most - 1] == hashes[start + most - 1]:
            return most
        # This is `bisect`, without the cost of a call for each step.
        least, most = 1, most - 1
        while least < most:
            middle = (least + most) // 2
            if own[middle] == hashes[start + middle]:
                least = middle + 1
            else:
                most = middle
        return least


class PrefixCache:
    """One rank's cache. As in vLLM, the end of the least recently used prompt goes first."""

    def __init__(self) -> None:
        self.tokens, self.entries = 0.0, 0
        self.has_continued = False  # whether the latest prompt began with all of an earlier one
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
        if not (hashes := demand.hashes):
            return
        at, self._last_asked, self.has_continued = 0, None, False
        while at < len(hashes) and (branch := self._by_first_hash.get(hashes[at])) is not None:
            at += (shared := branch.shared_blocks(hashes))
            self.has_continued = shared == len(branch.hashes)
            self._trim(branch, shared, len(branch.hashes))
        self.put_last(_Branch(0, hashes, demand.size, demand.tokens / demand.size))
        while (self.tokens > capacity or self.entries > most_entries) and self._last_used:
            oldest, blocks = next(iter(self._last_used)), 0
            kept = oldest.tokens - (self.tokens - capacity)
            if kept > 0 and self.entries <= most_entries:
                end = _OFFSETS[oldest.start] + kept / oldest.tokens_per_byte
                blocks = min(whole_blocks(int(end)) - oldest.start, len(oldest.hashes) - 1)
            self._trim(oldest, 0, blocks)

    def put_last(self, branch: _Branch) -> None:
        self._last_used[branch] = None
        self._by_first_hash[branch.hashes[0]] = branch
        self.tokens += branch.tokens
        self.entries += branch.entries

    def stretches(self) -> Iterator[Stretch]:
        """The most recently used come first, so each comes after those with its prompt's start."""
        for one in reversed(self._last_used):
            yield Stretch(one.start, one.hashes, one.size, one.tokens_per_byte)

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
        self.tokens -= branch.tokens
        self.entries -= branch.entries
        del self._by_first_hash[branch.hashes[0]]
        if start >= stop:
            del self._last_used[branch]
            return
        size = _OFFSETS[branch.start + stop] - _OFFSETS[branch.start + start]
        branch.start, branch.hashes = branch.start + start, branch.hashes[start:stop]
        branch.tokens = size * branch.tokens_per_byte
        branch.entries = 1 + (stop - start) // _HASHES_IN_AN_ENTRY
        self._by_first_hash[branch.hashes[0]] = branch
        self.tokens += branch.tokens
        self.entries += branch.entries


class Added(NamedTuple):
    """A prompt that we have sent to a rank ourselves."""

    rank: RankLoad
    demand: Demand
    work: int  # the tokens that it counts towards the rank's past work
    was_evicted: bool  # the rank seems to have lost what we thought it had
    has_continued: bool  # the rank had the turn before it


class PrefixIndex:
    """The caches of one pool's ranks. A rank's cache is dropped when its real one is emptied."""

    def __init__(self) -> None:
        self._caches: WeakKeyDictionary[CacheEpoch, PrefixCache] = WeakKeyDictionary()
        self._holders = Holders()
        self._most_entries = self._most_blocks = 0
        self._listener: Callable[[Added], None] | None = None

    def set_listener(self, listener: Callable[[Added], None]) -> None:
        self._listener = listener

    def announce(
        self, rank: RankLoad, demand: Demand, work: int = 0, was_evicted: bool = False
    ) -> None:
        """We have just added a prompt of our own, which other workers should add too."""
        if self._listener and demand.hashes:
            has_continued = self._caches[rank.cache_epoch].has_continued
            self._listener(Added(rank, demand, work, was_evicted, has_continued))

    def uncached_tokens(self, rank: RankLoad, demand: Demand) -> float:
        cache = self._caches.get(rank.cache_epoch)
        return demand.tokens - (cache.cached_tokens(demand) if cache else 0)

    def holders(self, endpoints: Sequence[EndpointLoad[R]], demand: Demand) -> list[R]:
        """Return those of the endpoints' choices that are likeliest to have the prompt's start."""
        ranks = self._holders.likely(demand.hashes)
        return [r for r in ranks if r in r.endpoint_load.choices and r.endpoint_load in endpoints]

    def last_sent(self, demand: Demand) -> tuple[RankLoad | None, float]:
        """Return the rank that was last sent the prompt's start, and how many tokens that was."""
        ranks, blocks = self._holders.latest(demand.hashes)
        if not (ranks and ranks[0].cache_epoch in self._caches):
            return None, 0
        return ranks[0], demand.tokens * _OFFSETS[blocks] / demand.size

    def add(self, rank: RankLoad, demand: Demand, usable_share: float = 1) -> None:
        """`usable_share` is how much of the rank's cache our prompts can count on."""
        cache = self._caches.get(rank.cache_epoch) or self._new_cache(rank)
        size = _USUAL_CACHE_TOKENS if rank.cache_tokens is None else rank.cache_tokens
        cache.add(demand, usable_share * size, self._most_entries)
        self._holders.add(rank, demand, self._most_blocks)

    def stretches(self, rank: RankLoad) -> Iterator[Stretch]:
        cache = self._caches.get(rank.cache_epoch)
        return cache.stretches() if cache else iter(())

    def take_over(self, rank: RankLoad, stretches: Sequence[Stretch]) -> None:
        """Replace the rank's cache with the first so many `stretches` of another index."""
        cache = self._new_cache(rank)
        for one in reversed(stretches):
            cache.put_last(_Branch(*one))
        self._holders.take_over(rank, [one.hashes for one in stretches], self._most_blocks)

    def _new_cache(self, rank: RankLoad) -> PrefixCache:
        if not self._caches:  # every one was emptied, as by new weights
            self._holders = Holders()
        cache = self._caches[rank.cache_epoch] = PrefixCache()
        ranks = len(self._caches)
        self._most_entries = _CACHE_ENTRIES.for_each_of(ranks)
        self._most_blocks = ranks * _INDEXED_BLOCKS.for_each_of(ranks)
        return cache
