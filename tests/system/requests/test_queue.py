import asyncio

import pytest

from tests.support.mock_engine import decoded, prefilled

pytestmark = pytest.mark.usefixtures("skipping_clock")


@pytest.fixture
async def prefillers(rig):
    return [await rig.mock() for _ in range(2)]


@pytest.fixture
async def start(rig, prefillers):
    async def start(*flags):
        engines = [f"--prefill={prefiller.address}" for prefiller in prefillers]
        decoder = await rig.mock(decoded)
        pd = await rig.pd(*engines, "--decode", decoder.address, "--max-per-prefiller", 1, *flags)
        await pd.until_status(lambda status: {m["state"] for m in status["members"]} == {"up"})
        return pd

    return start


async def fill(pd, count, **fields):
    """Send requests one by one, so that their order is known."""
    postings, before = [], (await pd.status())["in_flight"]
    for number in range(count):
        postings.append(pd.posting({"prompt": str(number), **fields}))
        await pd.until_status(lambda status: status["in_flight"] == before + len(postings))
    return postings


async def test_no_prompt_waits_behind_a_long_one(start, prefillers):
    pd = await start()
    postings = await fill(pd, 5)
    assert (await pd.status())["waiting"]["prefiller"] == 3
    for _ in range(4):
        prefilled(await prefillers[1].next_request())
    assert [answer.status for answer in await asyncio.gather(*postings[1:])] == [200] * 4
    assert [[r.json["prompt"] for r in p.requests] for p in prefillers] == [["0"], list("1234")]
    postings[0].cancel()


async def test_a_full_queue_and_a_long_wait_are_429(start, prefillers):
    pd = await start("--queue-size", 1, "--queue-timeout", 1)
    *running, waiting = await fill(pd, 3)
    for answer, cause in ((await pd.post(), "queue is full"), (await waiting, "room in 1 s")):
        assert (answer.status, answer.headers["retry-after"]) == (429, "1")
        assert cause in answer.error
    assert [len(prefiller.requests) for prefiller in prefillers] == [1, 1]
    for posting in running:
        posting.cancel()


async def test_a_client_that_leaves_gives_up_its_place(start, prefillers):
    pd = await start()
    postings = await fill(pd, 4)
    postings[2].cancel()
    await pd.until_status(lambda status: status["waiting"]["prefiller"] == 1)
    prefilled(await prefillers[0].next_request())
    assert (await prefillers[0].next_request()).json["prompt"] == "3"
    for posting in postings:
        posting.cancel()


async def test_the_queue_follows_prefillers_that_come_and_go(rig, start, prefillers):
    pd = await start("--outage-grace", 0)
    prefillers[1].health = 503
    await pd.until_status(lambda status: status["members"][1]["state"] == "down")
    postings = await fill(pd, 3)
    prefillers[1].health = 200
    assert (await prefillers[1].next_request()).json["prompt"] == "1"
    for prefiller in prefillers:
        prefiller.health = 503
    assert "no prefill engine is serving" in (await postings[2]).error
    for posting in postings:
        posting.cancel()


async def test_a_busy_model_holds_up_no_other(start, prefillers):
    prefillers[0].models, prefillers[1].models = ["busy"], ["other"]
    pd = await start()
    postings = await fill(pd, 2, model="busy") + await fill(pd, 2, model="other")
    for _ in range(2):
        prefilled(await prefillers[1].next_request())
    assert (await postings[3]).status == 200
    await pd.stop()
    assert (await postings[1]).error == "the proxy is shutting down"


async def test_one_models_backlog_is_not_anothers(start, prefillers):
    prefillers[0].models, prefillers[1].models = ["busy"], ["other"]
    prefillers[1].answer = prefilled
    pd = await start("--max-local-prefill", 1, "--max-prefill-backlog", 0)
    postings = await fill(pd, 2, model="busy", prompt=[1, 2])
    for model in ("busy", "other"):
        assert (await pd.post({"model": model, "prompt": [3, 4]})).status == 200
    assert ((await pd.status())["local_prefills"]["backlog"], len(prefillers[1].requests)) == (1, 1)
    for posting in postings:
        posting.cancel()
