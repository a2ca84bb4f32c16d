"""Noticing that this process has not run for a while, so that no peer is blamed for the silence."""

import asyncio
import math

from registry import clock

_BEAT = 0.25
_SHORTEST_FREEZE = 1.0


class OwnFreezes:
    """Notices gaps in our own running: a stopped container, swapping, or a blocked event loop."""

    def __init__(self) -> None:
        self._ran_at, self._woke_at = math.inf, -math.inf

    def woke_at(self, now: float) -> float:
        """Return when the latest freeze ended. Ask this often, or else keep `run` running."""
        if now > self._ran_at + _SHORTEST_FREEZE:
            self._woke_at = now
        self._ran_at = now if self._ran_at == math.inf else max(now, self._ran_at)
        return self._woke_at

    def any_since(self, moment: float) -> bool:
        # After a freeze, other timers may fire before ours does.
        return self.woke_at(clock.now()) > moment

    async def run(self) -> None:
        while True:
            self.woke_at(clock.now())
            await asyncio.sleep(_BEAT)
