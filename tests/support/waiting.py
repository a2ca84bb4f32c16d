"""Wait for a condition, so that a test need not guess how long to sleep."""

import asyncio
import inspect
import time


async def until(condition, seconds=10):
    """Poll a function, plain or async, until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        if result := await _value_of(condition):
            return result
        assert time.monotonic() < deadline, f"still false: {_source(condition)}"
        await asyncio.sleep(0.005)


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

    await until(steady, seconds=30)
    return seen[-1]
