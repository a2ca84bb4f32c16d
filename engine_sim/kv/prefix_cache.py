"""A rank's prefix cache."""

from collections import OrderedDict
from collections.abc import Sequence

from engine_sim.language import Context, absorb, tokenize

SOMEONE_ELSES_KV = absorb(tokenize("another client's prompt"))

_BLOCK_TOKENS = 16
_USUAL_TOKENS = 2**20


class PrefixCache:
    """Remembers which prompt blocks are cached, and whether the KV cached for each is wrong.

    Like vLLM, it stores KV under the prompt's blocks without checking it. Wrong KV therefore also
    corrupts later requests that share those blocks.
    """

    def __init__(self, tokens: int) -> None:
        self._most_blocks = (tokens or _USUAL_TOKENS) // _BLOCK_TOKENS
        # The least recently used come first.
        self._is_wrong: OrderedDict[tuple[str, Context], bool] = OrderedDict()

    def clear(self) -> None:
        self._is_wrong.clear()

    def outdate(self) -> None:
        """Note that the weights have changed, so that all that is cached is wrong."""
        self._is_wrong = OrderedDict.fromkeys(self._is_wrong, True)

    def admit(
        self, prompt: list[int], salt: str, weights_version: int, loaded: Sequence[Context | None]
    ) -> tuple[int, list[Context]]:
        """Cache the prompt's full blocks. `loaded` has each sample's KV from a prefiller, or None.

        Return the number of tokens that were already cached, and the KV that each sample starts
        generating from.
        """
        context, blocks = 0, []
        # The last token is never served from the cache, because its logits are needed.
        for end in range(_BLOCK_TOKENS, len(prompt), _BLOCK_TOKENS):
            context = absorb(prompt[end - _BLOCK_TOKENS : end], context)
            blocks.append((salt, context))
        right = absorb(prompt[len(blocks) * _BLOCK_TOKENS :], context)
        if weights_version:
            right = absorb(prompt, weights_version)
        hits = next((n for n, one in enumerate(blocks) if one not in self._is_wrong), len(blocks))
        if any(self._is_wrong[block] for block in blocks[:hits]):
            contexts = [SOMEONE_ELSES_KV] * len(loaded)
        else:
            contexts = [right if one is None else one for one in loaded]
        for block in blocks[hits:]:
            self._is_wrong[block] = contexts[0] != right
        # As in vLLM, a prompt's last block is the first to go.
        for block in reversed(blocks):
            self._is_wrong.move_to_end(block)
        while len(self._is_wrong) > self._most_blocks:
            self._is_wrong.popitem(last=False)
        return hits * _BLOCK_TOKENS, contexts
