"""Step sync against ranks that are separate processes, and meet in torch.distributed."""

import asyncio
import sys

import pytest

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, free_port
from tests.support.replies import right_text
from tests.support.rig import Client
from tests.support.waiting import settled, until

RANKS = 4


@pytest.fixture
async def cluster():
    async with LocalCluster() as cluster:
        yield cluster
        cluster.check_running()


async def start_group(cluster, mode, node_count):
    flags = ["--dp-size", RANKS // node_count, "--idle-mode", mode, "--drain-timeout", 1]
    if node_count > 1:
        flags += ["--group", "gloo", "--group-nodes", node_count]
    front_door, nodes, ranks = cluster.pd_proxy(), [], []
    for _ in range(node_count):
        notify = free_port()
        nodes.append(node := cluster.dp_proxy(front_door, *flags, "--notify-port", notify))
        for _ in range(RANKS // node_count):
            port = free_port()
            command = [sys.executable, "-m", "tests.gloo.rank", cluster.directory / "store"]
            command += [len(ranks), RANKS, port]
            command += [f"{LOOPBACK}:{node.register_port}", f"{LOOPBACK}:{notify}"]
            ranks.append(cluster.start("rank", command, port, env={"GLOO_SOCKET_IFNAME": "lo"}))
    for node in nodes:
        await cluster.wait_until(node)
    return ([Client(cluster.http, each.port) for each in services] for services in (nodes, ranks))


async def counts(ranks, name):
    return [(await rank.get("/sim/stats")).json[name] for rank in ranks]


async def serves(node, tokens):
    answer = await node.post({"prompt": "a", "max_tokens": tokens})
    return answer.texts == [right_text("a", tokens)]


async def test_without_idle_requests_a_lone_request_stalls(cluster):
    [node], ranks = await start_group(cluster, "off", node_count=1)
    lone = asyncio.create_task(serves(node, 5))
    await node.until_status(lambda status: status["step_sync"]["steps_heard"])
    assert await settled(lambda: counts(ranks, "steps")) == [0] * RANKS
    assert not lone.done()
    # So it was the collective that held it.
    assert all(await asyncio.gather(lone, *(serves(node, 5) for _ in range(RANKS - 1))))


@pytest.mark.parametrize("node_count", [1, 2])
@pytest.mark.parametrize("mode", ["token", "hold"])
async def test_with_them_requests_finish_alone_and_together(cluster, mode, node_count):
    nodes, ranks = await start_group(cluster, mode, node_count)
    for node in nodes:
        assert await serves(node, 300)
    racing = (serves(nodes[tokens % node_count], tokens) for tokens in (1, 8, 31, 60, 90))
    assert all(await asyncio.gather(*racing))

    async def is_empty():
        return not any(await counts(ranks, "open"))

    await until(is_empty)
    assert len(set(await settled(lambda: counts(ranks, "steps")))) == 1
