"""The KV that a rank keeps, either under a lease for one reader or for look-up by content."""

import asyncio
import contextlib
from collections import Counter
from typing import NamedTuple

from engine_sim import language

_STORED_PROMPTS = 2**16
_RENEWED_SHARE = 2 / 3
_STALL = 0.25
_SHORTEST_SLEEP = 0.001


class _Entry(NamedTuple):
    timer: asyncio.TimerHandle
    expiry: float
    context: language.Context
    tag: str


class Ledger:
    """Holds KV entries, each of which can be read only once and only until its lease expires."""

    def __init__(self, lease: float, stats: Counter[str]) -> None:
        self._lease = lease
        self._stats = stats
        self._entries: dict[str, _Entry] = {}
        self.expired_by_tag: Counter[str] = Counter()
        self._arrival = asyncio.Event()
        # How often a decoder has said that it is done with KV that was no longer held.
        self.late_notices = 0
        self._unread_notices = 0

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def hold(self, key: str, context: language.Context, tag: str = "") -> None:
        self._keep(key, context, tag, self._lease)
        self._arrival.set()
        self._arrival = asyncio.Event()

    async def take(self, key: str, wait: float | None = 0) -> language.Context | None:
        """Remove and return an entry. Wait up to `wait` seconds for it, or for ever if None."""
        await self.until_held(key, wait)
        if key not in self._entries:
            self._stats["kv_invalid_reads"] += 1
        return self.be_notified(key)

    def be_notified(self, key: str) -> language.Context | None:
        """Free and return an entry that a decoder has read, or will never read."""
        if key not in self._entries:
            self._unread_notices += 1
            # vLLM reads notifications in its steps, and keeps stepping while it holds any KV.
            if self._entries:
                self.read_notices()
        return self.free(key)

    def read_notices(self) -> None:
        self.late_notices += self._unread_notices
        self._unread_notices = 0

    async def until_gone(self, key: str) -> None:
        while key in self._entries:
            await asyncio.sleep(max(self._entries[key].expiry - _now(), _SHORTEST_SLEEP))

    async def until_held(self, key: str, wait: float | None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                while key not in self._entries:
                    await self._arrival.wait()

    def free(self, key: str) -> language.Context | None:
        if key not in self._entries:
            return None
        entry = self._entries.pop(key)
        entry.timer.cancel()
        return entry.context

    def renew(self, key: str) -> None:
        if key in self._entries:
            _, expiry, context, tag = self._entries[key]
            self._keep(key, context, tag, max(expiry - _now(), self._lease * _RENEWED_SHARE))

    def held(self) -> int:
        return len(self._entries)

    def _keep(self, key: str, context: language.Context, tag: str, seconds: float) -> None:
        self.free(key)
        timer = asyncio.get_running_loop().call_later(seconds, self._expire, key)
        self._entries[key] = _Entry(timer, _now() + seconds, context, tag)

    def _expire(self, key: str) -> None:
        _, expiry, context, tag = self._entries[key]
        # A timer this late means that the process was suspended. Like vLLM, handle the reads and
        # renewals that arrived in the meantime before freeing anything.
        if _now() - expiry > _STALL:
            self._keep(key, context, tag, _STALL)
        else:
            del self._entries[key]
            self._stats["kv_expired"] += 1
            self.expired_by_tag[tag] += 1


class Store:
    """The KV of whole prompts, by their content. It drops the oldest when it is full.

    Its keys say nothing of the weights, so it keeps the KV of those that stored a prompt first.
    """

    def __init__(self) -> None:
        self._contexts: dict[str, language.Context] = {}

    def get(self, key: str) -> language.Context | None:
        return self._contexts.get(key)

    def add(self, key: str, context: language.Context) -> None:
        self._contexts.setdefault(key, context)
        if len(self._contexts) > _STORED_PROMPTS:
            del self._contexts[next(iter(self._contexts))]


def _now() -> float:
    return asyncio.get_running_loop().time()
