import asyncio
import json
import random
import re

import pytest

from engine_sim.faults import Fault
from engine_sim.oracle import right_reply
from lockstep_cli import cli
from lockstep_cli.operate import drain
from tests.support.chats import Seen
from tests.support.cluster import start_cluster, stat
from tests.support.mock_engine import decoded
from tests.support.replies import (
    COMMENT,
    event,
    parse_response,
    right_answer,
    right_text,
    without_comments,
    words,
)
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES
from tests.support.waiting import settled, until
from tests.system.failures.test_resume_agents import EVERY_CUT, USAGE, two_calls
from tests.system.fleet.parts import all_up, plain, split
from tests.system.simulator.agents import THINKS, TOOLS, chat
from tests.system.tenants.parts import PREEMPT, key, log_lines, send, suspensions, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_stream_gives_way_and_then_goes_on_with_the_same_reply(
    rig, fleet, tmp_path, path, way
):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    members = {"prefill": prefiller.address, "decode": [decoder.address] * (way == "plain")}
    pd = await fleet(members | PREEMPT | {"max-resumes": 0}, "--usage-log", tmp_path / "log")
    if way == "link":
        await rig.dp("--rank", decoder.address, pd=pd)
        await pd.until_decoders_use("link")
    decoder.routes.faults.add(Fault("hang", after_tokens=20))
    batch = send(pd, "batch", "a", 60, True, path)
    await until_tokens([decoder], 20)
    # The second leg hangs too, so that it has to give way again.
    for fault in (Fault("delay"), Fault("hang", after_tokens=20)):
        decoder.routes.faults.add(fault)
    for tokens in (44, 0):
        assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
        await until_tokens([decoder], tokens)
    answer = await batch
    assert COMMENT in answer.body
    assert without_comments(answer).texts == [right_answer(path, "a", 60)]
    recovery = (await pd.status())["recovery"]
    assert {name: n for name, n in recovery.items() if n} == {"suspensions": 2}
    # The time that it spent suspended came after its first token.
    assert not re.search(rb"_seconds_sum\S* -", (await pd.get("/metrics")).body)
    line = (await log_lines(tmp_path / "log", 3))[-1]
    assert (line["tenant"], line["completion_tokens"], line["estimated"]) == ("batch", 60, [])


async def test_the_cheapest_stream_of_the_lowest_priority_gives_way(rig, fleet):
    engine = await rig.sim("decode")
    config = plain(engine) | PREEMPT | {"max-per-rank": 4}
    pd = await fleet(config | {"tenants": config["tenants"] | {"normal": {"keys": "normal"}}})
    engine.routes.faults.add(Fault("hang", after_tokens=2, times=4))
    long, short = (send(pd, "batch", words(size), stream=True) for size in (500, 50))
    others = [send(pd, "normal", stream=True), send(pd, "batch", stream=True, path=MESSAGES)]
    await until_tokens([engine], 8)
    assert (await send(pd, "chat")).status == 200
    assert without_comments(await short).texts == [right_text(words(50), 4)]
    assert await suspensions(pd) == 1
    for one in (long, *others):
        one.cancel()


@pytest.mark.parametrize(
    ("config", "tenant", "sim", "fields"),
    [
        ({"preempt": False}, "batch", {}, {}),
        ({}, "chat", {}, {}),
        ({}, "batch", {}, {"presence_penalty": 1}),
        ({}, "batch", {"version": "0.18"}, {}),
    ],
    ids=["off", "same priority", "not resumable", "old engine"],
)
async def test_other_streams_are_left_to_run(rig, fleet, config, tenant, sim, fields):
    engine = await rig.sim("decode", **sim)
    pd = await fleet(plain(engine) | PREEMPT | config)
    first = send(pd, tenant, "a", 300, True, CHAT, **fields)
    await until_tokens([engine], 5)
    assert (await send(pd, "chat")).status == 200
    assert ((await first).texts, await suspensions(pd)) == ([right_answer(CHAT, "a", 300)], 0)


async def test_a_stream_is_not_suspended_over_and_over_or_for_ever(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT | {"queue-timeout": 4})
    batch = send(pd, "batch", "a", 700, True)
    await until_tokens([engine], 5)

    async def keep_chatting():
        while not batch.done():
            assert (await send(pd, "chat")).status == 200

    await asyncio.gather(*(keep_chatting() for _ in range(3)))
    assert without_comments(await batch).texts == [right_text("a", 700)]
    assert 1 <= await suspensions(pd) <= 4


async def test_room_is_made_without_a_limit_when_the_gauges_say_full(rig, fleet):
    engine = await rig.sim("decode", max_num_seqs=1)
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 0})
    engine.routes.faults.add(Fault("hang", after_tokens=2))
    batch = [send(pd, "batch", stream=True) for _ in range(30)]
    await pd.until_status(lambda s: s["waiting"]["decoder"] and s["in_flight"] == 30)
    # The gauges are read at every probe.
    probes = engine.routes.snapshot
    await until(lambda: probes()["waiting"] > 3)
    await settled(lambda: probes()["waiting"])
    assert (await send(pd, "chat")).status == 200
    answers = await asyncio.gather(*batch)
    assert [without_comments(one).texts for one in answers] == [[right_text("a", 4)]] * 30


