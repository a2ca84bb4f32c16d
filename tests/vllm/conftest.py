"""Real vLLM engines behind both proxies. Opt-in: see docs/testing.md."""

import subprocess
from types import SimpleNamespace

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.rig import Client
from tests.vllm.engines import MODEL, PARSER_FLAGS, START_SECONDS, nixl, start_engine, vllm_command


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def single():
    """A plain engine, whose answers are the right ones."""
    async with LocalCluster() as cluster:
        engine = start_engine(cluster, "single")
        await cluster.wait_until(engine, seconds=START_SECONDS)
        yield Client(cluster.http, engine.port)


@pytest.fixture(scope="session")
def model(request):
    """One that has been taught to reason, and to call a tool."""
    folder = request.config.cache.mkdir("taught-model")
    if not (folder / "model.safetensors").exists():
        python = vllm_command().with_name("python")
        teach = request.config.rootpath / "tests" / "vllm" / "teach.py"
        subprocess.run([python, teach, MODEL, folder], check=True)
    return folder


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def engines(model):
    async with LocalCluster() as cluster:
        prefiller, decoder = (
            start_engine(cluster, role, nixl(role), PARSER_FLAGS, model=model)
            for role in ("kv_producer", "kv_consumer")
        )
        for engine in (prefiller, decoder):
            await cluster.wait_until(engine, seconds=START_SECONDS)
        yield SimpleNamespace(prefiller=prefiller, decoder=decoder)
