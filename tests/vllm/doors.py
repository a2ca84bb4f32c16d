"""One front door, or two that act as one."""

import contextlib

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.doors import running_store

with_one_and_two_doors = pytest.mark.parametrize(
    "door_count", [1, 2], ids=["one_door", "two_doors"]
)


@contextlib.asynccontextmanager
async def cluster_for(door_count):
    """Yield a cluster, and the flags that join its doors. The last two give the cluster key."""
    async with contextlib.AsyncExitStack() as stack:
        flags = (await stack.enter_async_context(running_store())).flags if door_count > 1 else ()
        yield await stack.enter_async_context(LocalCluster()), flags
