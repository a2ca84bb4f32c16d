"""Real vLLM engines behind both proxies. Opt-in: see docs/testing.md."""

import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.rig import Client
from tests.vllm.engines import START_SECONDS, start_engine


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def single():
    """A plain engine, whose answers are the right ones."""
    async with LocalCluster() as cluster:
        engine = start_engine(cluster, "single")
        await cluster.wait_until(engine, seconds=START_SECONDS)
        yield Client(cluster.http, engine.port)
