"""A role has no member for a moment."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.replies import question, right_answer
from tests.support.rig import CHAT
from tests.support.waiting import until
from tests.system.failures.conftest import handle_for

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def restart(rig, cluster, engine):
    await engine.stop()
    await cluster.pd.until_serving(False)
    assert (await cluster.pd.post()).status == 503
    await rig.sim(engine.config.role, port=engine.port)


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_streams_and_queued_requests_wait_for_a_decoder(rig, way):
    cluster = await start_cluster(rig, "nixl", "--max-per-rank", 4, way=way)
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=3, times=-1))
    postings = [cluster.pd.posting(question(CHAT, str(n), 9, True), CHAT) for n in range(8)]
    await cluster.pd.until_status(lambda status: status["waiting"]["decoder"] == 4)
    await until(lambda: cluster.decoded("tokens") >= 12)
    await restart(rig, cluster, cluster.decoders[0])
    for number, posting in enumerate(postings):
        assert (await posting).texts == [right_answer(CHAT, str(number), 9)]


async def test_requests_wait_for_a_prefiller(rig):
    cluster = await start_cluster(rig, "nixl", "--max-per-prefiller", 2)
    cluster.prefillers[0].routes.faults.add(Fault("hang", times=-1))
    postings = [cluster.pd.posting(question(CHAT, str(n)), CHAT) for n in range(24)]
    await cluster.pd.until_status(lambda status: status["waiting"]["prefiller"] == 22)
    await restart(rig, cluster, cluster.prefillers[0])
    for number, posting in enumerate(postings):
        assert (await posting).texts == [right_answer(CHAT, str(number))]


async def test_a_resume_waits_for_a_prefiller(rig):
    cluster = await start_cluster(rig, "nixl")
    cluster.decoders[0].routes.faults.add(Fault("hang", after_tokens=3))
    posting = cluster.pd.posting(question(CHAT, "a", stream=True), CHAT)
    await until(lambda: cluster.decoded("tokens") >= 3)
    await cluster.prefillers[0].stop()
    await restart(rig, cluster, cluster.decoders[0])
    await rig.sim("prefill", port=cluster.prefillers[0].port)
    assert (await posting).texts == [right_answer(CHAT, "a")]


async def test_the_wait_ends(start, prefillers, decoders):
    prefillers[0].answer = None
    pd = await start("--outage-grace", 0.2, "--max-per-rank", 1, only_one=True)
    running, waiting = pd.posting(), pd.posting()
    await pd.until_status(lambda status: status["waiting"]["decoder"] == 1)
    decoders[0].health = 503
    [done], _ = await asyncio.wait([running, waiting], return_when=asyncio.FIRST_COMPLETED)
    assert (done.result().status, "no decode engine is serving" in done.result().error) == (
        503,
        True,
    )
    (await prefillers[0].next_request()).reply({}, 400)


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_the_last_decoder_finishes_what_was_being_prefilled(start, prefillers, way):
    prefillers[0].answer = None
    pd = await start("--outage-grace", 0, way=way, only_one=True)
    posting = pd.posting()
    prefill = await prefillers[0].next_request()
    drain = {"instances": (await pd.status())["members"][1]["address"]}
    assert (await pd.post(drain, "/instances/drain")).json["empty"] is False
    if way != "plain":
        await pd.nodes[0].until_serving(False)
    assert (await pd.post()).status == 503
    handle_for(prefill)
    assert (await posting).texts == ["decoded"]
