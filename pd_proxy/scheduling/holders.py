"""Which ranks were last sent each block of a prompt. It saves asking every rank's cache. No I/O.

Only every sixteenth block of a prompt, a mark, is always listed. The others are listed near where
it parts from earlier prompts, and near its end. So a long prompt costs little to add or to move.

Entries are kept in two generations. One that has a block has all the marks before it, and all the
blocks since the last of those.
"""

import bisect
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from pd_proxy.scheduling.hashing import BLOCK_ENDS
from proxy_core.scheduling.load import RankLoad
from proxy_core.scheduling.policy import Demand

_MOST_HOLDERS = 6
_STRIDE = 16
# Most turns of a conversation add fewer blocks than this.
_USUALLY_NEW = 6


class Holders:
    def __init__(self) -> None:
        self._young: dict[int, tuple[Any, ...]] = {}
        self._old: dict[int, tuple[Any, ...]] = {}

    def latest(self, hashes: Sequence[int]) -> tuple[tuple[Any, ...], int]:
        """Return the holders of the longest start that has any, and that start's blocks."""
        young, old, known = self._young, self._old, len(hashes)
        for one in hashes[: -_USUALLY_NEW - 1 : -1]:
            if ranks := young.get(one) or old.get(one):
                return ranks, known
            known -= 1

        def is_unknown(one: int) -> bool:
            return one not in young and one not in old

        start = _STRIDE * bisect.bisect(
            hashes[_STRIDE - 1 : known : _STRIDE], False, key=is_unknown
        )
        known = bisect.bisect(hashes, False, start, min(known, start + _STRIDE), key=is_unknown)
        return (young.get(hashes[known - 1]) or old[hashes[known - 1]]) if known else (), known

    def likely(self, hashes: Sequence[int]) -> tuple[Any, ...]:
        """A prompt may fork from another that has moved since, which only the marks show."""
        ranks, known = self.latest(hashes)
        if known < _STRIDE:
            return ranks
        mark = hashes[known // _STRIDE * _STRIDE - 1]
        last = (self._young.get(mark) or self._old[mark])[0]
        return ranks if last in ranks else (*ranks, last)

    def add(self, rank: RankLoad, demand: Demand, most_blocks: int) -> None:
        """`most_blocks` is for one generation."""
        before, known = self.latest(hashes := demand.hashes)
        # Those that had most of the prompt stay on its list, so that a conversation can go back.
        if not known or BLOCK_ENDS[known - 1] <= demand.size / 2:
            ranks: tuple[Any, ...] = (rank,)
        else:
            ranks = before if before[0] is rank else _with_first(rank, before)
        young = self._with_room(most_blocks)
        if known and young.get(hashes[known - 1]) != ranks:
            known = (known - 1) // _STRIDE * _STRIDE
            young.update(zip(hashes[_STRIDE - 1 : known : _STRIDE], repeat(ranks)))
        # The first mark among the new blocks, and the last, are each the end of a stride.
        first, last = (known // _STRIDE + 1) * _STRIDE, len(hashes) // _STRIDE * _STRIDE
        if first < last:
            listed = *hashes[known:first], *hashes[first + _STRIDE - 1 : last : _STRIDE]
            young.update(zip(listed, repeat(ranks)))
            known = last
        for one in hashes[known:]:
            young[one] = ranks

    def take_over(self, rank: RankLoad, runs: Iterable[Sequence[int]], most_blocks: int) -> None:
        """List the rank for these blocks, among which are all those before each."""
        young, alone = self._with_room(most_blocks), (rank,)
        for hashes in runs:
            shared = {one: _with_first(rank, young[one]) for one in young.keys() & hashes}
            young.update(zip(hashes, repeat(alone)))
            young.update(shared)

    def _with_room(self, most_blocks: int) -> dict[int, tuple[Any, ...]]:
        if len(self._young) >= most_blocks:
            self._old, self._young = self._young, {}
        return self._young


def _with_first(rank: RankLoad, ranks: tuple[Any, ...]) -> tuple[Any, ...]:
    return (rank, *[one for one in ranks if one is not rank])[:_MOST_HOLDERS]
