"""Limits count what a request costs the engines, for as long as it does."""

import asyncio

import pytest

from engine_sim.faults import Fault
from engine_sim.scheduler import Collective
from tests.support.cluster import stat
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import question, words
from tests.support.rig import COMPLETIONS, MESSAGES
from tests.support.waiting import settled, until
from tests.system.fleet.parts import plain, split, until_requests
from tests.system.tenants.parts import LOW, key, log_lines, send, tenants, until_tokens

ALONE = tenants(a={"max-concurrent": 1, **LOW}, b={})
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "Ab+/" * 150_000}}


async def until_left(pd):
    return await pd.until_status(lambda status: not status["in_flight"])


async def until_stopped(pd):
    await pd.until_status(lambda status: not status["tenants"][0]["in_flight"])


def slots_in_use(status):
    return [member["in_flight"] for member in status["members"]]


async def test_a_prefill_that_is_seen_through_keeps_its_place_and_its_slots(rig, fleet, tmp_path):
    prefiller, decoder = await rig.mock(), await rig.mock()
    limited = tenants(a={"max-concurrent": 1, "tokens-per-minute": 60_000})
    config = split(prefiller, decoder, connector="offloading") | limited
    pd = await fleet(config, "--decoder-first", "--usage-log", log := tmp_path / "log")
    request = send(pd, "a")
    prefill = await prefiller.next_request()
    request.cancel()
    assert (await log_lines(log, 1))[0]["status"] == 499
    assert await settled(lambda: len(prefiller.requests)) == 1
    assert (await send(pd, "a")).status == 429
    assert slots_in_use(await pd.status()) == [1, 1]

    prefill.reply({"choices": [], "usage": {"prompt_tokens": 50_000}})
    await until_stopped(pd)
    decoder.answer = decoded
    prefiller.answer = prefilled
    answer = await send(pd, "a")
    assert answer.status == 200
    assert int(answer.headers["x-ratelimit-remaining-tokens"]) < 20_000


async def test_a_releasing_leg_counts_and_has_its_tenants_priority(rig, fleet, skipping_clock):
    prefiller, decoder = await rig.mock(), await rig.mock()
    pd = await fleet(split(prefiller, decoder) | ALONE)
    request = send(pd, "a")
    prefill = await prefiller.next_request()
    request.cancel()
    assert slots_in_use(await until_left(pd)) == [1, 0]
    prefilled(prefill)
    release = await decoder.next_request()
    assert release.headers["x-vllm-priority"] == "2"
    assert (await send(pd, "a")).status == 429
    assert slots_in_use(await pd.status()) == [0, 1]
    decoded(release)
    await until_stopped(pd)


async def test_a_decode_leg_that_stays_open_for_its_kv_counts(rig, fleet, skipping_clock):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock()
    pd = await fleet(split(prefiller, decoder) | ALONE)
    request = send(pd, "a")
    decode = await decoder.next_request()
    request.cancel()
    status = await until_left(pd)
    assert (slots_in_use(status), status["tenants"][0]["in_flight"]) == ([0, 1], 1)
    decoded(decode)
    await until_stopped(pd)


async def test_a_streams_last_event_frees_its_place(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | ALONE)
    body = question(COMPLETIONS, "a", 4, stream=True)
    opening = asyncio.ensure_future(
        rig.http.post(pd.url + COMPLETIONS, json=body, headers=key("a"))
    )
    leg = await engine.next_request()
    leg.start_stream()
    leg.chunk(b'data: {"choices":[{"text":"b","finish_reason":"stop"}]}\n\ndata: [DONE]\n\n')
    async with await opening as reply:
        await reply.content.readuntil(b"[DONE]")
        engine.answer = decoded
        assert (await send(pd, "a")).status == 200
        leg.end_stream()
        await reply.read()
    assert (await pd.status())["tenants"][0]["in_flight"] == 0


@pytest.mark.parametrize("many", [{"n": 3}, {"n": "3"}, {"prompt": ["a", "b", "c"]}])
async def test_each_sequence_takes_a_place_and_one_free_place_is_enough(rig, fleet, many):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | tenants(a={"max-concurrent": 2}))
    request = send(pd, "a", **many)
    await engine.next_request()
    assert (await send(pd, "a")).status == 429
    request.cancel()
    await until_stopped(pd)
    engine.answer = decoded
    assert (await send(pd, "a")).status == 200


