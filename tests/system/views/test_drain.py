import asyncio
import signal
import sys

import pytest

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.mock_engine import prefilled
from tests.support.replies import DONE, event, right_text
from tests.support.waiting import until


@pytest.fixture
async def decoder(rig):
    """A decoder with two front doors, and an open stream from the second."""
    prefiller, decoder = await rig.mock(prefilled), await rig.mock()
    flags = ("--prefill", prefiller.address, "--decode", decoder.address, "--admin-key", "k")
    decoder.doors = [await rig.pd(*flags) for _ in range(2)]
    for door in decoder.doors:
        await door.until_serving()
    decoder.flags = ["--admin-key", "k", *(f"--url={door.url}" for door in decoder.doors)]
    posting = decoder.doors[1].posting({"prompt": "a", "stream": True})
    request = await decoder.next_request()
    request.start_stream()
    request.chunk(event({"choices": [{"index": 0, "text": "whole "}]}))

    async def finish():
        if not posting.done():
            last = {"index": 0, "text": "reply", "finish_reason": "stop"}
            request.end_stream(event({"choices": [last]}) + DONE)
        return await posting

    decoder.finish = finish
    yield decoder
    await finish()


async def states(decoder):
    statuses = [await door.status() for door in decoder.doors]
    return [m["state"] for status in statuses for m in status["members"] if m["role"] == "decode"]


async def test_it_waits_for_a_stream_at_any_front_door_and_can_be_undone(decoder, lockstep):
    draining = asyncio.create_task(lockstep("drain", decoder.address, *decoder.flags))
    await until(lambda: f"{decoder.doors[1].address}: draining, 1 open" in lockstep.printed())
    assert await states(decoder) == ["drained", "drained"]
    assert not draining.done()
    assert (await decoder.finish()).texts == ["whole reply"]
    result = await draining
    assert result.status == 0
    assert f"{decoder.address} is empty" in result.out

    assert (await lockstep("drain", decoder.address, "--undo", *decoder.flags)).status == 0
    assert await states(decoder) == ["up", "up"]


async def test_after_a_timeout_the_member_stays_drained(decoder, lockstep):
    result = await lockstep("drain", decoder.address, "--timeout", 0.6, *decoder.flags)
    assert f"not empty after 0.6 s; {decoder.address} stays drained" in result.error
    assert await states(decoder) == ["drained", "drained"]


async def test_after_ctrl_c_the_member_stays_drained(decoder):
    async with LocalCluster() as cluster:
        command = (sys.executable, "-m", "lockstep_cli", "drain", decoder.address, *decoder.flags)
        drain = cluster.start("drain", command)
        await until(lambda: "1 open request" in drain.log.read_text(), seconds=30)
        drain.process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(drain.process.wait, 10) == 130
        assert "stays drained" in drain.log.read_text().splitlines()[-1]


async def test_a_front_door_that_restarts_is_told_again(decoder, lockstep):
    draining = asyncio.create_task(lockstep("drain", decoder.address, *decoder.flags))
    await until(lambda: "1 open request" in lockstep.printed())
    await decoder.doors[0].stop()
    await until(lambda: "still trying" in lockstep.printed())
    await decoder.finish()
    await until(lambda: f"{decoder.doors[1].address}: empty" in lockstep.printed())
    assert not draining.done()
    await decoder.doors[0].start()
    assert (await draining).status == 0
    assert await states(decoder) == ["drained", "drained"]


async def test_refusals_take_one_line_that_says_what_stays_drained(decoder, lockstep):
    door, nobody = decoder.doors[0], f"127.0.0.1:{free_port()}"
    for undo in ((), ("--undo",)):
        unknown = (await lockstep("drain", nobody, *undo, *decoder.flags)).error
        assert f"{door.address} answered 4" in unknown
        assert "stays drained" not in unknown
    assert "answered 401" in (await lockstep("drain", decoder.address, "--url", door.url)).error
    assert await states(decoder) == ["up", "up"]
    partly = (await lockstep("drain", decoder.address, *decoder.flags, "--url", nobody)).error
    assert f"cannot reach {nobody}" in partly
    assert f"stays drained at {door.address}" in partly


async def test_a_node_can_be_stopped_once_it_is_drained_and_no_request_is_lost(rig, lockstep):
    pd = await rig.pd()
    prefiller = await rig.sim("prefill", pd_proxy=pd.register)
    leaving, staying = [await rig.node(2, pd=pd) for _ in range(2)]
    await pd.until_members({member.address: "up" for member in (prefiller, leaving, staying)})
    body = {"prompt": "a", "max_tokens": 150, "stream": True}
    postings = [pd.posting(body) for _ in range(4)]
    await leaving.until_status(lambda status: status["in_flight"] == 2)

    assert (await lockstep("drain", leaving.address, "--url", pd.url)).status == 0
    await leaving.stop()
    postings += [pd.posting(body) for _ in range(2)]
    for answer in await asyncio.gather(*postings):
        assert answer.texts == [right_text("a", 150)]
    recovery = (await pd.status())["recovery"]
    assert (recovery["retries"], recovery["resumes"]) == (0, 0)
