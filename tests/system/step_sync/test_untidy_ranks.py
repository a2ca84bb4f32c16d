"""Ranks that announce too much, too little or too late, over real sockets."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import right_text
from tests.support.waiting import settled, until

pytestmark = pytest.mark.usefixtures("skipping_clock")

WRONG_FLAG = "--notifies-per-step is evidently wrong"


@pytest.fixture(params=["token", "hold"])
def mode(request):
    return ("--idle-mode", request.param)


async def serves(dp, tokens):
    return (await dp.post({"prompt": "a", "max_tokens": tokens})).texts == [right_text("a", tokens)]


async def comes_to_rest(dp):
    await until(lambda: not any(stat(dp.ranks, "open")), seconds=20)
    return len(set(await settled(lambda: stat(dp.ranks, "steps")))) == 1


@pytest.mark.parametrize(
    ("flags", "numbered"),
    [(("--notifies-per-step", 4), False), ((), True)],
    ids=["flag", "numbers"],
)
async def test_each_workers_announcement_is_the_same_step(rig, caplog, flags, numbered):
    dp = await rig.node(3, *flags, step_time=0.01, notifies_per_step=4, numbers_steps=numbered)
    assert await serves(dp, 50)
    assert await comes_to_rest(dp)
    assert (await dp.status())["step_sync"]["steps_heard"] == sum(stat(dp.ranks, "steps")) < 160
    assert WRONG_FLAG not in caplog.text


@pytest.mark.parametrize(("flag", "truth"), [(1, 4), (2, 1)])
async def test_a_wrong_count_of_workers_is_pointed_out(rig, caplog, flag, truth):
    dp = await rig.node(2, "--notifies-per-step", flag, step_time=0.01, notifies_per_step=truth)
    posting = dp.posting({"prompt": "a", "max_tokens": 9999})
    await until(lambda: f"{WRONG_FLAG}: ranks announce each step about {truth} " in caplog.text, 30)
    posting.cancel()


async def test_spare_steps_die_down(rig, mode):
    dp = await rig.node(4, *mode, step_time=0.01, spare_step=True)
    for tokens in (1, 6, 7):
        assert await serves(dp, tokens)
        await settled(lambda: stat(dp.ranks, "steps"))


async def test_a_rank_that_waits_for_kv_holds_up_neither_the_others_nor_itself(rig, mode):
    dp = await rig.node(2, *mode)
    for rank in dp.ranks:
        rank.routes.faults.add(Fault("delay", seconds=0.5))
    waiting = dp.posting({"prompt": "late", "max_tokens": 5})
    await until(lambda: sum(stat(dp.ranks, "open")) == 1)
    for rank in dp.ranks:
        rank.routes.faults.clear()
    assert await serves(dp, 30)
    assert (await waiting).texts == [right_text("late", 5)]
    assert await comes_to_rest(dp)


@pytest.mark.parametrize("numbered", [False, True], ids=["plain", "numbered"])
@pytest.mark.parametrize("loser", [0, 1])
async def test_the_counts_recover_from_a_lost_announcement(rig, mode, loser, numbered):
    dp = await rig.node(2, *mode, step_time=0.02, numbers_steps=numbered)
    posting = dp.posting({"prompt": "a", "max_tokens": 40})
    await until(lambda: min(stat(dp.ranks, "steps")) > 3)
    dp.ranks[loser].routes.faults.add(Fault("lost_announcement"))
    assert (await posting).texts == [right_text("a", 40)]
    for _ in dp.ranks:
        assert await serves(dp, 3)
    assert await comes_to_rest(dp)


async def test_a_rank_that_restarts_in_mid_step_rejoins(rig, mode):
    dp = await rig.node(3, *mode, numbers_steps=True)
    posting = dp.posting({"prompt": "a", "max_tokens": 9999})
    await until(lambda: min(stat(dp.ranks, "steps")) > 20)
    old = next(rank for rank in dp.ranks if rank.routes.snapshot()["idle_requests"])
    await old.stop()
    assert (await posting).status == 503
    dp.ranks.remove(old)
    dp.ranks.append(await rig.rank(dp, dp.collective, port=old.port, numbers_steps=True))
    await dp.until_serving()
    for _ in dp.ranks:
        assert await serves(dp, 5)
    await until(lambda: not any(stat(dp.ranks, "open")), seconds=20)


async def test_a_stuck_group_names_the_missing_rank_and_is_withdrawn(rig, mode):
    pd = await rig.pd()
    dp = await rig.node(3, *mode, "--stuck-after", 0.5, pd=pd)
    await pd.until_members({dp.address: "up"})
    posting = dp.posting({"prompt": "a", "max_tokens": 9999})
    await until(lambda: min(stat(dp.ranks, "steps")) > 3)
    stuck = dp.ranks[2]
    stuck.routes.faults.add(Fault("stuck"))
    answer = await posting
    assert (answer.status, "stuck in a step" in answer.body.decode()) == (503, True)
    assert (await dp.status())["step_sync"]["missing_ranks"] == [stuck.address]
    await pd.until_status(lambda status: stuck.address in status["members"][0]["reason"])
    stuck.routes.faults.clear()
    await pd.until_members({dp.address: "up"})
    assert await serves(dp, 5)
