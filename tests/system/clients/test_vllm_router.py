"""A real vllm-router as the front door, with DP proxies as its decoders."""

import asyncio
import shutil

import pytest

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port
from tests.support.cluster import stat
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT, COMPLETIONS, Client
from tests.support.waiting import settled, until

ROUTER = shutil.which("vllm-router")
RANKS = 3

pytestmark = pytest.mark.skipif(
    not ROUTER, reason="vllm-router is not on PATH: see docs/clients.md"
)


@pytest.fixture
async def start_router(rig):
    async with LocalCluster() as processes:

        async def start(nodes):
            prefiller, port = await rig.sim("prefill"), free_port()
            command = [
                *(ROUTER, "--host", LOOPBACK, "--port", port, "--policy", "round_robin"),
                *("--prometheus-host", LOOPBACK, "--prometheus-port", free_port()),
                *("--vllm-pd-disaggregation", "--prefill", prefiller.client.url),
                *(f"--decode={node.url}" for node in nodes),
            ]
            # Its HTTP client would otherwise obey the environment's proxy.
            direct = {"NO_PROXY": LOOPBACK, "no_proxy": LOOPBACK}
            await processes.wait_until(processes.start("vllm-router", command, port, env=direct))
            return Client(rig.http, port)

        yield start


def ranks_of(nodes):
    return [rank for node in nodes for rank in node.ranks]


async def ask(router, path, text, limit, stream=False):
    answer = await router.post(question(path, text, limit, stream), path)
    assert answer.texts == [right_answer(path, text, limit)]
    return answer


async def ask_a_mix(router):
    """Returns the number of prompt tokens."""
    answers = await asyncio.gather(
        *(
            ask(router, (COMPLETIONS, CHAT)[n // 2 % 2], f"prompt {n}", 2 + 3 * n, n % 3 == 0)
            for n in range(16)
        )
    )
    return sum(answer.usage["prompt_tokens"] for answer in answers)


@pytest.mark.parametrize("mode", ["token", "hold"])
async def test_each_nodes_ranks_step_together(rig, start_router, mode):
    nodes = [await rig.node(RANKS, "--idle-mode", mode) for _ in range(2)]
    router, ranks = await start_router(nodes), ranks_of(nodes)

    lone = await ask(router, COMPLETIONS, "lone", 20, stream=True)
    idle, busy = sorted(await settled(lambda: [stat(node.ranks, "steps") for node in nodes]))
    assert idle == [0] * RANKS
    assert busy == [busy[0]] * RANKS
    assert busy[0] >= 20

    prompt_tokens = lone.usage["prompt_tokens"] + await ask_a_mix(router)
    for steps in await settled(lambda: [stat(node.ranks, "steps") for node in nodes]):
        assert steps == [steps[0]] * RANKS
    # Level counts alone would also be those of a group in which some rank is left waiting.
    assert stat(ranks, "running") == [0] * len(ranks)
    assert all(stat(ranks, "requests"))
    # A decoder that prefills for itself gives the right text too.
    assert sum(stat(ranks, "prompt_tokens_pulled")) == prompt_tokens


async def test_a_group_across_nodes_steps_together(rig, start_router):
    # The PD proxy only introduces the nodes.
    pd = await rig.pd()
    nodes = await rig.group(2, RANKS, pd=pd)
    await pd.stop()
    router, ranks = await start_router(nodes), ranks_of(nodes)

    await ask(router, CHAT, "lone", 20)
    assert min(await settled(lambda: stat(ranks, "steps"))) >= 20
    await ask_a_mix(router)
    assert len(set(await settled(lambda: stat(ranks, "steps")))) == 1
    assert stat(ranks, "running") == [0] * len(ranks)


async def test_with_idle_mode_off_a_lone_request_hangs(rig, start_router):
    nodes = [await rig.node(RANKS, "--idle-mode", "off") for _ in range(2)]
    router, ranks = await start_router(nodes), ranks_of(nodes)
    lone = router.posting(question(COMPLETIONS, "lone", 3))
    await until(lambda: any(stat(ranks, "running")))
    assert await settled(lambda: (lone.done(), sum(stat(ranks, "steps")))) == (False, 0)
    lone.cancel()
