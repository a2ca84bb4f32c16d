import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.replies import question, right_answer, right_text
from tests.support.rig import COMPLETIONS, ROUTES
from tests.support.waiting import settled, until
from tests.system.fleet.parts import ASK, RIGHT, all_up, paused, plain, until_held, until_requests

pytestmark = pytest.mark.usefixtures("skipping_clock")

WAYS = ["plain", "link"]


async def until_streaming(pd, decoders, count=1):
    await until(lambda: sum(stat(decoders, "running")) == count)
    await pd.until_status(lambda status: not status["kv_leases"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("connector", ["nixl", "mooncake", "ascend-layerwise"])
async def test_hand_offs_finish_first_and_new_requests_wait(rig, connector, way):
    flags = ("--max-per-rank", 2, "--max-per-prefiller", 1, "--queue-timeout", 30)
    cluster = await start_cluster(rig, connector, *flags, way=way)
    pd, engines = cluster.pd, cluster.prefillers + cluster.decoders
    engines[0].routes.faults.add(Fault("delay", seconds=0.5))
    asked = [pd.posting(ASK) for _ in range(3)]
    await pd.until_status(lambda s: (s["waiting"]["prefiller"], s["waiting"]["decoder"]) == (1, 1))

    assert (await pd.post(b"", "/pause")).json["status"] == "paused"
    assert paused(engines) == [True, True]
    assert stat(engines, "kv_held") == [0, 0]
    # A decoder that has set blocks aside must have them filled.
    begun = 2 if connector == "ascend-layerwise" else 1
    asked.append(pd.posting(ASK))
    status = await until_held(pd, 4 - begun)
    assert (status["paused"], status["oldest_request"]["phase"]) == (True, "paused")
    await pd.until_status(lambda status: "up" not in [m["state"] for m in status["members"]])
    assert [(await pd.get(path)).status for path in ("/health", "/v1/models/simulated")] == [
        200
    ] * 2
    assert (await pd.get("/is_paused")).json == {"is_paused": True}
    assert stat(engines, "requests") == [begun] * 2

    assert (await pd.post(b"", "/resume")).status == 200
    assert [answer.texts for answer in await asyncio.gather(*asked)] == [RIGHT] * 4
    assert await cluster.recovery() == {}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["wait", "keep"])
async def test_open_streams_outlast_a_pause_and_its_deadlines(rig, mode, way):
    cluster = await start_cluster(rig, "nixl", "--stall-timeout", 1, way=way)
    pd, decoders = cluster.pd, cluster.decoders
    asked = [pd.posting(question(path, "a", 400, stream=True), path) for path in ROUTES]
    await until_streaming(pd, decoders, 4)
    assert (await pd.post(b"", f"/pause?mode={mode}")).status == 200
    if mode == "keep":
        await pd.until_status(lambda status: status["oldest_request"]["seconds"] > 2)
    else:
        await asyncio.wait(asked)
    await pd.post(b"", "/resume")
    answers = await asyncio.gather(*asked)
    assert [one.texts for one in answers] == [[right_answer(path, "a", 400)] for path in ROUTES]
    assert await cluster.recovery() == {}


@pytest.mark.parametrize("way", WAYS)
async def test_an_aborted_stream_is_an_error_and_an_unseen_reply_starts_again(rig, way):
    cluster = await start_cluster(rig, "nixl", "--kv-lease", 3, way=way, decoders=2, node_count=2)
    pd = cluster.pd
    streams = [pd.posting(question(path, "a", 9000, stream=True), path) for path in ROUTES]
    whole = pd.posting(question(COMPLETIONS, "a", 1500))
    await until(lambda: cluster.decoded("running") == 5)
    await pd.post(b"", "/pause?mode=abort")
    for answer in await asyncio.gather(*streams):
        assert b'"error"' in answer.body
        assert b"[DONE]" not in answer.body
        assert b"response.completed" not in answer.body
    await until_held(pd, 1)
    await pd.post(b"", "/resume")
    assert (await whole).texts == [right_text("a", 1500)]
    assert (await cluster.recovery()).keys() <= {"retries"}


async def test_a_stream_from_before_a_pause_is_not_resumed_after_it(rig):
    cluster = await start_cluster(rig, "nixl", decoders=2)
    pd = cluster.pd
    stream = pd.posting(question(COMPLETIONS, "a", 9000, stream=True))
    await until_streaming(pd, cluster.decoders)
    await pd.post(b"", "/pause?mode=keep")
    await pd.post(b"", "/resume")
    await cluster.decoders[stat(cluster.decoders, "running").index(1)].stop()
    assert "changed the weights" in (await stream).events[-1]["error"]["message"]


@pytest.mark.parametrize("idle_mode", ["token", "hold"])
async def test_ranks_that_step_together_finish_their_requests(rig, idle_mode):
    pd = await rig.pd("--prefill", (await rig.sim("prefill")).address)
    node = await rig.node(2, "--idle-mode", idle_mode, pd=pd)
    await pd.until_serving()
    stream = pd.posting(question(COMPLETIONS, "a", 100, stream=True))
    await until(lambda: sum(stat(node.ranks, "requests")))
    assert (await pd.post(b"", "/pause")).status == 200
    assert (await stream).texts == [right_text("a", 100)]
    assert (await node.status())["step_sync"]["idle_failures"] == 0
    # This is the end of a drain, and not of a pause.
    await node.post(b"", "/resume")
    assert paused(node.ranks) == [True, True]
    await pd.post(b"", "/resume")
    assert (await pd.post(ASK)).texts == RIGHT


@pytest.mark.parametrize(
    ("query", "sent"),
    [
        ("", "mode=wait"),
        ("?mode=keep&x=1", "mode=keep&x=1"),
        ("?wait_for_inflight_requests=true", "mode=wait"),
        ("?wait_for_inflight_requests=false", "mode=abort"),
        ("?mode=keep&wait_for_inflight_requests=true", "mode=keep"),
        ("?x=1&deployment=default", "x=1&mode=wait"),
    ],
)
async def test_engines_get_the_query(rig, query, sent):
    engines = [await rig.mock(lambda request: request.reply({})) for _ in range(2)]
    keyed = ("--admin-key", "k")
    pd = await rig.pd("--connector", "none", "--decode", engines[0].address, *keyed)
    await rig.dp("--rank", engines[1].address, *keyed, pd=pd)
    await all_up(pd, 2)
    assert (await pd.post(b"", "/pause")).status == 401
    for path in (f"/pause{query}", "/resume"):
        assert (await pd.post(b"", path, {"authorization": "Bearer k"})).status == 200
    for engine in engines:
        assert [request.target for request in engine.requests] == [f"/pause?{sent}", "/resume"]


async def test_one_deployment_is_paused_alone_and_its_queue_is_bounded(rig, fleet):
    a, b = [await rig.sim("decode", model=name) for name in "ab"]
    pd = await fleet({"queue-size": 1, "deployments": {"a": plain(a), "b": plain(b)}})
    for query, status in (("mode=stop", 400), ("deployment=c", 404), ("deployment=a", 200)):
        assert (await pd.post(b"", f"/pause?{query}")).status == status
    held = pd.posting(ASK | {"model": "a"})
    await until_held(pd, 1)
    assert [(await pd.post(ASK | {"model": name})).status for name in "ab"] == [429, 200]
    await pd.post(b"", "/resume")
    assert (await held).texts == RIGHT


async def test_requests_stay_held_if_an_engine_cannot_pause(rig):
    engine = await rig.sim("decode", dev_mode=False)
    pd = await rig.pd("--connector", "none", "--decode", engine.address)
    await all_up(pd)
    answer = await pd.post(b"", "/pause")
    assert (answer.status, "VLLM_SERVER_DEV_MODE" in str(answer.json["reasons"])) == (500, True)
    held = pd.posting(ASK)
    await until_held(pd, 1)
    await pd.post(b"", "/resume")
    assert (await held).texts == RIGHT


async def test_another_front_door_can_hold_its_requests_first(rig):
    engine = await rig.sim("decode")
    pd = await rig.pd("--connector", "none", "--decode", engine.address)
    await all_up(pd)
    await pd.post(b"", "/pause?hold_only=true")
    held = pd.posting(ASK)
    assert await settled(lambda: (paused([engine]), stat([engine], "requests"))) == ([False], [0])
    await pd.post(b"", "/resume")
    assert (await held).texts == RIGHT


async def test_a_resume_ends_a_pause_that_is_still_waiting(rig):
    cluster = await start_cluster(rig, "nixl")
    pd, [prefiller] = cluster.pd, cluster.prefillers
    prefiller.routes.faults.add(Fault("hang"))
    hung = pd.posting(ASK)
    await until_requests(prefiller)
    pausing = pd.posting(b"", "/pause")
    await pd.until_status(lambda status: status["paused"])
    await pd.post(b"", "/resume")
    assert (await pausing).status == 500
    assert (await pd.post(ASK)).texts == RIGHT
    hung.cancel()
