"""Noticing that this process has not run for a while, so that no peer is blamed for the silence."""

import asyncio
import math

from registry import clock

_BEAT = 0.25
_SHORTEST_FREEZE = 1.0


class OwnFreezes:
    """Notices gaps in our own running: a stopped container, swapping, or a blocked event loop."""

    def __init__(self) -> None:
        self._ran_at = clock.now()
        self._woke_at = -math.inf

    def any_since(self, moment: float) -> bool:
        # After a freeze, other timers may fire before ours does.
        self._note_running()
        return self._woke_at > moment

    async def run(self) -> None:
        while True:
            self._note_running()
            await asyncio.sleep(_BEAT)

    def _note_running(self) -> None:
        now = clock.now()
        if now - self._ran_at > _SHORTEST_FREEZE:
            self._woke_at = now
        self._ran_at = now
