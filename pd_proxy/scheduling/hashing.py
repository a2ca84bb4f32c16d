"""Hashing a prompt in blocks, so that prompts with the same start have the same first hashes."""

import bisect
from collections.abc import Sequence

import xxhash

from proxy_core.api.prompt import Prompt
from proxy_core.scheduling.policy import Demand

# Blocks grow with the offset, so that a long prompt takes few hashes and a short one is still seen
# finely.
BLOCK_ENDS = (
    *range(64, 2**10, 64),
    *range(2**10, 2**12, 128),
    *range(2**12, 2**15, 512),
    *range(2**15, 2**19, 2048),
    *range(2**19, 2**23, 4096),
    *range(2**23, 2**25 + 1, 2**14),
)
_BLOCKS = tuple(map(slice, (0, *BLOCK_ENDS), BLOCK_ENDS))


def whole_blocks(size: int) -> int:
    return bisect.bisect_right(BLOCK_ENDS, size)


def block_hashes(scope: bytes, text: bytes, blocks: Sequence[slice] | None = None) -> list[int]:
    """For each block, hash the scope and the text up to that block's end."""
    digest = xxhash.xxh3_64_intdigest
    chain, view = digest(scope), memoryview(text)
    blocks = _BLOCKS[: whole_blocks(len(text))] if blocks is None else blocks
    return [chain := digest(view[block], chain) for block in blocks]


def hashed_demand(prompt: Prompt, tokens: int) -> Demand:
    text, size = prompt.text(BLOCK_ENDS[-1])
    return Demand(tokens, block_hashes(prompt.scope, text), size)
