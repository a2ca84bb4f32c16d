import importlib

import pytest

from engine_sim.faults import Fault
from tests.support.replies import right_answer
from tests.support.rig import CHAT, COMPLETIONS, RESPONSES
from tests.system.clients.sdks import KEY, MODEL, PROMPT_TOKENS, TEXT, TURNS, TURNS_TOKENS, options

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="session")
def openai():
    """The SDK is slow to import, so only a worker that runs these tests imports it."""
    return importlib.import_module("openai")


def connect(openai, pd, key=KEY):
    return openai.AsyncOpenAI(**options(openai, f"{pd.url}/v1", key))


@pytest.fixture
async def client(openai, cluster):
    async with connect(openai, cluster.pd) as client:
        yield client


async def test_models(client):
    assert [model.id async for model in client.models.list()] == [MODEL]


# The SDK marks this route as deprecated. vLLM does not.
@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
async def test_completions(client, cluster):
    request = {"model": MODEL, "prompt": TEXT, "max_tokens": 6}
    reply = await client.completions.create(**request)
    *chunks, last = [one async for one in await client.completions.create(**request, **STREAMED)]
    streamed = "".join(chunk.choices[0].text for chunk in chunks)
    assert reply.choices[0].text == streamed == right_answer(COMPLETIONS, TEXT)
    assert reply.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (PROMPT_TOKENS, 6)
    assert cluster.decoded("prompt_tokens_pulled") == 2 * PROMPT_TOKENS


async def test_chat(client, cluster):
    request = {"model": MODEL, "messages": TURNS, "max_completion_tokens": 6}
    reply = await client.chat.completions.create(**request)
    stream = await client.chat.completions.create(**request, **STREAMED)
    *chunks, last = [chunk async for chunk in stream]
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert reply.choices[0].message.content == streamed == right_answer(CHAT, TEXT)
    assert chunks[0].choices[0].delta.role == "assistant"
    for usage in (reply.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (TURNS_TOKENS, 6)
    assert cluster.decoded("prompt_tokens_pulled") == 2 * TURNS_TOKENS


async def test_responses(client, cluster):
    request = {"model": MODEL, "input": TEXT, "max_output_tokens": 6}
    reply = await client.responses.create(**request)
    async with client.responses.stream(**request) as stream:
        deltas = [e.delta async for e in stream if e.type == "response.output_text.delta"]
        final = await stream.get_final_response()
    assert reply.output_text == final.output_text == right_answer(RESPONSES, TEXT)
    assert "".join(deltas) == final.output_text
    for usage in (reply.usage, final.usage):
        assert (usage.input_tokens, usage.output_tokens) == (TURNS_TOKENS, 6)
    assert cluster.decoded("prompt_tokens_pulled") == 2 * TURNS_TOKENS


async def test_a_resumed_chat_reads_as_one_stream(client, cluster):
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    stream = await client.chat.completions.create(
        model=MODEL, messages=TURNS, max_tokens=6, **STREAMED
    )
    *chunks, last = [chunk async for chunk in stream]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == right_answer(CHAT, TEXT)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (TURNS_TOKENS, 6)
    assert (await cluster.recovery())["resumes"] == 1


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_a_stream_that_cannot_be_resumed_raises(openai, client, cluster, path):
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3))
    if path == CHAT:
        create = client.chat.completions.create
        opening = create(model=MODEL, messages=TURNS, presence_penalty=1, stream=True)
    else:
        opening = client.responses.create(model=MODEL, input=TEXT, stream=True)
    stream = await opening
    with pytest.raises(openai.APIError) as raised:
        _ = [event async for event in stream]
    assert raised.value.body["code"] == 502


async def test_a_wrong_key(openai, cluster):
    async with connect(openai, cluster.pd, "another key") as client:
        with pytest.raises(openai.AuthenticationError, match="API key"):
            await client.chat.completions.create(model=MODEL, messages=TURNS)
        with pytest.raises(openai.AuthenticationError):
            await client.models.list()


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unknown_model(openai, client, stream):
    with pytest.raises(openai.NotFoundError, match="another-model") as raised:
        await client.chat.completions.create(model="another-model", messages=TURNS, stream=stream)
    assert raised.value.param == "model"


async def test_no_decoder(openai, no_decoder):
    async with connect(openai, no_decoder) as client:
        with pytest.raises(openai.InternalServerError, match="no decode") as raised:
            await client.chat.completions.create(model=MODEL, messages=TURNS)
    assert (raised.value.status_code, raised.value.type) == (503, "ServiceUnavailableError")
