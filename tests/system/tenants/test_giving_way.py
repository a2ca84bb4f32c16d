"""All kinds of batch work give way to a chat. The batch requests hang, so that they have to."""

import asyncio
import json

import pytest

from engine_sim.faults import Fault
from engine_sim.oracle import right_reply
from tests.support.cluster import stat
from tests.support.mock_engine import decoded
from tests.support.replies import right_text, without_comments, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES
from tests.support.waiting import cancel, settled, until
from tests.system.failures.test_resume_agents import two_calls
from tests.system.fleet.parts import all_up, plain, split, until_requests
from tests.system.simulator.agents import TOOLS
from tests.system.tenants.parts import (
    CHAT_AND_BATCH,
    HIGH,
    LOW,
    PREEMPT,
    key,
    log_lines,
    send,
    suspensions,
    tenants,
    until_queued,
    until_tokens,
)

pytestmark = pytest.mark.usefixtures("skipping_clock")
BY_GAUGES = {"preempt": True} | CHAT_AND_BATCH


async def restarts(pd):
    return (await pd.status())["recovery"]["restarts"]


@pytest.mark.parametrize("connector", ["nixl", "ascend-layerwise", "mooncake"])
@pytest.mark.parametrize("path", [COMPLETIONS, MESSAGES])
async def test_a_request_that_is_not_streamed_starts_again_and_is_counted_once(
    rig, fleet, tmp_path, connector, path
):
    prefiller, decoder = [await rig.sim(one, connector=connector) for one in ("prefill", "decode")]
    members = {"prefill": prefiller.spec, "decode": decoder.spec, "connector": connector}
    pd = await fleet(members | PREEMPT, "--usage-log", tmp_path / "log")
    decoder.routes.faults.add(Fault("hang", after_tokens=5))
    batch = send(pd, "batch", "a", 20, path=path)
    await until_tokens([decoder], 5)
    assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
    assert (await batch).texts == (await send(pd, "batch", "a", 20, path=path)).texts
    line = (await log_lines(tmp_path / "log", 3))[1]
    assert (line["tenant"], line["completion_tokens"], await restarts(pd)) == ("batch", 20, 1)


async def test_the_youngest_starts_again_and_only_three_times(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 2})
    batch = [send(pd, "batch", "old")]
    old = await engine.next_request()
    batch.append(send(pd, "batch", "young"))
    young = await engine.next_request()
    for gives_way in ["young"] * 3 + ["old"]:
        chat = send(pd, "chat")
        await (young if gives_way == "young" else old).closed.wait()
        decoded(await engine.next_request())
        assert (await chat).status == 200
        again = await engine.next_request()
        assert again.json["prompt"] == gives_way
        young, old = (again, old) if gives_way == "young" else (young, again)
    for leg in (young, old):
        decoded(leg)
    assert [one.status for one in await asyncio.gather(*batch)] == [200, 200]


async def test_streams_inside_tool_calls_do_not_hide_a_longer_one(rig, fleet):
    engine = await rig.sim("decode", parser="streaming", version="0.32")
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 21})
    body = two_calls("streaming")
    assert body["tools"] == TOOLS["tools"]
    length = len(right_reply(CHAT, body, engine.config).token_ids)
    engine.routes.faults.add(Fault("hang", after_tokens=length - 4, times=20))
    in_calls = [pd.posting(body, CHAT, key("batch")) for _ in range(20)]
    await until_tokens([engine], 20 * (length - 4))
    engine.routes.faults.add(Fault("hang", after_tokens=2))
    longer = send(pd, "batch", words(3000), stream=True)
    await until_tokens([engine], 20 * (length - 4) + 2)
    await settled(lambda: stat([engine], "tokens"))
    assert (await send(pd, "chat")).status == 200
    assert without_comments(await longer).texts == [right_text(words(3000), 4)]
    assert await suspensions(pd) == 1
    await cancel(in_calls)


@pytest.mark.parametrize("stream", [True, False])
async def test_one_sample_of_many_gives_way(rig, fleet, stream):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet(split(prefiller, decoder) | PREEMPT | {"max-per-rank": 4})
    fields = {"n": 4, "temperature": 1}
    whole = await send(pd, "chat", "a", 30, stream, **fields)
    made = stat([decoder], "tokens")[0]
    decoder.routes.faults.add(Fault("delay", after_tokens=5, seconds=3, times=4))
    batch = send(pd, "batch", "a", 30, stream, **fields)
    await until_tokens([decoder], made + 20)
    assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
    assert not batch.done()
    answer = await batch
    assert (without_comments(answer) if stream else answer).texts == whole.texts
    assert await suspensions(pd) + await restarts(pd) == 1


