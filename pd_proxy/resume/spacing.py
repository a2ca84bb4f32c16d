"""Spacing out the work on streams that are cut together, as when their decoder dies.

Each costs CPU in proportion to its length. All in one turn of the event loop, they would stall
every other stream.
"""

import asyncio

from registry import clock

# These are several times the CPU that an attempt takes. Its reply repeats the prompt's ids, and an
# engine may start many replies in one step.
_SECONDS_PER_STREAM = 0.001
_SECONDS_PER_BYTE = 0.02e-6


class Spacing:
    """Gives one deployment's cut streams their turns, in the order in which they ask."""

    def __init__(self) -> None:
        # A pre-emption for a chat must not queue behind other streams' legs, so there are two.
        self._planning, self._sending = asyncio.Lock(), asyncio.Lock()
        self._next_attempt_at = 0.0

    async def before_planning(self) -> None:
        await _alone_in_a_turn_of_the_loop(self._planning)

    async def before_an_attempt(self, bytes_of_ids: int) -> None:
        now = clock.now()
        turn = max(now, self._next_attempt_at)
        self._next_attempt_at = turn + _SECONDS_PER_STREAM + _SECONDS_PER_BYTE * bytes_of_ids
        if turn > now:
            await asyncio.sleep(turn - now)

    async def before_a_leg(self) -> None:
        """Attempts that began apart come together again in a queue, or in a prefiller's step."""
        await _alone_in_a_turn_of_the_loop(self._sending)


async def _alone_in_a_turn_of_the_loop(lock: asyncio.Lock) -> None:
    async with lock:
        await asyncio.sleep(0)
