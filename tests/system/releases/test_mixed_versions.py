"""During a rolling upgrade or a rollback, proxies of two releases meet and share a state file."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack

import pytest

from engine_sim.scheduler import Collective
from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.cluster import stat
from tests.support.network import Relay
from tests.support.replies import Answer, question, right_answer, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, ROUTES, Client
from tests.support.waiting import until

KEY = ("--cluster-key", "correct horse")
RELAY_HOST = "127.0.0.2"
PROMPT, TOKENS, TOKENS_BEFORE_THE_KILL = words(40), 20, 7


@pytest.fixture
async def stack():
    """A test names this before `rig`, so that what it holds outlives the rig's proxies."""
    async with AsyncExitStack() as stack:
        yield stack


async def tapped_node(stack, rig, pd, rank):
    """Make a DP proxy that the front door reaches through relays, which record what it sends."""
    link_port = free_port()
    node = await rig.dp(*KEY, "--rank", rank, "--link-port", link_port, pd=pd, start=False)
    node.http_tap = await stack.enter_async_context(Relay(node.port, RELAY_HOST))
    node.link_tap = await stack.enter_async_context(Relay(link_port, RELAY_HOST))
    node.flags += ["--advertise", node.http_tap.address]
    return node


def sent_through(relay):
    return b"".join(connection.from_client for connection in relay.connections)


async def open_stream(pd, path):
    """Read a stream up to the point where its decoder hangs. Return a task that reads the rest."""
    response = await pd.http.post(pd.url + path, json=question(path, PROMPT, TOKENS, stream=True))
    last_word = right_answer(path, PROMPT, TOKENS_BEFORE_THE_KILL).split()[-1].encode()
    start = b""
    while start.count(b"data: ") < TOKENS_BEFORE_THE_KILL or last_word not in start:
        start += await response.content.readuntil(b"\n\n")
        assert not response.content.at_eof(), start

    async def whole():
        async with response:
            return Answer(response.status, response.headers, start + await response.content.read())

    return asyncio.create_task(whole())


@pytest.mark.parametrize("old", ["dp_proxy", "front_door"])
async def test_streams_are_resumed_over_the_keyed_link(stack, rig, release, working_tree, old):
    front_door_tree, dp_tree = (
        (release, working_tree) if old == "front_door" else (working_tree, release)
    )
    cluster = await stack.enter_async_context(LocalCluster())
    doomed = Client(rig.http, free_port())
    one_decoder = ("--stock", "--prefillers", 0, "--ranks", 1, "--rank-port", doomed.port)
    command = (sys.executable, "-m", "lockstep_cli", "sim", *one_decoder, "--step-time", 0.001)
    doomed_service = cluster.start("decoder", command, doomed.port)
    prefiller, spare = await rig.sim("prefill"), await rig.sim("decode", start=False)
    pd = await rig.pd(*KEY, "--prefill", prefiller.spec, start=False)
    nodes = [await tapped_node(stack, rig, pd, rank.address) for rank in (doomed, spare)]
    await asyncio.gather(front_door_tree.start(pd), *map(dp_tree.start, nodes))
    await cluster.wait_until(doomed_service)

    def linked(status):
        members = status["members"]
        return {m["address"] for m in members if (m["state"], m["transport"]) == ("up", "link")}

    # The spare decoder is not up yet, so both streams begin on the one that will be killed.
    await pd.until_serving()
    await pd.until_status(lambda status: linked(status) == {nodes[0].http_tap.address})
    hang = {"kind": "hang", "after_tokens": TOKENS_BEFORE_THE_KILL, "times": 2}
    assert (await doomed.post(hang, "/sim/faults")).status == 204
    streams = {path: await open_stream(pd, path) for path in (COMPLETIONS, CHAT)}
    await spare.start()
    await pd.until_status(lambda status: len(linked(status)) == 2)
    doomed_service.process.kill()

    for path, stream in streams.items():
        answer = await stream
        assert answer.texts == [right_answer(path, PROMPT, TOKENS)]
        assert answer.usage["completion_tokens"] == TOKENS
    assert (await pd.status())["recovery"]["resumes"] == 2
    # The spare made only the missing tokens, and got their context as KV from the prefiller.
    assert stat([spare], "tokens") == [2 * (TOKENS - TOKENS_BEFORE_THE_KILL)]
    assert stat([spare], "prompt_tokens_computed") == [0]
    for node in nodes:
        assert b"POST " not in sent_through(node.http_tap)
        # ZeroMQ's greeting names the security mechanism, and what follows it is encrypted.
        assert b"CURVE" in sent_through(node.link_tap)
        assert b"/v1/" not in sent_through(node.link_tap)


