import pytest
import zmq

from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import right_text
from tests.support.waiting import settled, until


async def test_engines_that_heartbeat_need_no_flags(rig):
    pd = await rig.pd("--connector", "p2p-nccl")
    engines = [
        await rig.sim(role, connector="p2p-nccl", pd_proxy=pd.register)
        for role in ("prefill", "decode")
    ]
    await pd.until_serving()
    answer = await pd.post()
    assert answer.texts == [right_text("hi", 16)]
    assert (
        engines[1]
        .routes.recent_ids[0]
        .startswith(
            "___prefill_addr_{}___decode_addr_{}_".format(
                *(engine.kv_address for engine in engines)
            )
        )
    )


@pytest.mark.parametrize(
    ("rank_options", "cause"), [("", "needs rank {}'s KV address"), (",dp=2,kv=a:1", "dp=N")]
)
async def test_a_node_that_cannot_be_addressed_gets_no_work(rig, prefiller, rank_options, cause):
    pd = await rig.pd("--connector", "p2p-nccl", "--prefill", f"{prefiller.address},kv=a:1")
    rank = await rig.mock()
    await rig.dp("--rank", rank.address + rank_options, pd=pd)
    await pd.until_status(lambda status: cause.format(rank.address) in status["reason"])
    assert (await pd.post()).status == 503


async def test_no_kv_address_is_made_up(rig, prefiller, decoder):
    pd = await rig.pd("--connector", "p2p-nccl", "--prefill", prefiller.address)
    original_dp_proxy = rig.peer(zmq.DEALER, pd.register, identity=b"dp_proxy_x")
    await original_dp_proxy.send(type="D", http_address=decoder.address, zmq_address="a:30006")
    status = await pd.until_members({prefiller.address: "standby", decoder.address: "standby"})
    assert all("add ,kv=HOST:PORT" in member["reason"] for member in status["members"])


async def test_ranks_that_announce_steps_are_sent_no_idle_request(rig, caplog):
    cluster = await start_cluster(rig, "p2p-nccl", way="link", decoders=2)
    await cluster.pd.post()
    [node] = cluster.nodes
    steps = rig.peer(zmq.PUSH, node.notify)
    await steps.send(info="notify_step", http_address=cluster.decoders[0].address)
    await until(lambda: "would crash their KV connector" in caplog.text)
    assert await settled(lambda: cluster.decoded("idle_requests")) == 0


async def test_a_dp_proxy_obeys_a_pin_and_a_front_door_drops_a_clients(rig, prefiller):
    prefiller.answer = decoded
    ranks = [await rig.mock(decoded) for _ in range(2)]
    pd = await rig.pd("--connector", "shared-storage", "--prefill", prefiller.address)
    node = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), pd=pd)
    await pd.until_serving()
    for proxy, expected in ((pd, [1, 1]), (node, [1, 3])):
        for kind in ("Require", "Prefer"):
            await proxy.post(headers={f"X-Lockstep-{kind}-Rank": ranks[1].address})
        assert [len(rank.requests) for rank in ranks] == expected
    assert not any("lockstep" in name for request in ranks[1].requests for name in request.headers)
    assert (await node.post(headers={"X-Lockstep-Prefer-Rank": "gone:1"})).status == 200
    assert "rank gone:1" in (await node.post(headers={"X-Lockstep-Require-Rank": "gone:1"})).error
