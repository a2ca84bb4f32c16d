import importlib

import pytest

from engine_sim.faults import Fault
from tests.support.replies import right_answer
from tests.support.rig import MESSAGES
from tests.system.clients.sdks import KEY, MODEL, TEXT, TURNS, TURNS_TOKENS, options

REQUEST = {"model": MODEL, "messages": TURNS, "max_tokens": 6}
ANSWER = right_answer(MESSAGES, TEXT)


@pytest.fixture(scope="session")
def anthropic():
    """The SDK is slow to import, so only a worker that runs these tests imports it."""
    return importlib.import_module("anthropic")


def connect(anthropic, pd, key=KEY):
    return anthropic.AsyncAnthropic(**options(anthropic, pd.url, key))


@pytest.fixture
async def client(anthropic, cluster):
    async with connect(anthropic, cluster.pd) as client:
        yield client


def check(message):
    assert [block.text for block in message.content] == [ANSWER]
    assert message.stop_reason == "max_tokens"
    # The decoder calls all but one token cached. The client must get the prefiller's count.
    usage = message.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (TURNS_TOKENS, 0)
    assert usage.output_tokens == 6


async def test_a_message(client, cluster):
    check(await client.messages.create(**REQUEST))
    assert cluster.decoded("prompt_tokens_pulled") == TURNS_TOKENS


async def test_a_stream_of_events(client):
    events = [event async for event in await client.messages.create(**REQUEST, stream=True)]
    assert (events[0].type, events[-1].type) == ("message_start", "message_stop")
    assert "".join(e.delta.text for e in events if e.type == "content_block_delta") == ANSWER


async def test_the_stream_helper(client):
    async with client.messages.stream(**REQUEST) as stream:
        assert "".join([text async for text in stream.text_stream]) == ANSWER
        check(await stream.get_final_message())


async def test_count_tokens(client):
    count = await client.messages.count_tokens(model=MODEL, messages=TURNS)
    assert count.input_tokens == TURNS_TOKENS


async def test_a_cut_stream_raises(anthropic, client, cluster):
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    async with client.messages.stream(**REQUEST) as stream:
        with pytest.raises(anthropic.APIStatusError) as raised:
            await stream.get_final_message()
    assert raised.value.body["error"]["type"] == "overloaded_error"


async def test_a_wrong_key(anthropic, cluster):
    async with connect(anthropic, cluster.pd, "another key") as client:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            await client.messages.create(**REQUEST)
    assert raised.value.body["error"]["type"] == "authentication_error"


async def test_an_unknown_model(anthropic, client):
    with pytest.raises(anthropic.NotFoundError, match="another-model") as raised:
        await client.messages.create(**REQUEST | {"model": "another-model"})
    assert raised.value.body["error"]["type"] == "not_found_error"


async def test_no_decoder(anthropic, no_decoder):
    async with connect(anthropic, no_decoder) as client:
        with pytest.raises(anthropic.InternalServerError, match="no decode") as raised:
            await client.messages.create(**REQUEST)
    assert raised.value.status_code == 503
    assert raised.value.body["error"]["type"] == "overloaded_error"
