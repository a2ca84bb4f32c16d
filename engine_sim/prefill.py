"""Getting one prompt's KV on a rank: from the prefix cache, from a prefiller, or by computing."""

import asyncio
from collections import Counter

from engine_sim.api.validation import Job
from engine_sim.kv.prefix_cache import SOMEONE_ELSES_KV, Block, PrefixCache
from engine_sim.language import BLOCK_TOKENS, Context, block_contexts, context_of


class Prefill:
    """One prompt on one rank. All the samples of the prompt share it."""

    def __init__(
        self, job: Job, prompt: list[int], cache: PrefixCache, stats: Counter[str]
    ) -> None:
        self.prompt = prompt
        self._job, self._cache, self._stats = job, cache, stats
        self._blocks: list[Block] = []
        self._right: Context = 0
        self._done: int | None = None  # the tokens that have KV, once the cache has been asked
        self._hit_wrong_kv = False

    @property
    def is_done(self) -> bool:
        return self._done == len(self.prompt)

    async def hash_blocks(self) -> None:
        """A long prompt takes longer to hash than a step lasts, so others run in between."""
        salt = self._job.adapter_key + self._job.cache_salt
        for contexts in block_contexts(self.prompt):
            if self._blocks:
                await asyncio.sleep(0)
            self._blocks += [(salt, context) for context in contexts]
        # The last token is never served from the cache, because its logits are needed.
        del self._blocks[-1:]
        self._right = context_of(self.prompt, self._job.weights_version)

    def receive(self, loaded: Context) -> int:
        """Take a prefiller's KV. Return the number of tokens that had to be moved."""
        cached = self._look_up()
        self._fill(cached, len(self.prompt), self.context(loaded))
        self._stats["external_kv_transfer"] += len(self.prompt)
        # vLLM reports the tokens whose KV came from a prefiller as cached.
        self._job.cached_tokens += len(self.prompt) - 1
        return len(self.prompt) - cached

    def compute(self, most: int) -> int:
        """Compute the next chunk, of up to `most` tokens, and return its size."""
        if self.is_done:
            return 0
        if (done := self._done) is None:
            done = self._look_up()
            self._job.cached_tokens += done
        chunk = min(most, len(self.prompt) - done)
        self._fill(done, done + chunk, self.context(None))
        self._stats["local_compute"] += chunk
        self._job.computed_tokens += chunk
        return chunk

    def context(self, loaded: Context | None) -> Context:
        """Return the KV from which a sample starts, given any that it got from a prefiller."""
        if self._hit_wrong_kv:
            return SOMEONE_ELSES_KV
        return self._right if loaded is None else loaded

    def _look_up(self) -> int:
        hits, self._hit_wrong_kv = self._cache.look_up(self._blocks)
        return hits * BLOCK_TOKENS

    def _fill(self, start: int, end: int, context: Context) -> None:
        self._done = end
        blocks = self._blocks[: end // BLOCK_TOKENS]
        self._cache.add(blocks[start // BLOCK_TOKENS :], is_wrong=context != self._right)
        self._cache.note_use(blocks)