async def test_the_tenant_with_the_most_seats_for_its_weight_gives_way(rig, fleet):
    engine = await rig.sim("decode")
    config = tenants(chat=HIGH, heavy=LOW | {"weight": 4}, light=LOW)
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 5} | config)
    engine.routes.faults.add(Fault("hang", after_tokens=2, times=5))
    others = [send(pd, "heavy", stream=True) for _ in range(3)]
    others.append(send(pd, "light", words(500), stream=True))
    shorter = send(pd, "light", words(50), stream=True)
    await until_tokens([engine], 10)
    assert (await send(pd, "chat")).status == 200
    assert without_comments(await shorter).texts == [right_text(words(50), 4)]
    await cancel(others)


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_chat_gets_past_what_waits_in_an_engine_just_after_a_start(rig, fleet, way, stream):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode", max_num_seqs=4)
    members = {"prefill": prefiller.address, "decode": [decoder.address] * (way == "plain")}
    pd = await fleet(members | BY_GAUGES)
    if way == "link":
        await rig.dp("--rank", decoder.address, pd=pd)
        await pd.until_decoders_use("link")
    batch = [send(pd, "batch", f"a{n}", 100_000, stream) for n in range(24)]
    await until(lambda: decoder.routes.snapshot()["waiting"] > 4)
    assert (await send(pd, "chat", "b", stream=stream)).texts == [right_text("b", 4)]
    await cancel(batch)


async def test_many_samples_keep_an_engine_full_but_not_overfull(rig, fleet):
    engine = await rig.sim("decode", max_num_seqs=64)
    pd = await fleet(plain(engine) | CHAT_AND_BATCH)
    rank, seen = engine.routes.ranks[0], []

    async def keep_asking():
        while True:
            await send(pd, "batch", "a", 40, n=16)

    clients = [asyncio.create_task(keep_asking()) for _ in range(16)]
    await until_tokens([engine], 20_000)
    await until(lambda: seen.append(rank.gauges()) or len(seen) > 100)
    assert sum(one.running for one in seen) / len(seen) > 0.9 * 64
    assert max(one.waiting for one in seen) <= 32
    await cancel(clients)


async def test_the_seats_are_remembered_over_a_restart(rig, fleet):
    engine = await rig.sim("decode", max_num_seqs=3)
    pd = await fleet(plain(engine) | CHAT_AND_BATCH)
    batch = [send(pd, "batch", "a", 100_000, True) for _ in range(8)]
    [path] = await until(lambda: list(pd.settings.state_dir.glob("pd-proxy-*.json")))
    await until(lambda: json.loads(path.read_text())["deployments"]["default"]["seats"] == 3)
    await cancel(batch)
    await pd.stop()
    await pd.start()
    await all_up(pd)
    await settled(lambda: engine.routes.snapshot()["open"])
    batch = [send(pd, "batch", "a", 100_000, True) for _ in range(8)]
    await until_queued(pd, decoder=5)
    await cancel(batch)


async def test_a_short_prompt_does_not_wait_behind_a_lower_prioritys_long_ones(rig, fleet):
    prefillers, decoder = [await rig.sim("prefill") for _ in range(2)], await rig.sim("decode")
    members = {"prefill": [one.address for one in prefillers], "decode": decoder.address}
    pd = await fleet(members | CHAT_AND_BATCH)
    assert (await send(pd, "chat")).status == 200
    batch, turns = [], []
    for prefiller in reversed(prefillers):
        prefiller.routes.faults.add(Fault("hang"))
        batch.append(send(pd, "batch", words(20_000)))
        await until(lambda engine=prefiller: engine.routes.snapshot()["open"])
        for _ in range(2):
            assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
        turns.append(stat(prefillers, "requests"))
    assert turns == [[3, 1], [4, 1]]
    assert (await pd.status())["local_prefills"]["priority"] == 2
    await cancel(batch)


async def test_batch_work_leaves_headroom_only_while_chats_keep_coming(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | CHAT_AND_BATCH | {"max-per-rank": 40})
    for _ in range(3):
        assert (await send(pd, "chat")).status == 200
    engine.routes.faults.add(Fault("hang", times=38))
    batch = [send(pd, "batch") for _ in range(38)]
    await until(lambda: engine.routes.snapshot()["open"] == 38)
    assert (await send(pd, "chat")).status == 200
    late = send(pd, "batch")
    await until_queued(pd, decoder=1)
    assert (await send(pd, "chat")).status == 200
    assert not late.done()
    assert (await late).status == 200
    await cancel(batch)