async def test_a_client_that_has_stopped_reading_gives_way_first(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine, preempt=True, **{"max-per-rank": 1}))
    body = json.dumps({"prompt": "a", "stream": True, "max_tokens": 10**6}).encode()
    reader, writer = await pd.connect(body)
    first = await engine.next_request()
    first.start_stream()

    def token(text, **more):
        choice = {"index": 0, "text": text, "token_ids": [7], "finish_reason": None} | more
        return event({"id": "i", "choices": [choice]})

    first.chunk(token("", prompt_token_ids=[1]))
    for _ in range(8000):
        first.chunk(token("x" * 3000))
    other = pd.posting({"prompt": "b"})
    decoded(await engine.next_request())
    assert (await other).status == 200
    await first.closed.wait()
    assert len(engine.requests) == 2

    reading = asyncio.create_task(read_to_the_end(reader))
    second = await engine.next_request()
    second.start_stream()
    ids = second.json["prompt"]
    second.end_stream(token("y", prompt_token_ids=ids, finish_reason="stop") + b"data: [DONE]\n\n")
    [text] = without_comments(parse_response(await reading)).texts
    assert text == "x" * 3000 * (len(ids) - 2) + "y"
    writer.close()


async def read_to_the_end(reader):
    data = b""
    while not data.endswith(b"\r\n0\r\n\r\n"):
        data += await reader.read(2**22)
    return data


async def test_a_pause_lets_a_suspended_stream_finish(rig, fleet):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet(split(prefiller, decoder) | PREEMPT)
    decoder.routes.faults.add(Fault("hang", after_tokens=5))
    batch = send(pd, "batch", "a", 20, True)
    await until_tokens([decoder], 5)
    urgent = send(pd, "chat", "b", 300, True)
    await pd.until_status(lambda status: status["tenants"][1]["suspended"])
    assert (await pd.post(b"", "/pause")).status == 200
    assert without_comments(await batch).texts == [right_text("a", 20)]
    assert (await urgent).texts == [right_text("b", 300)]
    await pd.post(b"", "/resume")


@pytest.mark.parametrize("way", ["plain", "link", "rank"])
async def test_a_drain_moves_streams_at_once(rig, way):
    if way == "rank":
        cluster = await start_cluster(rig, "nixl", decoders=0)
        cluster.decoders += [await rig.sim("decode") for _ in range(2)]
        ranks = (f"--rank={one.address}" for one in cluster.decoders)
        await all_up(await rig.dp("--independent", *ranks, pd=cluster.pd))
        await cluster.pd.until_status(
            lambda s: [r["state"] for r in s["members"][-1].get("ranks", [])] == ["up"] * 2
        )
        await cluster.pd.until_serving()
    else:
        cluster = await start_cluster(rig, "nixl", way=way, decoders=2, node_count=2)
    pd, leaving = cluster.pd, (cluster.nodes or cluster.decoders)[0]
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=5, times=-1))
    streams = [send(pd, "", f"a{n}", 30, True) for n in range(4)]
    await until(lambda: stat(cluster.decoders, "tokens")[0] >= 10)
    await drain.run(
        cli.make_parser().parse_args(["drain", leaving.address, "--url", pd.url, "--move"])
    )
    texts = [without_comments(answer).texts for answer in await asyncio.gather(*streams)]
    assert texts == [[right_text(f"a{n}", 30)] for n in range(4)]
    assert await cluster.recovery() == {"suspensions": 2}


async def test_the_last_decoders_streams_are_not_moved(rig):
    cluster = await start_cluster(rig, "nixl")
    stream = send(cluster.pd, "", "a", 300, True)
    await until_tokens(cluster.decoders, 5)
    await cluster.pd.post(
        {"instances": cluster.decoders[0].address, "move": True}, "/instances/drain"
    )
    assert (await stream).texts == [right_text("a", 300)]


@pytest.mark.parametrize("parser", ["streaming", "trimming", "buffering"])
@pytest.mark.parametrize("fields", [TOOLS, {"stop": ["zz z"]}], ids=["tools", "stops"])
async def test_an_agents_stream_is_whole_wherever_it_is_asked_to_give_way(
    rig, fleet, parser, fields
):
    engine = await rig.sim("decode", parser=parser, version="0.32")
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 1})
    body = two_calls(parser, **THINKS) if fields is TOOLS else chat(**THINKS, **fields)
    body |= USAGE
    right = right_reply(CHAT, body, engine.config)
    cuts = range(2, len(right.token_ids))
    for cut in cuts if EVERY_CUT else [4, *random.Random(0).sample(cuts, 4)]:
        # In its reasoning it must give way, or else it would hang.
        kind = "hang" if cut == 4 and fields is TOOLS else "delay"
        engine.routes.faults.add(Fault(kind, after_events=cut, seconds=0.15))
        made = stat([engine], "tokens")[0]
        batch = pd.posting(body, CHAT, key("batch"))
        await until_tokens([engine], made + 1)
        # The urgent request must arrive while the engine is delayed.
        await settled(lambda: stat([engine], "tokens"), seconds=0.03)
        assert (await send(pd, "chat", limit=1)).status == 200
        seen = Seen(without_comments(await batch))
        assert seen.error is None
        seen.check(right)
    assert (await suspensions(pd) > 0) == (fields is TOOLS)
