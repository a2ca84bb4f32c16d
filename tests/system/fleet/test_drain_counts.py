"""A drain says "empty" only when the engine is, whatever has become of its endpoint."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, plain

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def progress(pd, address):
    answer = (await pd.post({"instances": address}, "/instances/drain")).json
    return answer["empty"], answer["open_requests"]


async def stuck_requests(pd, engine, count):
    engine.routes.faults.add(Fault("stuck", times=-1))
    asked = [pd.posting(ASK) for _ in range(count)]
    await until(lambda: stat([engine], "requests") == [count])
    return asked


async def finish(pd, engine, asked, address):
    engine.routes.faults.clear()
    assert [answer.texts for answer in await asyncio.gather(*asked)] == [RIGHT] * len(asked)

    async def is_empty():
        return await progress(pd, address) == (True, 0)

    await until(is_empty)


@pytest.mark.parametrize(
    "change",
    [
        lambda at: {"connector": "none", "decode": [f"{at},revision=v1"]},
        lambda at: {"connector": "none", "decode": [f"{at},dp=2"]},
        lambda at: {"prefill": [at]},
        lambda at: {"deployments": {"b": {"connector": "none", "decode": [at]}}},
    ],
    ids=["revision", "dp", "role", "deployment"],
)
async def test_requests_from_before_a_reload_count(rig, fleet, change):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine))
    asked = await stuck_requests(pd, engine, 4)
    assert (await pd.reload(change(engine.address))).status == 200
    assert await progress(pd, engine.address) == (False, 4)
    await finish(pd, engine, asked, engine.address)


async def test_requests_from_before_it_was_removed_and_added_count(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine))
    asked = await stuck_requests(pd, engine, 4)
    await pd.post({"instances": engine.address}, "/instances/remove")
    await pd.post({"instances": f"{engine.address},revision=v1"}, "/instances/add")
    assert await progress(pd, engine.address) == (False, 4)
    await finish(pd, engine, asked, engine.address)


async def test_waiting_requests_that_will_still_go_there_count(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet({"deployments": {"a": plain(engine, **{"max-per-rank": 1})}})
    asked = await stuck_requests(pd, engine, 1) + [pd.posting(ASK) for _ in range(2)]
    await pd.until_status(lambda status: status["waiting"]["decoder"] == 2)
    await pd.reload({"deployments": {"b": plain(engine)}})
    assert await progress(pd, engine.address) == (False, 3)
    await finish(pd, engine, asked, engine.address)


async def test_a_replaced_dp_proxy_is_not_empty_before_it_has_been_heard(rig, fleet):
    engine, other = await rig.sim("decode"), await rig.pd("--connector", "none")
    pd = await fleet({"connector": "none"})
    dp = await rig.dp("--rank", engine.address, "--pd-proxy", other.register, pd=pd)
    for door in (pd, other):
        await all_up(door, 1)
    asked = await stuck_requests(other, engine, 2)
    await pd.reload({"connector": "none", "decode": [f"{dp.address},revision=v1"]})
    assert (await progress(pd, dp.address))[0] is False
    await finish(pd, engine, asked, dp.address)
