"""Both proxies in front of simulated prefillers and lockstep ranks."""

import asyncio
import random

import pytest

from tests.support.replies import right_text
from tests.support.rig import CHAT
from tests.support.waiting import until


@pytest.fixture(params=["nixl", "ascend-simple"])
async def cluster(request, rig):
    connector = request.param
    pd = await rig.pd("--connector", connector)
    pd.prefillers = [
        await rig.sim("prefill", connector=connector, pd_proxy=pd.register) for _ in range(2)
    ]
    sources = tuple(engine.address for engine in pd.prefillers)
    nodes = [await rig.node(3, pd=pd, connector=connector, kv_sources=sources) for _ in range(2)]
    pd.ranks = [rank for node in nodes for rank in node.ranks]
    await pd.until_members({member.address: "up" for member in pd.prefillers + nodes})
    return pd


def total(engines, name):
    return sum(engine.routes.snapshot()[name] for engine in engines)


async def test_every_client_gets_its_own_answer_from_transferred_kv(cluster):
    async def client(number):
        prompt, stream = f"prompt number {number}", number % 2 == 0
        body = {"max_tokens": 1 + number % 9, "stream": stream}
        if number % 3:
            answer = await cluster.post(body | {"prompt": prompt})
        else:
            messages = [{"role": "user", "content": prompt}]
            answer = await cluster.post(body | {"messages": messages}, CHAT)
            prompt = f"<user> {prompt}\n<assistant>"
        assert answer.texts == [right_text(prompt, body["max_tokens"])]

    await asyncio.gather(*map(client, range(60)))
    assert [rank.routes.snapshot()["requests"] for rank in cluster.ranks] == [10] * 6
    assert total(cluster.prefillers, "kv_held") == 0
    computed = total(cluster.prefillers, "prompt_tokens_computed")
    assert total(cluster.ranks, "prompt_tokens_pulled") >= computed > 0


async def test_lists_and_samples_get_the_right_answers(cluster):
    answer = await cluster.post({"prompt": ["Italy", "Spain"], "n": 2, "max_tokens": 8})
    assert answer.texts == [right_text(prompt, 8) for prompt in ("Italy", "Spain") for _ in "12"]
    assert total(cluster.prefillers, "kv_held") == 0


async def test_clients_that_leave_at_random_leave_nothing_behind(cluster, rig):
    rng = random.Random(2)

    async def impatient():
        posting = cluster.posting({"prompt": "a", "max_tokens": 9999, "stream": rng.random() < 0.5})
        await asyncio.wait([posting], timeout=rng.random() ** 3 / 10)
        posting.cancel()

    for _ in range(10):
        await asyncio.gather(*(impatient() for _ in range(10)))
    await rig.books_at_zero()
    await until(lambda: total(cluster.prefillers + cluster.ranks, "open") == 0)
    assert (await cluster.post({"prompt": "b", "max_tokens": 3})).texts == [right_text("b", 3)]
