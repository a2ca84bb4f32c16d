"""The tests' own clock, and `settled()`, which relies on it."""

import asyncio
import sys
import time

import pytest
import zmq

from dp_proxy.step_sync.thread import LoopThread
from proxy_core.freezes import OwnFreezes
from registry import clock
from tests.support.clock import advance, skipping, spend
from tests.support.waiting import settled

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux skips idle time")


async def test_timers_fire_in_order_and_each_at_its_time():
    async with skipping():
        loop, began, fired = asyncio.get_running_loop(), clock.now(), []
        for seconds in (100, 0.25, 7, 101):
            loop.call_later(seconds, lambda: fired.append(clock.now() - began))
        loop.call_later(1, fired.append, "cancelled").cancel()
        await asyncio.sleep(100.5)  # longer than a test may really take
    assert fired == pytest.approx([0.25, 7, 100], abs=0.01)


async def test_time_runs_on_from_where_it_was_skipped_to():
    began, fired = clock.now(), asyncio.Event()
    asyncio.get_running_loop().call_later(10.2, fired.set)
    await advance(10)
    await fired.wait()
    assert clock.now() - began > 10.1


async def test_time_stands_still_while_the_process_waits_for_a_core(skipping_clock):
    began = clock.now()
    time.sleep(0.05)
    assert 0 < clock.now() - began < 0.01


async def test_a_task_that_never_rests_does_not_stop_time(skipping_clock):
    timer = asyncio.create_task(asyncio.sleep(0.02))
    while not timer.done():
        await asyncio.sleep(0)
    assert timer.result() is None


async def test_no_timeout_overtakes_bytes_that_are_on_their_way(skipping_clock, rig):
    engine = await rig.sim("decode")
    server = rig.peer(zmq.PAIR, bind="127.0.0.1:*")
    client = rig.peer(zmq.PAIR, server.socket.last_endpoint.decode().removeprefix("tcp://"))
    for number in range(100):
        async with asyncio.timeout(0.1):
            await client.send(number=number)
            assert await server.receive() == {"number": number}
            assert (await engine.client.get("/health")).status == 200


async def test_the_loop_of_another_thread_keeps_the_same_time():
    thread, ticks = LoopThread("ticker"), []

    async def tick():
        while not (await asyncio.wait([thread.stopping], timeout=1))[0]:
            ticks.append(clock.now())

    async with skipping():
        running = asyncio.create_task(thread.run(tick))
        await asyncio.sleep(5.5)
        running.cancel()
        await asyncio.wait([running])
    assert len(ticks) == 5


async def test_skipped_time_is_no_freeze_but_spent_time_is(skipping_clock):
    freezes, began = OwnFreezes(), clock.now()
    watching = asyncio.create_task(freezes.run())
    await advance(10)
    assert not freezes.any_since(began)
    spend(10)
    assert freezes.any_since(began)
    watching.cancel()


async def test_a_cluster_notices_nothing(skipping_clock, rig, caplog):
    pd = await rig.pd("--prefill", (await rig.sim("prefill")).address, "--probe-interval", 1)
    await rig.node(2, "--probe-interval", 1, pd=pd)
    await pd.until_decoders_use("link")
    await settled(lambda: len(caplog.records))
    caplog.clear()
    await advance(20)  # longer than a registration lasts
    assert [record.getMessage() for record in caplog.records] == []
    assert (await pd.post()).status == 200


async def test_time_is_not_skipped_beside_another_process():
    child = await asyncio.create_subprocess_exec("sleep", "60")
    began = time.monotonic()
    await advance(0.2)
    child.kill()
    assert time.monotonic() - began > 0.19
    await child.wait()


@pytest.mark.parametrize("delay", [0.25, 0.4, 1])
async def test_settled_sees_an_action_that_comes_late(delay):
    actions = []
    asyncio.get_running_loop().call_later(delay, actions.append, "late")
    assert await settled(lambda: len(actions)) == 1
