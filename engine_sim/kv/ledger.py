"""The KV that one rank has: held for a peer, or cached for itself."""

import asyncio
import contextlib
import time
from collections import Counter

from engine_sim import language

_BLOCK_TOKENS = 16
_CACHED_BLOCKS = 2**16


class Ledger:
    """An entry can be read once, within its lease."""

    def __init__(self, lease: float, stats: Counter[str]) -> None:
        self._lease = lease
        self._stats = stats
        self._entries: dict[str, tuple[float, language.Context]] = {}
        self._arrival = asyncio.Event()

    def hold(self, key: str, context: language.Context) -> None:
        self._expire()
        self._entries[key] = time.monotonic() + self._lease, context
        self._arrival.set()
        self._arrival = asyncio.Event()

    async def take(self, key: str, wait: float | None = 0) -> language.Context | None:
        """`wait` is how long to give the entry to arrive; None is for ever."""
        self._expire()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while key not in self._entries:
                    await self._arrival.wait()
        if key not in self._entries:
            self._stats["kv_invalid_reads"] += 1
            return None
        return self._entries.pop(key)[1]

    def held(self) -> int:
        self._expire()
        return len(self._entries)

    def _expire(self) -> None:
        now = time.monotonic()
        for key in [key for key, (expiry, _) in self._entries.items() if expiry <= now]:
            del self._entries[key]
            self._stats["kv_expired"] += 1


class Recent:
    """The newest so many contexts."""

    def __init__(self) -> None:
        self._contexts: dict[language.Context, None] = {}

    def __contains__(self, context: language.Context) -> bool:
        return context in self._contexts

    def add(self, context: language.Context) -> None:
        self._contexts[context] = None
        if len(self._contexts) > _CACHED_BLOCKS:
            del self._contexts[next(iter(self._contexts))]


class PrefixCache:
    def __init__(self) -> None:
        self._blocks = Recent()

    def admit(self, prompt: list[int]) -> int:
        """Cache the prompt's whole blocks. Returns how many of its tokens were cached already."""
        context, cached = 0, 0
        # The last token is always computed, for its logits.
        for end in range(_BLOCK_TOKENS, len(prompt), _BLOCK_TOKENS):
            context = language.absorb(prompt[end - _BLOCK_TOKENS : end], context)
            if context in self._blocks and cached == end - _BLOCK_TOKENS:
                cached = end
            self._blocks.add(context)
        return cached
