"""One data-parallel rank of a simulated engine: its steps, its cache and its connector."""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from engine_sim.api.validation import Job
from engine_sim.kv.base import Dialect, computed
from engine_sim.kv.ledger import PrefixCache
from engine_sim.language import Context
from engine_sim.scheduler import Scheduler, Sequence


@dataclass
class Rank:
    scheduler: Scheduler
    dialect: Dialect
    stats: Counter[str]
    cache: PrefixCache = field(default_factory=PrefixCache)

    async def tokens(self, job: Job, mishap: str) -> AsyncGenerator[tuple[int, int], None]:
        """Each choice's number and token, as they are made."""
        made: asyncio.Queue[tuple[int, int]] = asyncio.Queue()

        def on_token(choice: int, token: int) -> None:
            made.put_nowait((choice, token))

        sequences = [
            Sequence(
                context,
                len(job.prompts[choice // job.n]),
                job.max_tokens,
                functools.partial(on_token, choice),
            )
            for choice, context in enumerate(await self._contexts(job, mishap))
        ]
        try:
            for sequence in sequences:
                self.scheduler.add(sequence)
            for _ in range(len(sequences) * job.max_tokens):
                yield await made.get()
        finally:
            for sequence in sequences:
                self.scheduler.abort(sequence)

    async def _contexts(self, job: Job, mishap: str) -> list[Context]:
        loaded = await self.dialect.load(job, mishap) or [None] * job.sequences
        for prompt, context in zip(job.prompts, loaded[:: job.n], strict=True):
            cached = self.cache.admit(prompt)
            if context is None:
                self.stats["local_compute"] += len(prompt) - cached
            else:
                self.stats["external_kv_transfer"] += len(prompt)
                # vLLM counts what it was handed as cached.
                cached = len(prompt) - 1
            job.cached_tokens += cached
        if (passed_on := self.dialect.cached_tokens(job)) is not None:
            job.cached_tokens = passed_on
        if None not in loaded:
            return [context for context in loaded if context is not None]
        own = computed(job)
        return [own[i] if context is None else context for i, context in enumerate(loaded)]
