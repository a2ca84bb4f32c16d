"""A rank's prefix cache."""

from collections import OrderedDict
from itertools import takewhile

from engine_sim.language import BLOCK_TOKENS, Context, absorb, tokenize

SOMEONE_ELSES_KV = absorb(tokenize("another client's prompt"))

_USUAL_TOKENS = 2**20

Block = tuple[str, Context]  # a salt, and the context at the end of the block


class PrefixCache:
    """Remembers which prompt blocks are cached, and whether the KV cached for each is wrong.

    Like vLLM, it stores KV under the prompt's blocks without checking it. Wrong KV therefore also
    corrupts later requests that share those blocks.
    """

    def __init__(self, tokens: int, is_on: bool = True) -> None:
        self._most_blocks = (tokens or _USUAL_TOKENS) // BLOCK_TOKENS if is_on else 0
        # The least recently used come first.
        self._is_wrong: OrderedDict[Block, bool] = OrderedDict()

    def clear(self) -> None:
        self._is_wrong.clear()

    def outdate(self, adapter_key: str = "") -> None:
        """Note that the weights have changed, or one adapter's, so what they cached is wrong."""
        self.add([block for block in self._is_wrong if block[0].startswith(adapter_key)], True)

    def look_up(self, blocks: list[Block]) -> tuple[int, bool]:
        """Return how many of a prompt's first blocks are cached, and whether any is wrong."""
        hits = list(takewhile(self._is_wrong.__contains__, blocks))
        return len(hits), any(map(self._is_wrong.__getitem__, hits))

    def add(self, blocks: list[Block], is_wrong: bool) -> None:
        self._is_wrong.update(dict.fromkeys(blocks, is_wrong))

    def note_use(self, blocks: list[Block]) -> None:
        """Make these the most recently used, and drop what no longer fits."""
        # As in vLLM, a prompt's last block is the first to go.
        for block in filter(self._is_wrong.__contains__, reversed(blocks)):
            self._is_wrong.move_to_end(block)
        while len(self._is_wrong) > self._most_blocks:
            self._is_wrong.popitem(last=False)
