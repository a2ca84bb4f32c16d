"""A healthy stream is suspended only if it can be continued, and then it is not lost."""

import asyncio
import json

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.replies import COMMENT, right_text, without_comments, words
from tests.support.waiting import until
from tests.system.fleet.parts import plain, split
from tests.system.tenants.parts import PREEMPT, send, suspensions, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def check(stream, text, tokens):
    answer = await stream
    assert b'"error"' not in answer.body, answer.body[-300:]
    assert without_comments(answer).texts == [right_text(text, tokens)]


async def drain(pd, engine, move=False):
    answer = await pd.post({"instances": engine.address, "move": move}, "/instances/drain")
    assert answer.status == 200


async def until_requests(engines, count):
    await until(lambda: sum(stat(engines, "requests")) >= count)


async def busy_one_first(engines):
    await until_tokens(engines, 5)
    return sorted(engines, key=lambda engine: -stat([engine], "tokens")[0])


@pytest.mark.parametrize("how", ["preempt", "move"])
async def test_a_stream_that_has_run_through_a_pause_is_left_alone(rig, fleet, how):
    engines = [await rig.sim("decode") for _ in range(1 + (how == "move"))]
    pd = await fleet(plain(*engines) | PREEMPT)
    batch = send(pd, "batch", "a", 900, True)
    busy, *_ = await busy_one_first(engines)
    for path in ("/pause?mode=keep", "/resume"):
        assert (await pd.post(b"", path)).status == 200
    if how == "move":
        await drain(pd, busy, move=True)
    else:
        assert (await send(pd, "chat")).status == 200
    await check(batch, "a", 900)


@pytest.mark.parametrize(("length", "moves"), [(999, 0), (1000, 1)])
async def test_a_stream_moves_only_to_a_decoder_with_room(rig, fleet, length, moves):
    long, short = [await rig.sim("decode", max_model_len=n) for n in (4096, length)]
    pd = await fleet(plain(long, short))
    await drain(pd, short)
    stream = send(pd, "", words(400), 600, True)
    await until_tokens([long], 5)
    await pd.post({"instances": short.address}, "/instances/add")
    await drain(pd, long, move=True)
    await check(stream, words(400), 600)
    assert (await suspensions(pd), *stat([short], "requests")) == (moves, moves)


async def test_a_stream_does_not_move_while_no_prefiller_is_serving(rig, fleet):
    prefiller, decoders = await rig.sim("prefill"), [await rig.sim("decode") for _ in range(2)]
    pd = await fleet({"prefill": prefiller.address, "decode": [one.address for one in decoders]})
    stream = send(pd, "", "a", 600, True)
    busy, _ = await busy_one_first(decoders)
    await drain(pd, prefiller)
    await drain(pd, busy, move=True)
    await check(stream, "a", 600)
    assert await suspensions(pd) == 0


async def test_a_stream_that_has_outgrown_the_prefillers_is_left_alone(rig, fleet):
    prefiller = await rig.sim("prefill", max_model_len=128)
    decoder = await rig.sim("decode", max_model_len=4096)
    pd = await fleet(split(prefiller, decoder) | PREEMPT)
    batch = send(pd, "batch", "a", 600, True)
    await until_tokens([decoder], 200)
    assert (await send(pd, "chat")).status == 200
    await check(batch, "a", 600)


def two_revisions(engines):
    return {
        "connector": "none",
        "decode": [f"{one.address},revision=r{n}" for n, one in enumerate(engines)],
    }


async def test_a_stream_does_not_move_to_other_weights(rig, fleet):
    engines = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet(two_revisions(engines))
    stream = send(pd, "", "a", 600, True)
    busy, other = await busy_one_first(engines)
    await drain(pd, busy, move=True)
    await check(stream, "a", 600)
    assert stat([other], "tokens") == [0]


async def test_a_suspended_stream_stays_with_its_weights_through_a_drain(rig, fleet):
    old, new = engines = [await rig.sim("decode") for _ in range(2)]
    pd = await fleet(two_revisions(engines) | PREEMPT)
    await drain(pd, new)
    old.routes.faults.add(Fault("hang", after_tokens=5, times=2))
    batch = send(pd, "batch", "a", 30, True)
    await until_tokens([old], 5)
    urgent = send(pd, "chat", "b", 30, True)
    await until_requests([old], 2)
    await pd.post({"instances": new.address}, "/instances/add")
    await drain(pd, old)
    urgent.cancel()
    await check(batch, "a", 30)
    assert stat([new], "tokens") == [0]


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_the_last_engines_finish_a_suspended_stream_though_drained(
    rig, tmp_path, caplog, way
):
    """A drained DP proxy fails its health probes, but it still takes such a stream."""
    (config := tmp_path / "config.yaml").write_text(json.dumps(PREEMPT | {"outage-grace": 0.1}))
    cluster = await start_cluster(rig, "nixl", "--config", config, way=way)
    pd, decoders = cluster.pd, cluster.decoders
    decoders[0].routes.faults.add(Fault("hang", after_tokens=5, times=2))
    batch = send(pd, "batch", "a", 30, True)
    await until_tokens(decoders, 5)
    urgent = send(pd, "chat", "b", 30, True)
    await until_requests(decoders, 2)
    for member in (*(cluster.nodes or decoders), *cluster.prefillers):
        await drain(pd, member)
    for node in cluster.nodes:
        await until(lambda node=node: f"decode {node.address} is down" in caplog.text)
    urgent.cancel()
    await check(batch, "a", 30)


async def test_suspended_streams_take_no_places_in_the_queue(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 3, "queue-size": 1})
    engine.routes.faults.add(Fault("hang", after_tokens=2, times=6))
    batch = [send(pd, "batch", stream=True) for _ in range(3)]
    await until_tokens([engine], 6)
    chats = []
    for requests in (4, 5, 6):
        chats.append(send(pd, "chat", stream=True))
        await until_requests([engine], requests)
    for one in chats:
        one.cancel()
    await asyncio.gather(*(check(one, "a", 4) for one in batch))


async def test_the_suspended_parts_of_a_split_request_keep_their_client_waiting(rig, tmp_path):
    (config := tmp_path / "config.yaml").write_text(json.dumps(PREEMPT | {"max-per-rank": 2}))
    cluster = await start_cluster(rig, "ascend-simple", "--config", config)
    batch = send(cluster.pd, "batch", "a", 600, True, n=2)
    await until_tokens(cluster.decoders, 20)
    assert (await send(cluster.pd, "chat")).status == 200
    answer = await batch
    assert COMMENT in answer.body
    assert without_comments(answer).texts[0] == right_text("a", 600)
