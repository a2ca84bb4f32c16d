"""Groups that span nodes."""

import asyncio

import pytest
import zmq

from engine_sim.faults import Fault
from lockstep_cli.local_cluster import free_port
from tests.support.cluster import stat
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import right_text
from tests.support.rig import PATIENT
from tests.support.waiting import settled, until


def ranks_of(nodes):
    return [rank for node in nodes for rank in node.ranks]


async def serves(dp, tokens=5):
    answer = await dp.post({"prompt": "a", "max_tokens": tokens}, timeout=PATIENT)
    return answer.texts == [right_text("a", tokens)]


async def stock_node(rig, pd, *flags, name="g", nodes=2, answer=decoded):
    rank = await rig.mock(answer)
    dp = await rig.dp(
        "--rank", rank.address, "--group", name, "--group-nodes", nodes, *flags, pd=pd
    )
    dp.ranks = [rank]
    return dp


async def until_reason(dp, words):
    await dp.until_status(lambda status: words in status["reason"])


@pytest.mark.parametrize("mode", ["token", "hold"])
async def test_any_nodes_step_wakes_the_empty_ranks_of_all(rig, mode):
    nodes = await rig.group(3, 2, "--idle-mode", mode, pd=await rig.pd(), step_time=0.005)
    for node in nodes:
        assert await serves(node, 30)
    assert all(await asyncio.gather(*(serves(node, 7 * n + 1) for n, node in enumerate(nodes))))
    assert len(set(await settled(lambda: stat(ranks_of(nodes), "steps")))) == 1
    await until(lambda: not any(stat(ranks_of(nodes), "open")))


async def test_groups_with_other_names_keep_apart(rig):
    pd = await rig.pd()
    ours, theirs = [await rig.group(2, 1, pd=pd, name=name) for name in ("ours", "theirs")]
    assert await serves(ours[0])
    assert stat(ranks_of(theirs), "idle_requests") == [0, 0]
    groups = {member["address"]: member["group"] for member in (await pd.status())["members"]}
    assert [groups[node.address] for node in (*ours, *theirs)] == ["ours"] * 2 + ["theirs"] * 2


async def test_a_group_runs_on_without_its_pd_proxy(rig):
    pd = await rig.pd()
    first, second = await rig.group(2, 2, pd=pd)
    posting = first.posting({"prompt": "a", "max_tokens": 300}, timeout=PATIENT)
    await until(lambda: min(stat(second.ranks, "steps")))
    await pd.stop()
    assert (await posting).texts == [right_text("a", 300)]
    # A PD proxy that has only just started names no peers, and that takes none away.
    await pd.start()
    assert await serves(second, 300)


async def test_a_stock_group_serves_only_while_every_node_is_ready(rig):
    pd = await rig.pd()
    first = await stock_node(rig, pd)
    await until_reason(first, "group 'g' has 1 of its 2 nodes")
    assert (await first.post()).status == 503
    second = await stock_node(rig, pd)
    await pd.until_members({first.address: "up", second.address: "up"})
    second.ranks[0].health = 503
    await until_reason(first, f"node {second.address} of group 'g': 0 of 1 ranks answer")
    await pd.until_status(lambda status: "up" not in {m["state"] for m in status["members"]})
    second.ranks[0].health = 200
    await pd.until_members({first.address: "up", second.address: "up"})


async def test_a_draining_node_withdraws_the_group_and_steps_for_its_requests(rig):
    first, second = await rig.group(2, 2, pd=await rig.pd(), step_time=0.005)
    posting = first.posting({"prompt": "a", "max_tokens": 200}, timeout=PATIENT)
    await until(lambda: min(stat(second.ranks, "steps")))
    draining = asyncio.create_task(second.drain())
    await until_reason(first, f"node {second.address} of group 'g' is draining")
    assert (await first.post()).status == 503
    await draining
    await second.stop()
    assert (await posting).texts == [right_text("a", 200)]


