"""A real decoder is killed in the middle of its streams."""

import asyncio
import os
import signal

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, Client
from tests.support.waiting import until
from tests.vllm.engines import START_SECONDS, metric, nixl, start_engine, story

pytestmark = pytest.mark.asyncio(loop_scope="session")

TOKENS = 96
CHINESE = "你好，世界。今天天气很好。" * 6  # noqa: RUF001
CASES = [
    (COMPLETIONS, story("cook"), {}),
    (CHAT, story("clerk"), {}),
    (COMPLETIONS, story("judge"), {"repetition_penalty": 1.3, "min_tokens": 80}),
    # Most of these characters take several tokens, so the cuts are likely to fall inside one.
    (COMPLETIONS, CHINESE, {}),
    (COMPLETIONS, CHINESE + "你", {}),
]


# On SIGTERM vLLM ends its streams in good order, with the finish reason "abort".
@pytest.mark.parametrize("death", [signal.SIGKILL, signal.SIGTERM], ids=lambda death: death.name)
async def test_the_greedy_text_is_the_same(single, death):
    bodies = [
        (question(path, text, TOKENS, True, "smol") | {"ignore_eos": True} | extra, path)
        for path, text, extra in CASES
    ]
    async with LocalCluster() as cluster:
        prefiller = start_engine(cluster, "prefiller", nixl("kv_producer"))
        doomed, spare = (start_engine(cluster, "decoder", nixl("kv_consumer")) for _ in range(2))
        await cluster.wait_until(spare, seconds=START_SECONDS)
        # So that every stream begins on the doomed decoder.
        spare.process.send_signal(signal.SIGSTOP)
        pd = cluster.pd_proxy("--prefill", prefiller.address, "--decode", spare.address)
        cluster.dp_proxy(pd, "--rank", doomed.address)
        await cluster.wait_until(pd, seconds=START_SECONDS)
        front_door, first, second = (Client(cluster.http, s.port) for s in (pd, doomed, spare))
        expected = await asyncio.gather(*(single.post(*body) for body in bodies))

        postings = [front_door.posting(*body) for body in bodies]
        await front_door.until_status(lambda status: status["in_flight"] == len(bodies))
        spare.process.send_signal(signal.SIGCONT)
        await front_door.until_status(lambda s: [m["state"] for m in s["members"]] == ["up"] * 3)

        async def all_are_under_way():
            running = await metric([first], "num_requests_running")
            return running == len(bodies) and await metric([first], "generation_tokens_total") > 150

        await until(all_are_under_way, seconds=120)
        (os.killpg if death == signal.SIGKILL else os.kill)(doomed.process.pid, death)
        answers = await asyncio.gather(*postings)

        assert (await front_door.status())["recovery"]["resumes"] == len(bodies)
        for answer, right in zip(answers, expected, strict=True):
            assert answer.texts == right.texts
            counts = ("prompt_tokens", "completion_tokens", "total_tokens")
            assert [answer.usage[name] for name in counts] == [right.usage[name] for name in counts]
            assert len({event["id"] for event in answer.events[:-1]}) == 1
            assert b'token_ids":[' not in answer.body
        # It has computed only the three ids of the question of whether a chat takes ids.
        assert (
            await metric([second], "prompt_tokens_by_source_total", 'source="local_compute"') == 3
        )
