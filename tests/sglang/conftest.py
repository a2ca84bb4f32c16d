"""Real SGLang engines behind both proxies. Opt-in: see docs/testing.md."""

import subprocess
from types import SimpleNamespace

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.sglang.engines import ADMIN_KEY, MODEL, OPERATORS_KEY, sglang_python, start_engines
from tests.support.rig import Client, bearer
from tests.support.waiting import until


class Operator(Client):
    """It has the admin key, unless it is given other headers."""

    async def ask(self, method, path, headers=None, **options):
        return await super().ask(method, path, headers=headers or bearer(OPERATORS_KEY), **options)


@pytest.fixture(scope="session")
def model(request):
    """One that has been taught to reason, and to call a tool."""
    folder = request.config.cache.mkdir("taught-model")
    if not (folder / "model.safetensors").exists():
        teach = request.config.rootpath / "tests" / "vllm" / "teach.py"
        subprocess.run([sglang_python(), teach, MODEL, folder], check=True)
    return folder


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def engines(model):
    """The plain engine's answers are the right ones."""
    async with LocalCluster() as cluster:
        plain, prefiller, decoder = await start_engines(
            cluster, model, "plain", "prefill", "decode"
        )
        yield SimpleNamespace(plain=plain, prefiller=prefiller, decoder=decoder)


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def second_decoder(model):
    async with LocalCluster() as cluster:
        yield (await start_engines(cluster, model, "decode"))[0]


@pytest_asyncio.fixture(loop_scope="session")
async def cluster():
    async with LocalCluster() as cluster:
        yield cluster


@pytest.fixture
def front_door(cluster):
    """Start one, and wait until so many members are up. It has a DP proxy for each of `nodes`."""

    async def start(*flags, prefill=(), decode=(), nodes=(), connector="sglang", members=None):
        flags += ("--connector", connector, "--engine-api-key", ADMIN_KEY, "--probe-timeout", 10)
        flags += tuple(f"--prefill={engine.address}" for engine in prefill)
        flags += tuple(f"--decode={engine.address}" for engine in decode)
        service = cluster.pd_proxy(*flags, "--admin-key", OPERATORS_KEY)
        await cluster.wait_until(service, "/live")
        pd = Operator(cluster.http, service.port)
        for engine in nodes:
            keys = "--engine-api-key", ADMIN_KEY, "--admin-key", OPERATORS_KEY
            cluster.dp_proxy(service, "--rank", engine.address, *keys)
        count = len([*prefill, *decode, *nodes]) if members is None else members

        async def are_up():
            return [one["state"] for one in (await pd.status())["members"]].count("up") == count

        await until(are_up, seconds=60)
        return pd

    return start
