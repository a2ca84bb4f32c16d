"""A decoder that is given the prefiller's token ids replies as one that tokenizes for itself."""

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, Client
from tests.vllm.engines import START_SECONDS, RealCluster, nixl, start_engine, story

pytestmark = pytest.mark.asyncio(loop_scope="session")

# The decoder cannot render any chat, so each chat that it answers shows that it has used the ids.
NO_TEMPLATE = ("--chat-template", "{{ raise_exception('the decoder has rendered the chat') }}")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def real(single):
    async with LocalCluster() as cluster:
        prefiller = start_engine(cluster, "prefiller", nixl("kv_producer"))
        decoder = start_engine(cluster, "decoder", nixl("kv_consumer"), NO_TEMPLATE)
        members = ("--prefill", prefiller.address, "--decode", decoder.address)
        pd = cluster.pd_proxy(*members, "--tokenize-once-from", 500)
        await cluster.wait_until(pd, seconds=START_SECONDS)
        door, *engines = (Client(cluster.http, one.port) for one in (pd, prefiller, decoder))
        yield RealCluster(door, single, engines[0], engines[1:])


def long_story(hero):
    """About 1,000 tokens, some of which are parts of a character."""
    return " Naïve 天气 🙂 ".join(story(f"{hero} {number}") for number in range(3))


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stream": True, "stream_options": {"include_usage": True}},
        {"stop": [" the", "."], "temperature": 0.8, "seed": 1, "repetition_penalty": 1.3},
        {"structured_outputs": {"choice": ["many", "few"]}},
    ],
    ids=["plain", "stream", "sampled", "structured"],
)
async def test_the_reply_equals_a_single_engines(real, path, fields):
    body = question(path, long_story(f"{len(path)}{len(str(fields))}"), 24, model="smol") | fields
    await real.check_hand_off(body, path)


async def test_a_short_chat_is_left_to_the_decoder(real):
    answer = await real.front_door.post(question(CHAT, "Hello", model="smol"), CHAT)
    assert b"the decoder has rendered the chat" in answer.body


async def test_a_limit_beyond_the_context_is_still_refused(real):
    body = question(CHAT, long_story("weaver"), 3000, model="smol")
    for engine in (real.single, real.front_door):
        answer = await engine.post(body, CHAT)
        assert (answer.status, answer.json["error"]["param"]) == (400, "max_tokens")
