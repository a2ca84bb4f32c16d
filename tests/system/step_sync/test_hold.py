"""`--idle-mode hold`, over real sockets."""

import pytest
import zmq

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.mock_engine import decoded
from tests.support.replies import right_text
from tests.support.waiting import settled, until

pytestmark = pytest.mark.usefixtures("skipping_clock")

HOLD = ("--idle-mode", "hold")
ENDLESS = {"prompt": "endless", "max_tokens": 9999}


async def test_fillers_are_renewed_and_end_with_the_work(rig):
    dp = await rig.node(3, *HOLD, "--filler-tokens", 40, step_time=0.01)
    assert (await dp.post({"prompt": "a", "max_tokens": 100})).texts == [right_text("a", 100)]
    steps = await settled(lambda: stat(dp.ranks, "steps"))
    assert len(set(steps)) == 1
    assert steps[0] < 110
    assert stat(dp.ranks, "open") == [0] * 3
    sent = (await dp.status())["step_sync"]
    assert sent["fillers"] >= 2 * 3
    assert sent["idle_requests"] < 50


async def test_a_filler_on_the_wire_gives_way_to_real_work(rig):
    first, second = ranks = [await rig.mock() for _ in range(2)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), *HOLD)
    await dp.until_serving()
    postings = [dp.posting(ENDLESS)]
    real = await first.next_request()
    await rig.peer(zmq.PUSH, dp.notify).send(info="notify_step", http_address=first.address)
    filler = await second.next_request()
    assert filler.json == {"prompt": "hi", "max_tokens": 256, "temperature": 0, "ignore_eos": True}
    assert filler.headers["x-request-id"].startswith("dp_idle_")
    postings.append(dp.posting(ENDLESS))
    await until(filler.closed.is_set)
    [other] = await until(lambda: [r for r in second.requests if r.json == ENDLESS])
    for request, posting in zip((real, other), postings, strict=True):
        decoded(request)
        assert (await posting).status == 200


async def test_a_rank_that_falls_empty_gets_a_filler(rig):
    dp = await rig.node(2, *HOLD, step_time=0.01)
    endless = dp.posting(ENDLESS)
    await dp.until_status(lambda status: status["step_sync"]["fillers"] == 1)
    assert (await dp.post({"prompt": "b", "max_tokens": 5})).texts == [right_text("b", 5)]
    await dp.until_status(lambda status: status["step_sync"]["fillers"] >= 2)
    endless.cancel()
    await settled(lambda: stat(dp.ranks, "steps"))
    assert stat(dp.ranks, "open") == [0, 0]


async def test_one_token_requests_stand_in_for_a_refused_filler(rig):
    dp = await rig.node(2, *HOLD)
    for rank in dp.ranks:
        rank.routes.faults.add(Fault("refuse", target="idle_requests"))
    assert (await dp.post({"prompt": "a", "max_tokens": 20})).texts == [right_text("a", 20)]
    assert (await dp.status())["step_sync"]["idle_failures"] == 1


async def test_stock_ranks_get_no_fillers(rig):
    ranks = [await rig.sim("decode") for _ in range(2)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), *HOLD)
    await dp.until_serving()
    assert (await dp.post({"prompt": "a", "max_tokens": 80})).texts == [right_text("a", 80)]
    assert stat(ranks, "idle_requests") == [0, 0]
