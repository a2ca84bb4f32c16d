import asyncio

import pytest
import zmq

from dp_proxy.step_sync.rules import StepSync
from engine_sim.faults import Fault
from engine_sim.scheduler import Collective
from tests.support.cluster import stat
from tests.support.mock_engine import decoded
from tests.support.replies import right_text
from tests.support.waiting import settled, until


async def test_a_lone_request_costs_one_idle_per_step_and_then_all_is_quiet(rig):
    dp = await rig.node(4)
    lone = dp.posting({"prompt": "lone", "max_tokens": 50})
    assert (await lone).texts == [right_text("lone", 50)]
    assert await settled(lambda: stat(dp.ranks, "steps")) == [50] * 4
    assert sorted(stat(dp.ranks, "idle_requests")) == [0, 50, 50, 50]
    assert (await dp.status())["step_sync"]["idle_requests"] == 150


async def test_with_idle_mode_off_a_lone_request_hangs_until_a_peer_has_work(rig):
    dp = await rig.node(2, "--idle-mode", "off")
    lone = dp.posting({"prompt": "lone", "max_tokens": 3})
    await dp.until_status(lambda status: status["step_sync"]["steps_heard"] == 1)
    assert await settled(lambda: (lone.done(), stat(dp.ranks, "steps"))) == (False, [0, 0])
    await dp.post({"prompt": "peer", "max_tokens": 3})
    assert (await lone).texts == [right_text("lone", 3)]


async def test_ranks_that_take_dummy_steps_need_no_idle_requests(rig):
    collective = Collective(2, 0.001, dummy_steps=True)
    ranks = [await rig.sim("decode", collective) for _ in range(2)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks))
    await dp.until_serving()
    for steps in (32, 64):
        assert (await dp.post({"prompt": "lone", "max_tokens": 20})).texts == [
            right_text("lone", 20)
        ]
        assert await settled(lambda: stat(ranks, "steps")) == [steps] * 2
    assert stat(ranks, "idle_requests") == [0, 0]


async def test_requests_of_all_lengths_racing_each_other(rig):
    dp = await rig.node(4)

    async def client(first):
        for tokens in range(first, 12, 2):
            body = {"prompt": f"p{tokens}", "max_tokens": tokens, "stream": tokens % 3 == 0}
            assert (await dp.post(body)).texts == [right_text(f"p{tokens}", tokens)]

    await asyncio.gather(client(1), client(2), client(7))
    await settled(lambda: stat(dp.ranks, "steps"))
    assert stat(dp.ranks, "open") == [0] * 4


@pytest.mark.parametrize("kind", ["refuse", "cut"])
async def test_a_failed_idle_is_sent_again(rig, kind):
    dp = await rig.node(2)
    for rank in dp.ranks:
        rank.routes.faults.add(Fault(kind, times=3, target="idle_requests"))
    assert (await dp.post({"prompt": "a", "max_tokens": 5})).texts == [right_text("a", 5)]
    assert (await dp.status())["step_sync"]["idle_failures"] == 3


async def test_a_rank_that_holds_a_request_without_stepping_is_woken_too(rig):
    dp = await rig.node(2)
    for rank in dp.ranks:
        rank.routes.faults.add(Fault("hang"))
    waiting_for_kv = dp.posting()
    await until(lambda: sum(stat(dp.ranks, "open")) == 1)
    for rank in dp.ranks:
        rank.routes.faults.clear()
    assert (await dp.post({"prompt": "a", "max_tokens": 3})).texts == [right_text("a", 3)]
    waiting_for_kv.cancel()


async def test_a_client_that_leaves_mid_step_leaves_no_rank_waiting(rig):
    dp = await rig.node(3)
    reader, writer = await dp.connect(b'{"prompt": "a", "max_tokens": 9999, "stream": true}')
    await reader.readuntil(b"data: ")
    writer.close()
    await settled(lambda: stat(dp.ranks, "steps"))
    for _ in dp.ranks:
        assert (await dp.post({"prompt": "b", "max_tokens": 2})).texts == [right_text("b", 2)]


async def test_stock_ranks_get_no_idle_requests(rig):
    ranks = [await rig.sim("decode") for _ in range(2)]
    dp = await rig.dp("--rank", ranks[0].address, "--rank", ranks[1].address)
    await dp.until_serving()
    assert (await dp.post({"prompt": "a", "max_tokens": 80})).texts == [right_text("a", 80)]
    assert stat(ranks, "idle_requests") == [0, 0]


async def test_idle_requests_on_the_wire(rig):
    busy, *empty = ranks = [await rig.mock() for _ in range(3)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), "--engine-api-key", "k")
    await dp.until_serving()
    push = rig.peer(zmq.PUSH, dp.notify)
    for _ in range(6):
        await push.send(info="notify_step", http_address=busy.address)
        # Neither is answered before both have arrived.
        for rank, idle in [(rank, await rank.next_request()) for rank in empty]:
            assert idle.json == {"prompt": "hi", "max_tokens": 1, "temperature": 0}
            assert idle.headers["x-request-id"].startswith(f"dp_idle_{rank.address}_")
            assert idle.headers["authorization"] == "Bearer k"
            decoded(idle)
    assert len({idle.connection for idle in empty[0].requests}) == 1
    assert busy.requests == []


async def test_bad_announcements_are_counted_and_stop_nothing(rig):
    dp = await rig.node(2)
    push = rig.peer(zmq.PUSH, dp.notify)
    await push.send(b"\xc1")
    await push.send(info="other")
    await push.send(info="notify_step", http_address="127.0.0.1:9")
    status = await dp.until_status(lambda status: status["step_sync"]["steps_from_strangers"])
    assert status["dropped_messages"] == {"malformed": 1, "oversized": 0, "unknown": 1}
    assert (await dp.post({"prompt": "a", "max_tokens": 2})).texts == [right_text("a", 2)]


async def test_the_proxy_does_not_outlive_its_monitor(rig, monkeypatch, caplog):
    dp = await rig.node(2)
    monkeypatch.setattr(StepSync, "announced", lambda *_: 1 / 0)
    await rig.peer(zmq.PUSH, dp.notify).send(info="notify_step", http_address=dp.ranks[0].address)
    await until(dp.task.done)
    with pytest.RaisesGroup(
        pytest.RaisesExc(RuntimeError, match="monitor died"), allow_unwrapped=True
    ):
        await dp.stop()
    assert "ZeroDivisionError" in caplog.text
    caplog.clear()


async def test_a_rank_left_waiting_in_an_unheard_step_is_freed(rig):
    dp = await rig.node(3)
    await dp.post({"prompt": "a", "max_tokens": 2})
    # As after a crash in mid-step: the counts end up level while two ranks wait for the third.
    await settled(lambda: stat(dp.ranks, "steps"))
    push = rig.peer(zmq.PUSH, dp.notify)
    await push.send(info="notify_step", http_address=dp.ranks[0].address)
    await until(lambda: sum(stat(dp.ranks, "running")) == 2)
    for _ in range(6):
        assert (await dp.post({"prompt": "b", "max_tokens": 3})).texts == [right_text("b", 3)]
    await until(lambda: stat(dp.ranks, "open") == [0] * 3)
