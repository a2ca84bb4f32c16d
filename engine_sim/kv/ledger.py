"""The KV that a rank keeps, either under a lease for one reader or for look-up by content."""

import asyncio
import contextlib
from collections import Counter

from engine_sim import language

_STORED_PROMPTS = 2**16
_RENEWED_SHARE = 2 / 3
_STALL = 0.25


class Ledger:
    """Holds KV entries, each of which can be read only once and only until its lease expires."""

    def __init__(self, lease: float, stats: Counter[str]) -> None:
        self._lease = lease
        self._stats = stats
        self._entries: dict[str, tuple[asyncio.TimerHandle, float, language.Context]] = {}
        self._arrival = asyncio.Event()

    def hold(self, key: str, context: language.Context) -> None:
        self._keep(key, context, self._lease)
        self._arrival.set()
        self._arrival = asyncio.Event()

    async def take(self, key: str, wait: float | None = 0) -> language.Context | None:
        """Remove and return an entry. Wait up to `wait` seconds for it, or for ever if None."""
        await self.until_held(key, wait)
        if key not in self._entries:
            self._stats["kv_invalid_reads"] += 1
            return None
        return self.free(key)

    async def until_held(self, key: str, wait: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while key not in self._entries:
                    await self._arrival.wait()

    def free(self, key: str) -> language.Context | None:
        if key not in self._entries:
            return None
        timer, _, context = self._entries.pop(key)
        timer.cancel()
        return context

    def renew(self, key: str) -> None:
        if key in self._entries:
            _, expiry, context = self._entries[key]
            self._keep(key, context, max(expiry - _now(), self._lease * _RENEWED_SHARE))

    def held(self) -> int:
        return len(self._entries)

    def _keep(self, key: str, context: language.Context, seconds: float) -> None:
        self.free(key)
        timer = asyncio.get_running_loop().call_later(seconds, self._expire, key)
        self._entries[key] = timer, _now() + seconds, context

    def _expire(self, key: str) -> None:
        _, expiry, context = self._entries[key]
        # A timer this late means that the process was suspended. Like vLLM, handle the reads and
        # renewals that arrived in the meantime before freeing anything.
        if _now() - expiry > _STALL:
            self._keep(key, context, _STALL)
        else:
            del self._entries[key]
            self._stats["kv_expired"] += 1


class Recent:
    """A set of contexts that drops the oldest when it is full."""

    def __init__(self) -> None:
        self._contexts: dict[language.Context, None] = {}

    def __contains__(self, context: language.Context) -> bool:
        return context in self._contexts

    def add(self, context: language.Context) -> None:
        self._contexts[context] = None
        if len(self._contexts) > _STORED_PROMPTS:
            del self._contexts[next(iter(self._contexts))]


def _now() -> float:
    return asyncio.get_running_loop().time()
