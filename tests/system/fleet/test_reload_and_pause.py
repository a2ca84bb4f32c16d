"""Reloads that come just before a pause, or during one."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_text
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled, until
from tests.system.fleet.parts import ASK, RIGHT, paused, plain, split, until_held, until_requests

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def long_stream(pd, engine, tokens):
    stream = pd.posting(question(COMPLETIONS, "a", tokens, stream=True))
    await until(lambda: stat([engine], "tokens")[0] > 20)
    return stream


async def test_a_renamed_deployments_stream_is_not_resumed_across_a_pause(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet({"deployments": {"a": plain(engine)}})
    stream = await long_stream(pd, engine, 9000)
    await pd.reload({"deployments": {"b": plain(engine)}})
    await pd.post(b"", "/pause?mode=abort&deployment=b")
    await pd.post(b"", "/resume")
    assert "changed the weights" in (await stream).events[-1]["error"]["message"]


async def test_a_member_that_is_dropped_during_a_pause_is_still_resumed(rig, fleet):
    old, new = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet(plain(old))
    stream = await long_stream(pd, old, 500)
    await pd.post(b"", "/pause?mode=keep")
    await pd.reload(plain(new))
    await pd.post(b"", "/resume")
    assert (await stream).texts == [right_text("a", 500)]


@pytest.mark.parametrize("name", ["a", "renamed"])
async def test_held_requests_follow_the_new_file(rig, fleet, name):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet({"deployments": {"a": split(prefiller, decoder)}})
    await pd.post(b"", "/pause")
    held = [pd.posting(ASK)]
    await until_held(pd, 1)
    await pd.reload({"deployments": {name: plain(decoder)}})
    held.append(pd.posting(ASK))
    await until_held(pd, 2)
    assert (await pd.get("/health")).status == 200
    await pd.post(b"", "/resume")
    assert [(await one).texts for one in held] == [RIGHT] * 2
    assert (stat([prefiller], "requests"), paused([prefiller])) == ([0], [False])


async def test_a_dropped_prefiller_feeds_no_request_after_a_pause(rig, fleet):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    pd = await fleet(split(prefiller, decoder, **{"max-per-rank": 1}))
    stream = await long_stream(pd, decoder, 700)
    queued = pd.posting(ASK)
    await pd.until_status(lambda status: status["waiting"]["decoder"])
    await pd.reload({"max-per-rank": 1, "prefill-fallback": True, "decode": decoder.address})
    await pd.post(b"", "/pause")
    await pd.post(b"", "/resume")
    assert [(await one).status for one in (stream, queued)] == [200, 200]
    assert stat([prefiller], "requests") == [1]


async def test_a_deployment_that_is_removed_while_paused_can_be_resumed(rig, fleet):
    a, b = [await rig.sim("decode", model=name) for name in "ab"]
    pd = await fleet({"deployments": {"a": plain(a), "b": plain(b)}})
    await pd.post(b"", "/pause?deployment=a")
    # It names no model, and must not get another one than usual.
    held = pd.posting({"prompt": "hi"})
    await until_held(pd, 1)
    await pd.reload({"deployments": {"b": plain(b)}})
    assert (await pd.get("/is_paused")).json["is_paused"]
    assert (await pd.post(b"", "/resume?deployment=a")).status == 200
    assert ((await held).status, paused([a])) == (200, [False])


async def test_a_shared_engine_waits_for_the_hand_offs_of_both_deployments(rig, fleet):
    first, second, decoder = [await rig.sim(role) for role in ("prefill", "prefill", "decode")]
    pd = await fleet({"deployments": {"a": split(first, decoder), "b": split(second, decoder)}})
    first.routes.faults.add(Fault("stuck"))
    asked = pd.posting(ASK)
    await until_requests(first)
    pausing = pd.posting(b"", "/pause?deployment=b")
    await pd.until_status(lambda status: status["paused"])
    assert await settled(lambda: paused([decoder])) == [False]
    first.routes.faults.clear()
    assert ((await asked).texts, (await pausing).status) == (RIGHT, 200)
    await pd.post(b"", "/resume")


async def test_a_member_that_never_answers_does_not_hold_up_a_resume(rig):
    engine, mute = await rig.sim("decode"), await rig.mock()
    mute.health = None
    members = ("--decode", engine.address, "--decode", mute.address)
    pd = await rig.pd("--connector", "none", *members)
    await pd.until_serving()
    await pd.post(b"", "/pause?hold_only=1")
    held = pd.posting(ASK)
    assert (await pd.post(b"", "/resume")).json["failed"] == [f"http://{mute.address}"]
    assert (await held).texts == RIGHT


async def test_a_paused_deployment_that_a_reload_has_removed_can_only_be_resumed(rig, fleet):
    a, b = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet({"deployments": {"a": plain(a), "b": plain(b)}})
    await pd.post(b"", "/pause?deployment=a")
    await pd.reload({"deployments": {"b": plain(b)}})
    await pd.stop()
    await pd.start()
    assert (await pd.post(b"", "/pause?deployment=a")).status == 404
    assert (await pd.post(b"", "/resume?deployment=a")).status == 200
    assert paused([a]) == [False]
