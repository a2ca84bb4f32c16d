"""Wait for a condition, so that a test need not guess how long to sleep."""

import asyncio
import inspect

from tests.support.clock import now, skipping

_SHORTEST_DELAY, _LONGEST_DELAY = 0.005, 0.025
# The timers that repeat a look, retry or give up on a step run for a second at most.
WATCH = 1.5


async def until(condition, seconds=10, longest_delay=_LONGEST_DELAY):
    """Poll a function, plain or async, until it returns something true, and return that.

    The delays grow as the wait goes on, since polling takes CPU from what is being waited for.
    """
    started = now()
    while True:
        if result := await _value_of(condition):
            return result
        waited = now() - started
        assert waited < seconds, f"still false: {_source(condition)}"
        await asyncio.sleep(min(max(waited / 10, _SHORTEST_DELAY), longest_delay))


async def _value_of(function):
    result = function()
    return await result if inspect.isawaitable(result) else result


def _source(condition):
    return inspect.getsource(condition).strip() if inspect.isfunction(condition) else condition


async def settled(measure, seconds=WATCH):
    """Return the value of `measure` once it has not changed for so long, skipping idle time.

    Use it to show that nothing more happens.
    """
    async with skipping():
        value, since = await _value_of(measure), now()

        async def steady():
            nonlocal value, since
            if (latest := await _value_of(measure)) != value:
                value, since = latest, now()
            return now() - since >= seconds

        await until(steady, seconds + 30)
    return value


async def cancel(requests):
    for one in requests:
        one.cancel()
    await asyncio.wait(requests)
