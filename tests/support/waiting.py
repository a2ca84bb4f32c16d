"""Wait for a condition, so that a test need not guess how long to sleep."""

import asyncio
import inspect
import time

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.025


async def until(condition, seconds=10, longest_pause=_LONGEST_PAUSE):
    """Poll a function, plain or async, until it returns something true, and return that.

    The pauses grow as the wait goes on, since polling takes CPU from what is being waited for.
    """
    started = time.monotonic()
    while True:
        if result := await _value_of(condition):
            return result
        waited = time.monotonic() - started
        assert waited < seconds, f"still false: {_source(condition)}"
        await asyncio.sleep(min(max(waited / 10, _SHORTEST_PAUSE), longest_pause))


async def _value_of(function):
    result = function()
    return await result if inspect.isawaitable(result) else result


def _source(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition


async def settled(measure, samples=30):
    """Return the value of `measure` once it stops changing. Use it to show that nothing happens."""
    seen = []

    async def steady():
        seen.append(await _value_of(measure))
        return seen[-samples:] == [seen[-1]] * samples

    await until(steady, seconds=30, longest_pause=_SHORTEST_PAUSE)
    return seen[-1]
