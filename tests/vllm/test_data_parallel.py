"""One engine with two ranks behind its port, as a prefiller and then as a decoder."""

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, Client
from tests.vllm.engines import (
    START_SECONDS,
    RealCluster,
    join,
    metric,
    nixl,
    prompt_length,
    start_engine,
    story,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def engines():
    async with LocalCluster() as cluster:
        wide = start_engine(cluster, "wide", nixl("kv_both"), ["--data-parallel-size", 2])
        plain = start_engine(cluster, "plain", nixl("kv_both"))
        for engine in (wide, plain):
            await cluster.wait_until(engine, seconds=START_SECONDS)
        yield wide, plain


@pytest.mark.parametrize("role", ["prefill", "decode", "rank"])
async def test_both_ranks_are_used(single, engines, role):
    wide, plain = engines
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--decode" if role == "prefill" else "--prefill", plain.address)
        join(cluster, role, f"{wide.address},dp=2", cluster.dp_proxy(pd) if role == "rank" else pd)
        await cluster.wait_until(pd)
        front_door, both, one = (Client(cluster.http, s.port) for s in (pd, wide, plain))
        prefiller, decoder = (both, one) if role == "prefill" else (one, both)
        real = RealCluster(front_door, single, prefiller, [decoder])

        async def finished():
            return [await metric([both], "request_success_total", f'engine="{r}"') for r in (0, 1)]

        before, (pulled, computed) = await finished(), await real.prompt_tokens()
        for number in range(4):
            text = story(f"{role} {number}")
            body = question(CHAT, text, 8, stream=number < 2, model="smol")
            answer = await front_door.post(body, CHAT)
            assert answer.texts == (await single.post(body, CHAT)).texts
            pulled += prompt_length(answer)
        assert await finished() == [count + 2 for count in before]
        assert await real.prompt_tokens() == [pulled, computed]
