"""Spacing out the resumes of streams that were cut together, as when their decoder dies.

Each costs CPU in proportion to its length. All in one turn of the event loop, they would stall
every other stream. The replies to their new legs, which repeat the prompt's ids, would too.
"""

import asyncio

from registry import clock

# These allow about five times the CPU that a resume takes.
_PER_STREAM = 0.001
_PER_BYTE_OF_PROMPT_IDS = 0.02e-6
_PER_EVENT = 5e-6


class Pace:
    """Gives cut streams their turns, in the order in which they ask."""

    def __init__(self) -> None:
        self._next_turn = 0.0

    async def take_turn(self, bytes_of_prompt_ids: int, events: int) -> None:
        now = clock.now()
        turn = max(now, self._next_turn)
        length = _PER_STREAM + _PER_BYTE_OF_PROMPT_IDS * bytes_of_prompt_ids + _PER_EVENT * events
        self._next_turn = turn + length
        if turn > now:
            await asyncio.sleep(turn - now)
