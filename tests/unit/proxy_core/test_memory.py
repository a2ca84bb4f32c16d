"""A process frees the garbage that its collector's thresholds would leave for days."""

import gc
import weakref

from proxy_core.server.memory import collect_old_garbage
from proxy_core.tasks import running
from tests.support.waiting import until


class Member:
    def __init__(self):
        self.ranks = [self]


async def test_a_cycle_that_lived_long_is_freed_though_nothing_else_is_allocated():
    member = Member()
    alive = weakref.ref(member)
    gc.collect()  # which makes it old
    del member
    gc.collect(1)
    assert alive()

    async with running(collect_old_garbage(least_wait=0.01)):
        await until(lambda: alive() is None)
