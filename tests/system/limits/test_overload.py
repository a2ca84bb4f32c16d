"""A front door that is behind for seconds sheds work. A burst or a pause is not that."""

import asyncio

import pytest

from pd_proxy.admission.overload import Overload
from tests.support.clock import spend
from tests.support.mock_engine import decoded, prefilled
from tests.support.waiting import until


def after(*lags):
    overload = Overload()
    for lag in lags:
        overload.note_lag(lag, 0.25)
    return sum(overload.refuses_next() for _ in range(100))


@pytest.mark.parametrize(
    "lags",
    [[0.02] * 1000, [0.3, 0.8, 0.4, 0.2], [600, 0.4, 0.1], ([17, 0.2] + [0] * 8) * 50],
    ids=["busy", "a burst", "stopped", "stopped again and again"],
)
def test_nothing_is_refused(lags):
    assert not any(after(*lags[:count]) for count in range(min(len(lags), 100) + 1))


def test_seconds_of_lag_shed_more_and_more_but_never_everything():
    assert after(*[0.1] * 8) == 0
    assert 0 < after(*[0.1] * 9) < after(*[0.1] * 12) < after(*[0.1] * 1000) <= 90
    assert after(*[0.2, 0.2, 0.2, 0] * 10, 0.2) > 0


def test_shedding_ends_within_a_second_of_the_lag():
    assert after(*[1] * 1000, 0, 0, 0, 0) == 0


@pytest.fixture
async def slow_loop(skipping_clock):
    """Makes each turn of the loop take this long, as a full core does."""
    loop, seconds = asyncio.get_running_loop(), [0.0]

    async def hog():
        while True:
            spend(seconds[0])
            await asyncio.sleep(0 if seconds[0] else 0.01)

    task = loop.create_task(hog())
    yield lambda value: seconds.__setitem__(0, value)
    task.cancel()


async def test_a_late_front_door_sheds_answers_its_probes_and_recovers(rig, slow_loop):
    engines = (await rig.mock(prefilled)).address, (await rig.mock(decoded)).address
    pd = await rig.pd("--prefill", engines[0], "--decode", engines[1])
    await pd.until_serving()

    async def refusals():
        answers = await asyncio.gather(*(pd.post() for _ in range(10)))
        return [answer for answer in answers if answer.status != 200]

    slow_loop(0.1)
    [refusal, *_] = await until(refusals, seconds=30)
    assert (refusal.status, refusal.headers["retry-after"]) == (429, "1")
    assert "overloaded" in refusal.error
    assert [(await pd.get(path)).status for path in ("/live", "/health")] == [200, 200]
    slow_loop(0)

    async def all_served():
        return not await refusals()

    await until(all_served, seconds=30)


async def test_new_connections_do_not_each_wait_for_a_turn_of_the_loop(rig):
    pd, turns = await rig.pd(), 0

    async def probe():
        reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
        writer.write(b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n")
        assert b" 200 " in await reader.readline()
        writer.close()

    probes = asyncio.gather(*(probe() for _ in range(200)))
    while not probes.done():
        turns += 1
        await asyncio.sleep(0)
    await probes
    assert turns < 100


async def test_a_process_that_was_stopped_refuses_nothing_on_waking(real):
    pd = await real("pd")
    pd.process.suspend()
    try:
        burst = [pd.posting() for _ in range(100)]
        # The pause is the input here: longer than lag must last to count.
        await asyncio.sleep(3.5)
    finally:
        pd.process.resume()
    answers = [*await asyncio.gather(*burst), *[await pd.post() for _ in range(20)]]
    assert {answer.status for answer in answers} == {200}
