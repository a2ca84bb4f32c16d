"""What one worker has found out about an engine, kept so that its siblings need not ask too."""

import asyncio
from collections.abc import Hashable
from typing import NamedTuple

from registry import clock

# A request waits 3 s for a finding. If the worker that asks has died, it still has time to ask.
_PATIENCE = 2.0
_MOST_KEPT = 16384


class _Entry(NamedTuple):
    claimed_at: float
    result: asyncio.Future[object]


class Findings:
    """A finding is never None, which stands for a question that the engine did not answer."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}  # the oldest first

    async def claim(self, key: Hashable, since: float) -> tuple[object, float]:
        """Return what was found since then. With None, the caller is to ask, and then to `report`.

        The second value names the claim.
        """
        if (entry := self._entries.get(key)) and entry.claimed_at >= since:
            if not entry.result.done():
                await asyncio.wait(
                    [entry.result], timeout=entry.claimed_at + _PATIENCE - clock.now()
                )
            if entry.result.done() and entry.result.result() is not None:
                return entry.result.result(), entry.claimed_at
        self._entries.pop(key, None)
        entry = self._entries[key] = _Entry(clock.now(), asyncio.Future())
        if len(self._entries) > _MOST_KEPT:
            del self._entries[next(iter(self._entries))]
        return None, entry.claimed_at

    def report(self, key: Hashable, claimed_at: float, result: object) -> None:
        if (entry := self._entries.get(key)) and entry.claimed_at == claimed_at:
            entry.result.set_result(result)
