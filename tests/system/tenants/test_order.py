import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.mock_engine import decoded, prefilled, whole_answer
from tests.support.replies import question
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled, until
from tests.system.fleet.parts import plain, split
from tests.system.tenants.parts import CHAT_AND_BATCH, HIGH, LOW, key, send, tenants, until_queued


def prompts(engine):
    return [request.json["prompt"] for request in engine.requests]


async def line_up(pd, requests):
    """Send each (tenant, prompt) once the one before it is in."""
    sent = []
    for tenant, prompt in requests:
        before = (await pd.status())["in_flight"]
        sent.append(send(pd, tenant, prompt))
        await pd.until_status(lambda status, before=before: status["in_flight"] > before)
    return sent


@pytest.mark.parametrize("limit", ["max-per-rank", "max-per-prefiller"])
async def test_a_higher_priority_goes_first_at_either_queue(rig, fleet, limit):
    prefiller, decoder = await rig.mock(), await rig.mock(decoded)
    pd = await fleet(split(prefiller, decoder, **{limit: 1}) | tenants(h=HIGH, n={}, l=LOW))
    names = ["h0", "l1", "n1", "l2", "h1", "n2", "h2"]
    sent = await line_up(pd, [(name[0], name) for name in names])
    prefiller.answer = prefilled
    prefilled(prefiller.requests[0])
    await asyncio.gather(*sent)
    assert prompts(prefiller) == ["h0", "h1", "h2", "n1", "n2", "l1", "l2"]


async def test_barrier_chooses_among_the_requests_of_the_tenant_whose_turn_it_is(rig, fleet):
    engine = await rig.mock()
    settings = {"decode": [f"{engine.address},dp=2"], "max-per-rank": 1, "decode-policy": "barrier"}
    pd = await fleet(plain(engine) | settings | CHAT_AND_BATCH)
    sizes = {"chat": (9000, 10, 30_000, 20, 8000), "batch": (8500,)}
    sent = await line_up(pd, [(name, [1] * size) for name in sizes for size in sizes[name]])
    heavy = await engine.next_request()
    for _ in sent[1:]:
        decoded(await engine.next_request())
    decoded(heavy)
    assert {answer.status for answer in await asyncio.gather(*sent)} == {200}
    assert list(map(len, prompts(engine))) == [9000, 10, 8000, 20, 30_000, 8500]


async def test_a_full_queue_turns_the_lowest_priority_away(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine, **{"max-per-rank": 1, "queue-size": 2}) | CHAT_AND_BATCH)
    running, older, newer = await line_up(pd, [("batch", name) for name in "abc"])
    chat = send(pd, "chat", "d")
    assert [(await one).status for one in (newer, send(pd, "batch"))] == [429, 429]
    engine.answer = decoded
    decoded(engine.requests[0])
    await asyncio.gather(running, older, chat)
    assert prompts(engine) == ["a", "d", "b"]


async def test_waiting_for_a_prefiller_keeps_no_decode_slot_from_a_higher_priority(rig, fleet):
    prefiller, decoder = await rig.mock(), await rig.mock(decoded)
    limits = {"max-per-rank": 2, "max-per-prefiller": 1}
    pd = await fleet(split(prefiller, decoder, **limits) | CHAT_AND_BATCH)
    sent = await line_up(pd, [("batch", "a"), ("batch", "b"), ("chat", "c")])
    await until_queued(pd, decoder=1, prefiller=1)
    prefiller.answer = prefilled
    prefilled(prefiller.requests[0])
    assert {answer.status for answer in await asyncio.gather(*sent)} == {200}
    assert prompts(prefiller) == ["a", "c", "b"]


async def test_a_low_request_gets_its_turn_under_endless_high_ones(rig, fleet):
    pd = await fleet(
        plain(await rig.sim("decode"), **{"max-per-rank": 1, "queue-timeout": 3}) | CHAT_AND_BATCH
    )

    async def keep_chatting():
        while True:
            await send(pd, "chat", limit=20)

    chats = [asyncio.create_task(keep_chatting()) for _ in range(4)]
    await until_queued(pd, decoder=3)
    assert (await send(pd, "batch")).status == 200
    for chat in chats:
        chat.cancel()


async def test_tenants_share_by_weight_in_tokens_of_work(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine, **{"max-per-rank": 1}) | tenants(a={"weight": 4}, b={}))
    work = {"a": 0, "b": 0}

    async def keep_sending(tenant, limit):
        while sum(work.values()) < 2500:
            answer = await send(pd, tenant, limit=limit)
            work[tenant] += (1 + 2 * limit) * (sum(work.values()) < 2500)
            assert answer.status == 200

    await asyncio.gather(*(keep_sending(*one) for one in [("a", 20), ("b", 5)] * 3))
    assert 3 < work["a"] / work["b"] < 5.5


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_lower_priorities_wait_with_us_while_the_gauges_say_full(rig, fleet, way):
    engine = await rig.sim("decode", max_num_seqs=2)
    pd = await fleet(plain(*[engine] * (way == "plain")) | CHAT_AND_BATCH)
    if way == "link":
        await rig.dp("--rank", engine.address, "--heartbeat", 0.05, pd=pd)
    await pd.until_status(lambda s: s["serving"] and "pulled_tokens" in s["members"][0])
    engine.routes.faults.add(Fault("hang", times=2, after_tokens=1))
    batch = [send(pd, "batch", stream=True) for _ in range(100)]
    await pd.until_status(lambda status: status["in_flight"] == 100)
    admitted = await settled(lambda: stat([engine], "requests")[0])
    assert admitted <= 64
    chat = send(pd, "chat")
    await until(lambda: stat([engine], "requests") == [admitted + 1])
    for one in (chat, *batch):
        one.cancel()


@pytest.mark.usefixtures("skipping_clock")
async def test_long_replies_that_no_one_waited_for_leave_no_debt(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine, **{"max-per-rank": 1}) | tenants(a={}, b={}))

    def answer(request):
        usage = {"prompt_tokens": 1, "completion_tokens": request.json["max_tokens"]}
        request.reply(whole_answer(COMPLETIONS) | {"usage": usage})

    engine.answer = answer
    await asyncio.gather(*(send(pd, "a", limit=2000) for _ in range(4)))
    engine.answer = None
    sent = await line_up(pd, [(tenant, tenant) for tenant in "b" * 12 + "a" * 12])
    engine.answer = answer
    answer(engine.requests[-1])
    await asyncio.gather(*sent)
    assert 5 <= prompts(engine)[4:16].count("a") <= 7


@pytest.mark.usefixtures("skipping_clock")
async def test_the_work_of_clients_that_give_up_counts(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine, **{"max-per-rank": 1}) | tenants(a={}, b={}))
    turns = []

    async def keep_sending(tenant, tokens_read):
        body = question(COMPLETIONS, "a", 1000 if tenant == "a" else tokens_read, stream=True)
        while len(turns) < 24:
            async with pd.http.post(pd.url + COMPLETIONS, json=body, headers=key(tenant)) as reply:
                turns.append(tenant)
                for _ in range(tokens_read):
                    await reply.content.readuntil(b"\n\n")
                if tenant == "b":
                    await reply.read()

    await asyncio.gather(*(keep_sending(*one) for one in [("a", 60), ("b", 20)] * 3))
    assert 4 <= turns[:24].count("a") <= 8
