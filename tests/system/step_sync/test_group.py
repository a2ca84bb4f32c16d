import json

import pytest
import zmq

from dp_proxy.step_sync.counts import STALL
from engine_sim.scheduler import Collective
from tests.support.mock_engine import decoded
from tests.support.replies import right_text
from tests.support.waiting import settled, until


async def serves_on_every_rank(dp):
    await dp.until_serving()
    for _ in range((await dp.status())["dp_size"]):
        assert (await dp.post({"prompt": "a", "max_tokens": 3})).texts == [right_text("a", 3)]


def state_file(rig, dp):
    return rig.state_dir / f"dp-proxy-{dp.port}.json"


async def test_decodes_go_round_robin_with_id_and_body_as_they_came(rig):
    ranks = [await rig.mock(decoded) for _ in range(3)]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks))
    await dp.until_serving()
    body = b'{ "prompt": "a",\n "kv_transfer_params": {"remote_host": "p"} }'
    for number in range(6):
        await dp.post(body, headers={"X-Request-Id": str(number)})
    ids = [[request.headers["x-request-id"] for request in rank.requests] for rank in ranks]
    assert ids == [["0", "3"], ["1", "4"], ["2", "5"]]
    assert ranks[0].requests[0].body == body


async def test_it_serves_only_once_every_rank_has_loaded(rig):
    dp, collective = await rig.dp(), Collective(2, 0.001)
    assert "0 of 2 ranks" in (await dp.get("/health")).error
    early, late = await rig.rank(dp, collective), await rig.rank(dp, collective, start=False)
    await dp.until_members({early.address: "up", late.address: "starting"})
    answer = await dp.post()
    assert answer.status == 503
    assert "1 of 2 ranks answer" in answer.error
    assert f"({late.address} is starting" in (await dp.status())["reason"]
    await late.start()
    await serves_on_every_rank(dp)


@pytest.mark.parametrize("same_port", [True, False])
async def test_a_rank_that_dies_mid_stream_breaks_the_group_until_it_is_back(rig, same_port):
    dp = await rig.node(2)
    posting = dp.posting({"prompt": "a", "max_tokens": 9999, "stream": True})
    await until(lambda: dp.ranks[0].routes.snapshot()["steps"] > 3)
    idle, working = sorted(dp.ranks, key=lambda rank: rank.routes.snapshot()["requests"])
    await idle.stop()
    assert "the decode group broke" in (await posting).events[-1]["error"]["message"]
    await dp.until_members({working.address: "up", idle.address: "down"})
    assert (await dp.post()).status == 503

    again = await rig.rank(dp, dp.collective, **({"port": idle.port} if same_port else {}))
    await dp.until_members({working.address: "up", again.address: "up"})
    await serves_on_every_rank(dp)
    saved = json.loads(state_file(rig, dp).read_text())
    assert sorted(saved["ranks"]) == sorted([working.address, again.address])


async def test_streams_on_stock_ranks_outlive_a_neighbour(rig):
    ranks = [await rig.mock(), await rig.mock()]
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks))
    await dp.until_serving()
    posting = dp.posting()
    request = await ranks[0].next_request()
    await ranks[1].stop()
    await dp.until_serving(False)
    decoded(request)
    assert (await posting).texts == ["decoded"]


async def test_a_rank_too_many_stands_by_until_a_seat_is_free(rig, caplog):
    dp = await rig.dp("--dp-size", 1)
    first, second = await rig.mock(decoded), await rig.mock(decoded)
    dealer = rig.peer(zmq.DEALER, dp.register)
    await dealer.send(type="DP", http_address=first.address)
    await dp.until_serving()
    await dealer.send(type="DP", http_address=second.address)
    await dp.until_members({first.address: "up", second.address: "standby"})
    assert "check --dp-size" in caplog.text
    assert [(await dp.post()).status for _ in range(2)] == [200, 200]
    assert second.requests == []
    await first.stop()
    await dp.until_members({second.address: "up"})


async def test_a_restart_under_load_needs_no_new_registration(rig):
    dp = await rig.node(3)
    posting = dp.posting({"prompt": "a", "max_tokens": 9999})
    await until(lambda: dp.ranks[0].routes.snapshot()["steps"] > 3)
    await dp.stop()
    assert (await posting).status == 503
    await dp.start()
    await serves_on_every_rank(dp)


async def test_the_state_file_of_version_1(rig):
    rank, dp = await rig.mock(), await rig.dp("--dp-size", 1)
    await dp.stop()
    rig.state_dir.mkdir()
    state_file(rig, dp).write_text(f'{{"version":1,"ranks":["{rank.address}"]}}\n')
    await dp.start()
    assert (await dp.until_serving())["members"][0]["address"] == rank.address


@pytest.mark.parametrize(
    "content", [b"", b'{"version":1,"ranks":["a:1', b"\xff", b"[]", b'{"version":2}']
)
async def test_a_damaged_state_file_is_a_warning_and_is_kept(rig, caplog, content):
    dp = await rig.dp("--dp-size", 1)
    assert "no state file" in caplog.text
    await dp.stop()
    rig.state_dir.mkdir()
    state_file(rig, dp).write_bytes(content)
    await dp.start()
    await rig.rank(dp, Collective(1, 0.001))
    await serves_on_every_rank(dp)
    assert "ignoring the state file" in caplog.text
    assert state_file(rig, dp).with_suffix(".unreadable").read_bytes() == content


async def test_an_unwritable_state_directory_is_a_warning(rig, caplog):
    rig.state_dir.write_text("a file in the way")
    await serves_on_every_rank(await rig.node(2))
    assert "cannot write the state file" in caplog.text


async def test_with_no_state_file_a_step_is_as_good_as_a_registration(rig, skipping_clock):
    dp = await rig.dp()
    stepping, other = await rig.mock(), await rig.mock()
    await rig.peer(zmq.PUSH, dp.notify).send(info="notify_step", http_address=stepping.address)
    await dp.until_members({stepping.address: "up"})
    await rig.peer(zmq.DEALER, dp.register).send(type="DP", http_address=other.address)
    await dp.until_serving()
    await other.next_request()
    # Neither mock answers, so a recount follows after STALL.
    sent = await settled(lambda: (len(stepping.requests), len(other.requests)), STALL / 2)
    assert sent == (0, 1)


async def test_a_server_on_a_dead_ranks_port_gives_way_to_the_real_rank(rig):
    dp, old = await rig.dp("--dp-size", 1), await rig.mock()
    dealer = rig.peer(zmq.DEALER, dp.register)
    await dealer.send(type="DP", http_address=old.address)
    await dp.until_serving()
    await old.stop()
    await dp.until_serving(False)
    await rig.mock(port=old.port)
    await dp.until_serving()
    real = await rig.mock()
    await dealer.send(type="DP", http_address=real.address)
    await dp.until_members({real.address: "up"})


async def test_after_a_stop_in_mid_step_the_first_request_on_the_waiting_rank_is_served(rig):
    dp = await rig.node(2, "--idle-mode", "off")
    posting = dp.posting()
    await until(lambda: json.loads(state_file(rig, dp).read_text())["stepping"])
    await dp.stop()
    await posting
    await dp.start()
    await dp.stop()  # before it has found out anything
    await dp.start("--idle-mode", "token")
    await serves_on_every_rank(dp)
    await dp.stop()
    assert not json.loads(state_file(rig, dp).read_text())["stepping"]