@pytest.mark.parametrize("first", ["dp_proxies", "front_door"])
async def test_a_cluster_is_upgraded_one_process_at_a_time(rig, release, working_tree, first):
    """Its two nodes form one group, whose ranks register once and cannot step alone."""
    prefiller, collective = await rig.sim("prefill"), Collective(2, 0.001)
    pd = await rig.pd("--prefill", prefiller.spec, start=False)
    group = ("--dp-size", 1, "--group", "g", "--group-nodes", 2, "--heartbeat", 0.3)
    nodes = [await rig.dp(*group, pd=pd, start=False) for _ in range(2)]
    await asyncio.gather(*map(release.start, (pd, *nodes)))
    for node in nodes:
        await rig.rank(node, collective)

    async def check():
        await pd.until_status(
            lambda status: (
                [(m["state"], m["transport"]) for m in status["members"]]
                == [("up", "http"), ("up", "link"), ("up", "link")]
            )
        )
        for path in ROUTES:
            for stream in (True, False):
                answer = await pd.post(question(path, PROMPT, TOKENS, stream), path)
                assert answer.texts == [right_answer(path, PROMPT, TOKENS)]
        # A stream of several choices has no lane.
        answer = await pd.post(question(CHAT, PROMPT, TOKENS, stream=True) | {"n": 2}, CHAT)
        assert answer.texts == [right_answer(CHAT, PROMPT, TOKENS)] * 2
        assert (await pd.status())["recovery"]["retries"] == 0

    await check()
    for proxy in (*nodes, pd) if first == "dp_proxies" else (pd, *nodes):
        await proxy.stop()
        await working_tree.start(proxy)
        await check()


@pytest.mark.parametrize("change", ["upgrade", "rollback"])
async def test_the_other_release_reads_the_whole_state_file(rig, release, working_tree, change):
    writer, reader = (release, working_tree) if change == "upgrade" else (working_tree, release)
    dp = await rig.dp("--dp-size", 2, "--idle-mode", "off", "--drain-timeout", 0.1, start=False)
    state_file = rig.state_dir / f"dp-proxy-{dp.port}.json"

    # Give every key a value other than its default. Without idle requests, a lone request leaves
    # its rank waiting in a step.
    await writer.start(dp)
    collective = Collective(2, 0.001)
    ranks = [await rig.rank(dp, collective) for _ in range(2)]
    addresses = sorted(rank.address for rank in ranks)
    await dp.until_serving()
    posting = dp.posting()
    await until(lambda: state_file.exists() and json.loads(state_file.read_text())["stepping"])
    assert (await dp.ask("POST", "/drain")).json["drained"]
    await dp.stop()
    assert (await posting).status == 503
    saved = json.loads(state_file.read_text())
    assert (sorted(saved["ranks"]), saved["stepping"], saved["drained"]) == (addresses, True, True)

    # These ranks register only once, so the next proxy can know them only from the file.
    await reader.start(dp, "--idle-mode", "token")
    status = await dp.until_members(dict.fromkeys(addresses, "up"))
    assert not status["serving"]
    assert "drained" in status["reason"]
    # It has read `stepping` if it frees the waiting rank before any request comes.
    await until(lambda: all(stat(ranks, "steps")))
    await dp.ask("POST", "/resume")
    await dp.until_serving()
    for _ in ranks:
        assert (await dp.post({"prompt": "a", "max_tokens": 3})).texts == [right_text("a", 3)]
    assert list(rig.state_dir.iterdir()) == [state_file]