async def test_a_list_of_inputs_takes_a_slot_for_each(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | tenants(a={"max-concurrent": 2}), "--max-per-rank", 3)
    requests = [pd.posting({"input": list("abc")}, "/v1/embeddings", key("a")) for _ in range(2)]
    await pd.until_status(lambda status: status["waiting"]["decoder"] == 1)
    for _ in requests:
        (await engine.next_request()).reply({"data": []})
    assert [answer.status for answer in await asyncio.gather(*requests)] == [200, 200]


async def test_calls_that_run_no_model_are_neither_counted_nor_refused(rig, fleet):
    engine = await rig.sim("decode")
    limits = {"max-concurrent": 1, "requests-per-minute": 1, "tokens-per-minute": 10}
    pd = await fleet(plain(engine) | tenants(a=limits))
    calls = {
        f"{MESSAGES}/count_tokens": question(MESSAGES, words(50)),
        "/tokenize": {"prompt": words(50)},
        "/detokenize": {"tokens": [50, 51]},
    }

    async def statuses():
        posts = (pd.post(body, path, key("a")) for path, body in [*calls.items()] * 3)
        return {answer.status for answer in await asyncio.gather(*posts)}

    assert await statuses() == {200}
    engine.routes.faults.add(Fault("hang"))
    message = send(pd, "a", words(50), path=MESSAGES)
    await until_requests(engine)
    assert await statuses() == {200}
    assert (await send(pd, "a")).status == 429
    message.cancel()


@pytest.mark.parametrize("before", [{"tokens-per-minute": 100_000}, {}], ids=["lowered", "new"])
async def test_a_request_that_began_under_an_older_limit_leaves_no_debt(rig, fleet, before):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | tenants(a=before))
    request = send(pd, "a")
    leg = await engine.next_request()
    await pd.reload(plain(engine) | tenants(a={"tokens-per-minute": 1000}))
    usage = {"prompt_tokens": 1, "completion_tokens": 90_000}
    leg.reply({"choices": [{"text": "b", "finish_reason": "stop"}], "usage": usage})
    await request
    refused = await send(pd, "a", words(2000))
    assert refused.status == 429
    assert 50 < float(refused.headers["x-ratelimit-reset-tokens"].removesuffix("s")) <= 60


async def test_a_picture_in_a_rerank_is_not_taken_for_its_bytes(rig, fleet):
    engine = await rig.mock(lambda leg: leg.reply({"usage": {"total_tokens": 3000}}))
    pd = await fleet(plain(engine) | tenants(a={"tokens-per-minute": 50_000}))
    body = {"query": "a", "documents": ["a text", {"content": [PICTURE]}]}
    assert [(await pd.post(body, "/v1/rerank", key("a"))).status for _ in range(2)] == [200, 200]


async def test_a_prompt_that_is_cut_to_fit_takes_no_more_than_the_context(rig, fleet):
    engine = await rig.sim("decode", pooling=True, max_model_len=512)
    pd = await fleet(plain(engine) | tenants(a={"tokens-per-minute": 5000}))
    body = {"input": words(10_000), "truncate_prompt_tokens": -1}
    answers = [await pd.post(body, "/v1/embeddings", key("a")) for _ in range(2)]
    assert all(int(one.headers["x-ratelimit-remaining-tokens"]) > 3000 for one in answers)


@pytest.mark.parametrize("first_is_streamed", [False, True])
async def test_samples_that_a_client_gives_up_on_unseen_are_estimated_by_the_pace(
    rig, fleet, tmp_path, skipping_clock, first_is_streamed
):
    engine = await rig.sim("decode", Collective(1, step_time=0.1))
    pd = await fleet(plain(engine) | tenants(a={}), "--usage-log", log := tmp_path / "log")
    await send(pd, "a", limit=20, stream=first_is_streamed, n=2)
    request = send(pd, "a", limit=1000, n=16)
    await until_tokens([engine], 40 + 16 * 25)
    request.cancel()
    line = (await log_lines(log, 2))[1]
    await until(lambda: stat([engine], "running") == [0])
    assert "completion_tokens" in line["estimated"]
    assert line["completion_tokens"] == pytest.approx(stat([engine], "tokens")[0] - 40, rel=0.3)


async def test_a_prefill_counts_against_the_rate_if_the_decoder_refuses_the_request(rig, fleet):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet(split(prefiller, decoder) | tenants(a={"tokens-per-minute": 600}))
    decoder.routes.faults.add(Fault("refuse", status=400))
    assert [(await send(pd, "a", words(600))).status for _ in range(2)] == [400, 429]
    assert (await pd.status())["tenants"][0]["usage"][0]["prompt_tokens"] == 0
