"""The parts of a request that is split so that it can give way have one set of weights."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import right_text, without_comments, words
from tests.system.fleet.parts import plain, split, until_held, until_requests
from tests.system.tenants.parts import PREEMPT, send, until_queued, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")


@pytest.mark.parametrize("stream", [True, False])
async def test_they_stay_with_the_first_ones_weights_even_if_those_are_drained(rig, fleet, stream):
    old, new = await rig.sim("decode"), await rig.sim("decode", weights_version=1)
    decoders = [f"{old.address},revision=old", f"{new.address},revision=new"]
    pd = await fleet(plain() | {"decode": decoders} | PREEMPT)
    old.routes.faults.add(Fault("delay", after_tokens=1, seconds=1))
    batch = send(pd, "batch", stream=stream, n=4)
    await until_queued(pd, decoder=1)
    assert (await pd.post({"instances": old.address}, "/instances/drain")).status == 200
    assert (await batch).texts == [right_text("a", 4)] * 4
    assert stat([old, new], "requests") == [4, 0]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_pause_that_waits_lets_them_all_finish(rig, fleet, stream):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT)
    batch = send(pd, "batch", "a", 50, stream, n=4)
    await until_tokens([engine], 5)
    assert (await pd.post(b"", "/pause?mode=wait")).status == 200
    assert (await batch).texts == [right_text("a", 50)] * 4
    await pd.post(b"", "/resume")


@pytest.mark.parametrize("mode", ["keep", "abort"])
async def test_after_another_pause_they_all_begin_anew_or_the_stream_fails(rig, fleet, mode):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT | {"max-per-rank": 2})
    engine.routes.faults.add(Fault("delay"))
    engine.routes.faults.add(Fault("delay", after_tokens=1, seconds=2, times=2))
    whole = send(pd, "batch", n=6)
    await until_tokens([engine], 6)
    await pd.post(b"", f"/pause?mode={mode}")
    if mode == "abort":
        await until_held(pd, 1)
    await pd.post(b"", "/resume")
    assert (await whole).texts == [right_text("a", 4)] * 6
    assert stat([engine], "requests") == [3 + 6]

    engine.routes.faults.add(Fault("delay", after_tokens=1, seconds=2, times=2))
    made, stream = stat([engine], "tokens")[0], send(pd, "batch", stream=True, n=6)
    await until_tokens([engine], made + 2)
    await pd.post(b"", f"/pause?mode={mode}")
    await pd.post(b"", "/resume")
    assert b"a pause may have changed the weights" in without_comments(await stream).body


async def test_the_samples_of_a_prompt_find_it_in_one_prefillers_cache(rig, fleet):
    prefillers, decoder = [await rig.sim("prefill") for _ in range(2)], await rig.sim("decode")
    members = {"prefill": [one.address for one in prefillers], "decode": decoder.address}
    pd = await fleet(members | PREEMPT | {"max-per-rank": 8})
    assert (await send(pd, "chat")).status == 200
    assert (await send(pd, "batch", words(2000), n=8)).texts == [right_text(words(2000), 4)] * 8
    assert stat(prefillers, "requests") == [1, 8]
    assert stat(prefillers, "prompt_tokens_computed")[1] < 2 * 2000


async def test_a_part_that_keeps_failing_does_not_keep_a_pause_waiting(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | PREEMPT)
    engine.routes.faults.add(Fault("delay", after_tokens=1, seconds=1))
    engine.routes.faults.add(refusals := Fault("refuse", status=500, times=100))
    batch = send(pd, "batch", n=3)
    await until_tokens([engine], 1)
    assert (await pd.post(b"", "/pause?mode=wait")).status == 200
    assert refusals.times >= 90
    await pd.post(b"", "/resume")
    assert (await batch).status == 500


@pytest.mark.parametrize("n", [2, 2.0, "2"])
async def test_they_all_try_other_weights_if_the_first_ones_fail(rig, fleet, n):
    old, new = await rig.sim("decode", weights_version=1), await rig.sim("decode")
    decoders = [f"{old.address},revision=old", f"{new.address},revision=new"]
    pd = await fleet(plain() | {"decode": decoders} | PREEMPT)
    old.routes.faults.add(Fault("refuse", status=500, times=20))
    assert (await send(pd, "batch", n=n)).texts == [right_text("a", 4)] * 2
    assert stat([new], "requests") == [2]


async def test_the_prefill_queue_refuses_them_until_one_has_begun(rig, fleet):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    limits = {"max-per-prefiller": 1, "queue-size": 2, "queue-timeout": 2, "max-per-rank": 0}
    pd = await fleet(split(prefiller, decoder) | PREEMPT | limits)
    assert (await send(pd, "batch")).status == 200
    prefiller.routes.faults.add(Fault("hang"))
    first = send(pd, "batch")
    await until_requests(prefiller, 2)
    waiting = [send(pd, "batch", n=2) for _ in range(5)]
    assert [(await one).status for one in waiting] == [429] * 5
    first.cancel()