async def test_chats_avoid_a_decoder_that_computes_a_lower_prioritys_long_prompt(rig, fleet):
    engines = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet(plain(*engines) | CHAT_AND_BATCH)
    engines[0].routes.faults.add(Fault("delay", seconds=1))
    batch = send(pd, "batch", words(20_000), 1000, stream=True)
    await until(lambda: engines[0].routes.snapshot()["open"])
    for expected in ([1, 4], [3, 6]):
        for _ in range(4):
            assert (await send(pd, "chat", limit=1)).status == 200
        assert stat(engines, "requests") == expected
        await until_tokens(engines[:1], 20)
    await cancel([batch])


async def test_a_chat_does_not_wait_for_a_full_decoder_to_avoid_a_long_prompt(rig, fleet):
    busy, full = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet(plain(busy, full) | CHAT_AND_BATCH | {"max-per-rank": 2})
    busy.routes.faults.add(Fault("hang"))
    others = [send(pd, "batch", words(20_000), stream=True)]
    await until_requests(busy)
    full.routes.faults.add(Fault("hang", times=2))
    others += [send(pd, "chat") for _ in range(2)]
    await until_requests(full, 2)
    assert (await send(pd, "chat")).status == 200
    await cancel(others)


async def test_a_stream_that_restarts_while_it_resumes_keeps_its_usage(rig, fleet, tmp_path):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT, "--usage-log", tmp_path / "log")
    engine.routes.faults.add(Fault("hang", after_tokens=50))
    batch = send(pd, "batch", "a", 200, stream=True)
    for next_leg in (Fault("hang"), Fault("hang", after_tokens=100), None):
        await settled(lambda: stat([engine], "tokens"))
        if next_leg:
            engine.routes.faults.add(Fault("delay"))
            engine.routes.faults.add(next_leg)
            assert (await send(pd, "chat")).status == 200
    assert (await suspensions(pd), await restarts(pd)) == (1, 1)
    await cancel([batch])
    assert (await log_lines(tmp_path / "log", 3))[2]["completion_tokens"] == 150


@pytest.mark.parametrize("how", [{"path": MESSAGES}, {"presence_penalty": 1}])
async def test_streams_that_cannot_give_way_leave_a_seat_to_others(rig, fleet, how):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 4})
    engine.routes.faults.add(Fault("hang", after_tokens=2, times=4))
    batch = [send(pd, "batch", stream=True, **how) for _ in range(6)]
    await until_queued(pd, decoder=3)
    suspendable = send(pd, "batch", stream=True)
    await until_tokens([engine], 8)
    assert (await send(pd, "chat")).status == 200
    assert without_comments(await suspendable).texts == [right_text("a", 4)]
    await cancel(batch)


async def test_more_sequences_than_can_be_split_are_refused_below_the_top_priority(rig, fleet):
    pd = await fleet(plain(await rig.sim("decode")) | PREEMPT)
    answer = await send(pd, "batch", n=1025)
    assert (answer.status, b"over the limit of 1024" in answer.body) == (400, True)


async def test_high_tenants_take_turns_once_the_engines_are_full(rig, fleet):
    engine = await rig.sim("decode", max_num_seqs=2)
    pd = await fleet(plain(engine) | tenants(a=HIGH, b=HIGH))
    flood = [send(pd, "a", "a", 200, True) for _ in range(4)]
    await until(lambda: engine.routes.snapshot()["waiting"] == 2)
    await until_tokens([engine], 200)
    flood += [send(pd, "a", "a", 200, True) for _ in range(20)]
    await until_queued(pd, decoder=20)
    assert (await send(pd, "b")).status == 200
    assert sum(one.done() for one in flood) < 10
    await cancel(flood)


async def test_a_restart_casts_no_doubt_on_the_kv_of_other_requests(rig, fleet):
    prefiller, decoder = [await rig.sim(one, version="0.32") for one in ("prefill", "decode")]
    pd = await fleet(split(prefiller, decoder) | PREEMPT | {"max-per-rank": 2})
    batch = []
    for made in (5, 10):
        decoder.routes.faults.add(Fault("delay", after_tokens=5, seconds=2))
        batch.append(send(pd, "batch", f"a{made}", 20))
        await until_tokens([decoder], made)
    assert (await send(pd, "chat")).status == 200
    assert {one.status for one in await asyncio.gather(*batch)} == {200}
    assert prefiller.routes.ranks[0].dialect.channel.ledger.late_notices == 1
    recovery = (await pd.status())["recovery"]
    assert (recovery["restarts"], recovery["retries"]) == (1, 0)
