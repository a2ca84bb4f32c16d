"""Which prompt prefixes an engine has been sent lately, in bounded memory."""

import bisect
from collections.abc import Sequence

import xxhash

# Blocks grow with the offset, so that a long prompt takes few hashes and a short one is still seen
# finely. Text past the last block is never taken to be cached.
_BLOCK_ENDS = (*range(64, 2**12, 64), *range(2**12, 2**15, 256), *range(2**15, 2**21 + 1, 1024))
HASHED_BYTES = _BLOCK_ENDS[-1]
_BLOCKS = tuple(map(slice, (0, *_BLOCK_ENDS), _BLOCK_ENDS))
# Two generations of this many blocks are of the order of one decode rank's KV cache.
GENERATION = 2048


def block_hashes(scope: bytes, text: bytes) -> list[int]:
    """A hash of the scope and of the text up to the end of each whole block."""
    digest = xxhash.xxh3_64_intdigest
    chain = digest(scope)
    blocks = _BLOCKS[: bisect.bisect_right(_BLOCK_ENDS, len(text))]
    return [chain := digest(text[block], chain) for block in blocks]


class RecentPrefixes:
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
        """How much of a prompt's start has been seen."""
        # A generation that has a block has all those before it.
        young, old = self.young, self.old
        return bisect.bisect(hashes, False, key=lambda one: one not in young and one not in old)

    def shared_bytes(self, hashes: Sequence[int]) -> int:
        seen = self.shared_blocks(hashes)
        return _BLOCK_ENDS[seen - 1] if seen else 0
