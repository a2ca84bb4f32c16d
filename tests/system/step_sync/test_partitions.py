"""A group stands or falls as one, whichever of its connections go silent."""

import asyncio
import signal
from contextlib import AsyncExitStack

import pytest
import zmq

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.mock_engine import decoded, prefilled
from tests.support.network import BOTH_WAYS, TO_SERVER, Relay, shorten_timers
from tests.support.rig import Client
from tests.support.waiting import settled, until

RELAYS = "127.0.0.2"


@pytest.fixture
async def start_group(rig, monkeypatch):
    """Each node has a `relay` in front of its group port."""
    shorten_timers(monkeypatch)
    monkeypatch.setattr("dp_proxy.step_sync.peer_channel._EXPIRY", 0.6)
    monkeypatch.setattr("dp_proxy.step_sync.monitor._TICK", 0.05)

    async def start(size, silent_from_the_start=False):
        pd, nodes = await rig.pd("--link", "http"), []
        for _ in range(size):
            port, advertised, rank = free_port(), free_port(), await rig.mock(decoded)
            relay = await relays.enter_async_context(Relay(port, RELAYS))
            if silent_from_the_start and not nodes:
                relay.silence()
            await relays.enter_async_context(Relay(advertised, RELAYS))
            flags = ("--group", "g", "--group-nodes", size, "--group-port", port)
            flags += ("--port", advertised, "--advertise", f"{RELAYS}:{advertised}")
            node = await rig.dp("--rank", rank.address, *flags, pd=pd)
            node.url, node.relay = f"http://127.0.0.1:{advertised}", relay
            nodes.append(node)
        return pd, nodes

    async with AsyncExitStack() as relays:
        yield start


async def until_all_are(pd, nodes, state):
    await pd.until_status(
        lambda status: [m["state"] for m in status["members"]] == [state] * len(nodes)
    )


@pytest.mark.parametrize(
    ("size", "deaf", "ways", "old_too"),
    [(2, 0, BOTH_WAYS, False), (2, 1, TO_SERVER, True), (3, 1, TO_SERVER, False)],
)
async def test_all_withdraw_while_one_node_hears_no_one(
    start_group, caplog, size, deaf, ways, old_too
):
    pd, nodes = await start_group(size)
    await until_all_are(pd, nodes, "up")
    caplog.clear()
    relay = nodes[deaf].relay
    relay.silence(ways)
    await until_all_are(pd, nodes, "standby")
    assert "it hears only" in (await nodes[deaf - 1].status())["reason"]
    # New connections hang too, and are given up in their turn.
    await until(lambda: len(relay.connections) >= 3 * (size - 1))
    assert "serving: all" not in caplog.text
    relay.mend(old_too)
    await until_all_are(pd, nodes, "up")
    assert await settled(lambda: caplog.text.count("serving: all")) == size


async def test_three_nodes_withdraw_for_one_half_open_connection_and_replace_it(
    start_group, monkeypatch, caplog
):
    monkeypatch.setattr("registry.sockets._PING_TIMEOUT", 1.5)
    pd, nodes = await start_group(3)
    await until_all_are(pd, nodes, "up")
    caplog.clear()
    nodes[0].relay.connections[-1].silence()
    await until(lambda: caplog.text.count("serving: all") == 3)
    await until_all_are(pd, nodes, "up")


async def test_a_group_that_starts_in_a_partition_waits_for_its_end(start_group, caplog):
    pd, nodes = await start_group(2, silent_from_the_start=True)
    await nodes[1].until_status(lambda status: "it hears only 1 of the 2" in status["reason"])
    assert "serving: all" not in caplog.text
    nodes[0].relay.mend(old_too=False)
    await until_all_are(pd, nodes, "up")


async def test_a_report_that_was_overtaken_is_ignored(rig):
    port, rank = free_port(), await rig.mock()
    dp = await rig.dp(
        "--rank", rank.address, "--group", "g", "--group-nodes", 2, "--group-port", port
    )
    peer = rig.peer(zmq.XPUB, f"127.0.0.1:{port}")
    await peer.socket.recv()  # the subscription
    node = {"group": "g", "nodes": 2, "http_address": rank.address, "incarnation": "one"}
    node["port"] = free_port()
    await peer.send(node=node, progress={}, sequence=7)
    await peer.send(node=node | {"fault": "old news"}, progress={}, sequence=6)
    await peer.send(b"\xc1")
    status = await dp.until_status(lambda status: status["dropped_messages"]["malformed"])
    assert [peer["fault"] for peer in status["group"]["peers"]] == [""]
    await peer.send(node=node | {"fault": "news"}, progress={}, sequence=8)
    await dp.until_status(lambda status: "news" in status["reason"])


async def test_a_node_that_was_paused_until_all_had_given_it_up_comes_back(rig):
    prefiller = await rig.mock(prefilled)
    async with LocalCluster() as cluster:
        pd = cluster.pd_proxy("--prefill", prefiller.address, "--lease", 2)
        flags = ("--group", "g", "--group-nodes", 2, "--heartbeat", 0.3)
        ranks = [await rig.mock(decoded) for _ in range(2)]
        paused, other = [cluster.dp_proxy(pd, "--rank", rank.address, *flags) for rank in ranks]
        await cluster.wait_until(pd)
        front_door = Client(cluster.http, pd.port)
        await front_door.until_decoders_use("link")
        paused.process.send_signal(signal.SIGSTOP)
        try:
            await front_door.until_members({prefiller.address: "up", other.address: "standby"})
        finally:
            paused.process.send_signal(signal.SIGCONT)
        await front_door.until_status(lambda status: len(status["members"]) == 3)
        await front_door.until_decoders_use("link")
        answers = await asyncio.gather(*(front_door.post() for _ in range(4)))
        assert [answer.texts for answer in answers] == [["decoded"]] * 4
