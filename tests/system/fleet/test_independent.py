import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_text
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, findings


async def until_ranks(pd, *states):
    def has_them(status):
        ranks = status["members"][-1].get("ranks", []) if status["members"] else []
        return status["serving"] and tuple(rank["state"] for rank in ranks) == states

    return await pd.until_status(has_them)


@pytest.fixture
def start(rig):
    async def start(*flags, size=2):
        ranks = [await rig.sim("decode") for _ in range(size)]
        pd = await rig.pd("--prefill", (await rig.sim("prefill")).address, *flags)
        dp = await rig.dp("--independent", *(f"--rank={one.address}" for one in ranks), pd=pd)
        await until_ranks(pd, *["up"] * size)
        return pd, dp, ranks

    return start


@pytest.mark.parametrize("link", ["auto", "http"])
async def test_the_node_serves_while_any_rank_is_up(rig, start, link):
    pd, dp, ranks = await start("--link", link)
    streams = [pd.posting(question(COMPLETIONS, "a", 500, stream=True)) for _ in range(2)]
    await until(lambda: stat(ranks, "running") == [1, 1])
    await pd.until_status(lambda status: not status["kv_leases"])
    await ranks[0].stop()
    assert [one.texts for one in await asyncio.gather(*streams)] == [[right_text("a", 500)]] * 2
    status = await until_ranks(pd, "down", "up")
    assert status["recovery"]["resumes"] == 1
    assert ranks[0].address in findings(status, "down")[0]["problem"]
    assert (await pd.post(ASK)).texts == (await dp.post(ASK)).texts == RIGHT
    await ranks[1].stop()
    await pd.until_serving(False)
    await rig.sim("decode", port=ranks[0].port)
    await until_ranks(pd, "up", "down")


async def test_a_failing_rank_is_avoided_and_then_ejected_alone(start):
    pd, _, ranks = await start("--decode-policy", "least-requests", "--max-attempts", 2, size=3)
    ranks[0].routes.faults.add(Fault("refuse", times=-1))
    for _ in range(12):
        assert (await pd.post(ASK)).texts == RIGHT
    status = await until_ranks(pd, "ejected", "up", "up")
    assert (status["members"][-1]["state"], stat(ranks, "requests")[0]) == ("up", 3)


async def test_one_rank_is_drained_and_stays_so_across_a_restart(start):
    pd, dp, ranks = await start()
    ranks[0].routes.faults.add(Fault("hang"))
    hung = pd.posting(ASK)
    await until(lambda: stat(ranks, "requests") == [1, 0])

    async def progress():
        answer = (await pd.post({"instances": ranks[0].address}, "/instances/drain")).json
        return answer["empty"], answer["open_requests"]

    assert not (await progress())[0]
    await until_ranks(pd, "drained", "up")
    assert await progress() == (False, 1)
    hung.cancel()

    async def is_empty():
        return await progress() == (True, 0)

    await until(is_empty)
    await dp.stop()
    await dp.start()
    await until_ranks(pd, "drained", "up")
    for _ in range(2):
        await pd.post(ASK)
    assert stat(ranks, "requests") == [1, 2]
    await pd.post({"instances": ranks[0].address}, "/instances/add")
    await until_ranks(pd, "up", "up")
    assert (await dp.post(b"", f"/drain?rank={ranks[1].address}")).json["drained"]
    await until_ranks(pd, "up", "drained")
    assert (await dp.post(b"", "/drain?rank=x:1")).status == 404


async def test_a_rank_of_a_group_cannot_be_drained_alone(rig):
    rank = await rig.sim("decode")
    dp = await rig.dp("--rank", rank.address)
    assert "--independent" in (await dp.post(b"", f"/drain?rank={rank.address}")).error
