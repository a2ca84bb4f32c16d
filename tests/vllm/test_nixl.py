import re

import pytest

from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import until

pytestmark = pytest.mark.asyncio(loop_scope="session")

GREEDY = {"model": "smol", "max_tokens": 24, "temperature": 0}


def story(hero):
    """Several KV blocks long, and different for each test, so that no cache has it."""
    return " ".join(f"On day {day} the {hero} sold {day * 7 % 13} apples." for day in range(25))


async def metric(engines, name, label=""):
    pattern = rf"^vllm:{name}{{[^}}]*{label}[^}}]*}} (\S+)"
    pages = [(await engine.get("/metrics")).body.decode() for engine in engines]
    values = [float(value) for page in pages for value in re.findall(pattern, page, re.M)]
    assert values, f"no such metric: {name}"
    return sum(values)


async def prompt_tokens(real):
    """How many prompt tokens the decoders have pulled, and how many they have computed."""
    return [
        await metric(real.decoders, "prompt_tokens_by_source_total", f'source="{source}"')
        for source in ("external_kv_transfer", "local_compute")
    ]


@pytest.mark.parametrize(
    ("path", "stream", "hero"),
    [
        (COMPLETIONS, False, "baker"),
        (COMPLETIONS, True, "sailor"),
        (CHAT, False, "farmer"),
        (CHAT, True, "queen"),
    ],
)
async def test_output_equals_a_single_engines_and_kv_moves(real, path, stream, hero):
    text = f"The {hero}. {story(hero)} In summary,"
    prompt = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    expected = await real.single.post(GREEDY | prompt, path)
    pulled, computed = await prompt_tokens(real)
    answer = await real.front_door.post(GREEDY | prompt | streaming, path)
    assert answer.texts == expected.texts
    length = expected.json["usage"]["prompt_tokens"]
    assert await prompt_tokens(real) == [pulled + length, computed]


async def test_each_prompt_of_a_list_gets_its_own_answer(real):
    body = GREEDY | {"prompt": ["The capital of Italy is", "The capital of Spain is"]}
    texts = (await real.front_door.post(body)).texts
    assert texts == (await real.single.post(body)).texts
    assert texts[0] != texts[1]


async def test_several_samples_come_back(real):
    body = GREEDY | {"prompt": "The capital of Peru is", "n": 2, "temperature": 1, "seed": 7}
    assert (await real.front_door.post(body)).texts == (await real.single.post(body)).texts


async def test_limits_that_would_break_a_prefill_leg(real):
    messages = [{"role": "user", "content": "Name three rivers."}]
    body = GREEDY | {"messages": messages, "max_completion_tokens": 12, "min_tokens": 8}
    answer = await real.front_door.post(body, CHAT)
    assert answer.texts == (await real.single.post(body, CHAT)).texts


@pytest.mark.parametrize(
    "mistake", [{"model": "nope"}, {"max_tokens": 5000}, {"max_tokens": 5000, "stream": True}]
)
async def test_refusals_are_the_engines_own(real, mistake):
    body = GREEDY | {"prompt": "Hello"} | mistake
    answer, expected = await real.front_door.post(body), await real.single.post(body)
    assert (answer.status, answer.body) == (expected.status, expected.body)
    assert answer.status in (400, 404)


async def test_a_client_that_leaves_stops_the_engine(real):
    async def running():
        return await metric(real.decoders, "num_requests_running")

    async def stopped():
        return not await running()

    body = GREEDY | {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
    posting = real.front_door.posting(body)
    await until(running, seconds=30)
    posting.cancel()
    await until(stopped)


async def test_models_are_listed(real):
    assert [model["id"] for model in (await real.front_door.get("/v1/models")).json["data"]] == [
        "smol"
    ]


async def test_no_kv_was_read_late_or_twice(real):
    assert await metric([real.prefiller], "nixl_num_notifications_after_expiry_total") == 0
    assert await metric(real.decoders, "nixl_num_failed_transfers_total") == 0
