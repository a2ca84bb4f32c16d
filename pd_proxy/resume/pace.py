"""Spacing out the work on streams that are cut together, as when their decoder dies.

Each costs CPU in proportion to its length. All in one turn of the event loop, they would stall
every other stream.
"""

import asyncio

from registry import clock

# These are several times the CPU that a new leg takes. Its reply repeats the prompt's ids, and an
# engine may start many replies in one step.
_SECONDS_PER_LEG = 0.001
_SECONDS_PER_BYTE_OF_IDS = 0.02e-6


class Pace:
    """Gives one deployment's cut streams their turns, in the order in which they ask."""

    def __init__(self) -> None:
        self._planning = asyncio.Lock()
        self._next_leg_at = 0.0

    async def before_planning(self) -> None:
        """Return to one caller in each turn of the loop. A chat may be waiting, so set no timer."""
        async with self._planning:
            await asyncio.sleep(0)

    async def before_sending(self, bytes_of_ids: int) -> None:
        now = clock.now()
        turn = max(now, self._next_leg_at)
        self._next_leg_at = turn + _SECONDS_PER_LEG + _SECONDS_PER_BYTE_OF_IDS * bytes_of_ids
        if turn > now:
            await asyncio.sleep(turn - now)
