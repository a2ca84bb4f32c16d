import asyncio
import itertools
import signal

import pytest

from engine_sim.scheduler import Collective
from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question, right_answer, right_text
from tests.support.rig import ROUTES, Client
from tests.support.waiting import settled, until

LONG = {"prompt": "a", "max_tokens": 150, "stream": True}


@pytest.mark.parametrize("which", ["pd", "dp"])
async def test_a_drain_withdraws_and_lets_a_lone_stream_finish(rig, which):
    pd = await rig.pd()
    await rig.sim("prefill", pd_proxy=pd.register)
    node = await rig.node(2, pd=pd)
    await pd.until_serving()
    posting = pd.posting(LONG)
    await until(lambda: any(rank.routes.snapshot()["tokens"] for rank in node.ranks))
    proxy = {"pd": pd, "dp": node}[which]
    draining = asyncio.create_task(proxy.drain())
    await pd.until_serving(False)
    for refused in (await proxy.get("/health"), await proxy.post()):
        assert (refused.status, refused.error) == (503, "the proxy is draining")
    assert (await proxy.get("/live")).status == 200
    await draining
    await proxy.stop()
    assert (await posting).texts == [right_text("a", 150)]


async def test_a_request_that_is_still_being_sent_is_served(start):
    pd = await start()
    reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{")
    await pd.until_status(lambda status: status["buffered_bytes"])
    draining = asyncio.create_task(pd.drain())
    assert not await settled(draining.done)
    assert (await pd.get("/healthcheck")).status == 503
    writer.write(b"}")
    await reader.readuntil(b"decoded")
    await draining
    writer.close()


@pytest.mark.parametrize("link", ["auto", "http"])
async def test_a_rolling_restart_under_load_loses_nothing(rig, link):
    # Streams that cannot be resumed are among them, and nothing that ran may be retried.
    pd = await rig.pd("--link", link, "--max-resumes", 0, "--max-attempts", 1)
    await rig.sim("prefill", pd_proxy=pd.register)
    nodes = [await rig.node(2, pd=pd) for _ in range(2)]
    kinds, answers = itertools.cycle(itertools.product(ROUTES, (True, False))), []

    def all_up(status):
        return [member["state"] for member in status["members"]] == ["up"] * 3

    async def ask_until_stopped():
        while nodes:
            path, stream = next(kinds)
            answer = await pd.post(question(path, "a", 20, stream), path)
            answers.append(answer.texts == [right_answer(path, "a", 20)])

    await pd.until_status(all_up)
    clients = [asyncio.create_task(ask_until_stopped()) for _ in range(6)]
    for node in list(nodes):
        await node.until_status(lambda status: status["in_flight"])
        await node.drain()
        await node.stop()
        await node.start()
        await pd.until_status(all_up)
    nodes.clear()
    await asyncio.gather(*clients)
    assert len(answers) > 6
    assert all(answers)


async def test_the_first_signal_drains_and_the_second_stops(rig):
    engine = await rig.sim("decode", Collective(1, 0.01))
    async with LocalCluster() as cluster:
        nodes = [cluster.dp_proxy(None, "--rank", engine.address) for _ in range(2)]
        postings = []
        for node, limit in zip(nodes, (100, 99999), strict=True):
            await cluster.wait_until(node)
            postings.append(Client(cluster.http, node.port).posting(LONG | {"max_tokens": limit}))
            await until(lambda: engine.routes.snapshot()["requests"] == len(postings))
            node.process.send_signal(signal.SIGTERM)
        assert (await postings[0]).texts == [right_text("a", 100)]
        await until(lambda: "draining 1 requests" in nodes[1].log.read_text())
        assert not postings[1].done()
        nodes[1].process.send_signal(signal.SIGTERM)
        message = (await postings[1]).events[-1]["error"]["message"]
        assert message.startswith("the proxy is shutting down (request id ")
        assert [await asyncio.to_thread(node.process.wait, 10) for node in nodes] == [0, 0]