@pytest.mark.parametrize("mode", ["token", "hold"])
async def test_a_node_that_restarts_in_mid_step_rejoins(rig, mode):
    first, second = await rig.group(2, 2, "--idle-mode", mode, pd=await rig.pd())
    posting = first.posting({"prompt": "a", "max_tokens": 9999})
    await until(lambda: min(stat(second.ranks, "steps")) > 20)
    await second.stop()
    assert (await posting).status == 503
    await second.start()
    for node in (first, second) * 2:
        await node.until_serving()
        assert await serves(node)
    await until(lambda: not any(stat(ranks_of([first, second]), "open")), seconds=20)


async def test_a_stuck_rank_is_named_on_every_node(rig):
    nodes = await rig.group(2, 2, "--stuck-after", 0.5, pd=await rig.pd())
    posting = nodes[0].posting({"prompt": "a", "max_tokens": 9999})
    stuck = nodes[1].ranks[0]
    await until(lambda: stuck.routes.snapshot()["steps"] > 3)
    stuck.routes.faults.add(Fault("stuck"))
    assert (await posting).status == 503
    for node in nodes:
        await until_reason(node, f"stuck in a step, waiting for {stuck.address}")
    stuck.routes.faults.clear()
    for node in nodes:
        await node.until_serving()
    assert await serves(nodes[1])


@pytest.mark.parametrize(
    ("sizes", "words"),
    [((2, 2, 2), "--group-nodes is 2, but 3 nodes are in group 'g'"), ((2, 3), "--group-nodes is")],
)
async def test_nodes_that_disagree_with_the_flag_do_not_serve(rig, sizes, words):
    pd = await rig.pd()
    nodes = [await stock_node(rig, pd, nodes=size) for size in sizes]
    await until_reason(nodes[0], words)
    for node in nodes:
        await node.until_serving(False)


async def test_a_surplus_nodes_steps_are_not_the_groups(rig):
    pd = await rig.pd()
    ours = await rig.group(2, 1, pd=pd)
    stranger = await stock_node(rig, pd)
    for node in (*ours, stranger):
        await until_reason(node, "3 nodes are in group")
    push = rig.peer(zmq.PUSH, stranger.notify)
    await push.send(info="notify_step", http_address=stranger.ranks[0].address)
    await stranger.until_status(lambda status: status["step_sync"]["steps_heard"])
    assert await settled(lambda: stat(ranks_of(ours), "idle_requests")) == [0, 0]


async def test_only_nodes_with_the_cluster_key_join_each_other(rig):
    key = ("--cluster-key", "a key that is long enough")
    pd = await rig.pd(*key)
    keyless, first, second = [await stock_node(rig, pd, *flags) for flags in ((), key, key)]
    for node in (first, second):
        await node.until_serving()
    assert [peer["address"] for peer in (await first.status())["group"]["peers"]] == [
        second.address
    ]
    assert (await keyless.status())["group"]["peers"] == []


async def test_bad_messages_on_the_group_port_are_counted_and_stop_nothing(rig):
    pd, port = await rig.pd(), free_port()
    first, _ = await stock_node(rig, pd, "--group-port", port), await stock_node(rig, pd)
    await first.until_serving()
    stranger = rig.peer(zmq.XPUB, f"127.0.0.1:{port}")
    await stranger.socket.recv()  # the subscription
    await stranger.send(b"\xc1")
    await stranger.send(node={"group": 1})
    status = await first.until_status(lambda status: status["dropped_messages"]["malformed"] == 2)
    assert status["serving"]


async def test_a_failing_node_takes_its_group_out_of_the_retry_and_the_rotation(rig):
    prefiller = await rig.mock(prefilled)
    pd = await rig.pd("--prefill", prefiller.address)
    failing = await stock_node(rig, pd, answer=lambda request: request.reply({}, 500))
    partner = await stock_node(rig, pd)
    others = [await stock_node(rig, pd, name="other") for _ in range(2)]
    everyone = (prefiller, failing, partner, *others)
    await pd.until_members({member.address: "up" for member in everyone})
    for number in range(20):
        before = len(failing.ranks[0].requests), len(partner.ranks[0].requests)
        assert (await pd.post({"prompt": f"p{number}"})).status == 200
        after = len(failing.ranks[0].requests), len(partner.ranks[0].requests)
        assert sum(after) - sum(before) <= 1
    states = {member["address"]: member["state"] for member in (await pd.status())["members"]}
    assert [states[member.address] for member in everyone] == ["up", *["ejected"] * 2, "up", "up"]
