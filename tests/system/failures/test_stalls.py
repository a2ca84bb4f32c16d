"""Someone stalls for longer than the KV's lease, and the answer must still be the right one."""

import signal
import sys

import pytest

from engine_sim.faults import Fault
from engine_sim.scheduler import Collective
from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.clock import advance
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded, prefilled
from tests.support.network import Relay
from tests.support.replies import END, event, question, right_answer, words
from tests.support.rig import CHAT, Client
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("skipping_clock")

LEASE = 1.5
TEXT = words(40)
RIGHT = [right_answer(CHAT, TEXT)]
TOKEN = event({"choices": [{"index": 0, "text": "t"}]})
STREAMED = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


async def leased(rig, connector="nixl", **options):
    return await start_cluster(rig, connector, "--kv-lease", LEASE, kv_lease=LEASE, **options)


def ask(pd, stream, text=TEXT, limit=6):
    return pd.posting(question(CHAT, text, limit, stream), CHAT)


@STREAMED
@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("connector", ["nixl", "ascend-mooncake"])
async def test_a_frozen_engine_core(rig, caplog, connector, way, stream):
    cluster = await leased(rig, connector, way=way)
    cluster.decoders[0].routes.faults.add(Fault("stuck"))
    posting = ask(cluster.pd, stream)
    await cluster.pd.until_status(lambda status: status["recovery"]["kv_expired"])
    await until(lambda: cluster.prefilled("kv_expired"))
    cluster.decoders[0].routes.faults.clear()
    assert (await posting).texts == RIGHT
    assert cluster.prefilled("requests") == 2
    assert "may have run out before decode" in caplog.text


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_the_only_decoder_is_waited_for_through_its_pause(rig, way):
    flags = ("--kv-lease", LEASE, "--outage-grace", 0.2)
    cluster = await start_cluster(rig, "nixl", *flags, way=way, kv_lease=LEASE)
    decoder = cluster.decoders[0]
    decoder.routes.faults.add(Fault("delay", seconds=0.2))
    posting = ask(cluster.pd, stream=False)
    await until(lambda: cluster.decoded("open"))
    await decoder.client.post({}, "/pause?mode=keep")
    await advance(1.3 * LEASE)
    await decoder.client.post({}, "/resume")
    assert (await posting).texts == RIGHT


@STREAMED
@pytest.mark.parametrize("way", ["plain", "http"])
async def test_a_nixl_decoder_that_is_merely_full(rig, way, stream):
    cluster = await leased(rig, way=way, max_num_seqs=1)
    # The proxy does not see this one, so only the rank's counters show that it steps.
    occupant = ask(cluster.decoders[0].client, True, "b", 100_000)
    await until(lambda: cluster.decoded("running"))
    posting = ask(cluster.pd, stream)
    await advance(1.6 * LEASE)
    occupant.cancel()
    assert (await posting).texts == RIGHT
    assert await cluster.recovery() == {}


async def test_no_later_request_finds_kv_that_was_read_too_late(rig):
    prefiller, decoder = [await rig.sim(role, kv_lease=LEASE) for role in ("prefill", "decode")]
    async with Relay(decoder.port) as relay:
        engines = ("--prefill", prefiller.address, "--decode", relay.address)
        pd = await rig.pd("--kv-lease", LEASE, "--max-attempts", 1, *engines)
        await pd.until_serving()
        relay.silence()
        posting = ask(pd, stream=True)
        await until(lambda: prefiller.routes.snapshot()["kv_expired"])
        posting.cancel()
        # The first request arrives now, and the decoder does not hear that we have hung up.
        for connection in relay.connections:
            connection.ignore_close()
        relay.mend()
        await until(lambda: prefiller.routes.snapshot()["kv_invalid_reads"])
        await pd.until_serving()
        assert (await ask(pd, stream=True)).texts == RIGHT


@STREAMED
async def test_a_client_that_leaves_a_stalled_decoder_spoils_nothing(rig, stream):
    prefiller, decoder = [await rig.sim(role, kv_lease=3) for role in ("prefill", "decode")]
    async with Relay(decoder.port) as relay:
        engines = ("--prefill", prefiller.address, "--decode", relay.address)
        pd = await rig.pd("--kv-lease", 3, "--probe-interval", 2, *engines)
        await pd.until_serving()
        busy = ask(pd, True, "b", 100_000)
        await pd.until_status(lambda status: status["recent"]["tokens_per_second"])
        relay.silence()
        posting = ask(pd, stream)
        await until(lambda: prefiller.routes.snapshot()["kv_held"])
        await advance(0.5)
        posting.cancel()
        await until(lambda: prefiller.routes.snapshot()["kv_expired"])
        for connection in relay.connections:
            connection.ignore_close()
        relay.mend()
        await until(lambda: prefiller.routes.snapshot()["kv_invalid_reads"])
        busy.cancel()
        await pd.until_serving()
        assert (await ask(pd, stream)).texts == RIGHT


async def test_a_client_that_leaves_a_stepping_decoder_costs_no_cache(rig):
    cluster = await start_cluster(rig, "nixl")
    posting = ask(cluster.pd, False, limit=100_000)
    await until(lambda: cluster.decoded("running"))
    posting.cancel()
    await cluster.pd.until_status(lambda status: status["recovery"]["kv_released"])
    assert await cluster.recovery() == {"kv_released": 1}


async def test_a_request_with_a_good_lease_does_not_use_kv_that_another_read_late(rig):
    prefiller, decoder = [await rig.sim(role, kv_lease=3) for role in ("prefill", "decode")]
    async with Relay(decoder.port) as relay:
        engines = ("--prefill", prefiller.address, "--decode", relay.address)
        pd = await rig.pd("--kv-lease", 3, "--probe-interval", 2, *engines)
        await pd.until_serving()
        relay.silence()
        first = ask(pd, stream=True)
        await advance(1.5)
        early = list(relay.connections)
        second = ask(pd, True, TEXT + " more")
        await until(lambda: prefiller.routes.snapshot()["kv_expired"])
        for connection in early:
            connection.ignore_close()
            connection.mend()
        await until(lambda: prefiller.routes.snapshot()["kv_invalid_reads"])
        relay.mend()
        assert (await first).texts == RIGHT
        assert (await second).texts == [right_answer(CHAT, TEXT + " more")]


async def test_a_full_decoder_that_does_not_renew(rig):
    cluster = await leased(rig, "ascend-mooncake", max_num_seqs=1)
    occupant = ask(cluster.pd, True, "b", 100_000)
    await until(lambda: cluster.decoded("running"))
    posting = ask(cluster.pd, stream=True)
    await advance(1.3 * LEASE)
    occupant.cancel()
    assert (await posting).texts == RIGHT
    assert (await cluster.recovery())["kv_expired"] == 1


@pytest.mark.parametrize("behind_node", [False, True])
@pytest.mark.parametrize("connector", ["nixl", "ascend-mooncake"])
async def test_a_long_reply_beside_a_frozen_rank_is_made_once(rig, connector, behind_node):
    config = {"connector": connector, "kv_lease": LEASE}
    prefiller = await rig.sim("prefill", **config)
    ranks = [await rig.sim("decode", Collective(1, 0.02), **config) for _ in range(2)]
    decoders = [rank.address for rank in ranks]
    if behind_node:
        decoders = [(await rig.dp(*(f"--rank={address}" for address in decoders))).address]
    flags = ("--connector", connector, "--kv-lease", LEASE, "--prefill", prefiller.address)
    pd = await rig.pd(*flags, *(f"--decode={address}" for address in decoders))
    await pd.until_members(dict.fromkeys([prefiller.address, *decoders], "up"))
    ranks[1].routes.faults.add(Fault("stuck"))
    long = ask(pd, False, limit=110)
    await until(lambda: ranks[0].routes.snapshot()["running"])
    frozen = ask(pd, stream=False)
    assert [(await long).texts, (await frozen).texts] == [[right_answer(CHAT, TEXT, 110)], RIGHT]
    assert (await pd.status())["recovery"]["kv_expired"] <= 2
    local = (await pd.status())["local_prefills"]["doubted_kv"]
    assert (
        prefiller.routes.snapshot()["requests"] + local
        == 2 + ranks[1].routes.snapshot()["requests"]
    )


async def test_without_metrics_other_streams_speak_for_the_rank(start, prefillers, decoders):
    decoders[0].answer = None
    pd = await start("--kv-lease", LEASE, only_one=True)
    other = pd.posting({"prompt": "a", "stream": True})
    stream = await decoders[0].next_request()
    stream.start_stream()
    posting = pd.posting()
    waiting = await decoders[0].next_request()
    for _ in range(40):
        stream.chunk(TOKEN)
        await advance(LEASE / 30)
    assert not waiting.closed.is_set()
    # Its health probes still pass, but it has stopped its one stream, and makes no token for us.
    decoders[0].answer, decoders[0].answer_question = decoded, lambda request: None
    assert (await posting).status == 200
    assert (waiting.closed.is_set(), len(prefillers[0].requests)) == (True, 2)
    assert (await pd.status())["local_prefills"]["doubted_kv"] == 1
    other.cancel()


async def test_other_streams_do_not_speak_for_a_request_that_has_not_arrived(
    start, prefillers, decoders
):
    decoders[0].answer, decoders[0].pages["/version"] = None, b'{"version": "0.32.0"}'
    pd = await start("--kv-lease", LEASE, only_one=True)
    other = pd.posting({"prompt": "a", "stream": True})
    stream = await decoders[0].next_request()
    stream.start_stream()
    stream.chunk(TOKEN)
    posting = pd.posting({"prompt": "b", "stream": True})
    headless = await decoders[0].next_request()
    # The client may leave during the retry. Its KV is then released by a request to this decoder.
    decoders[0].answer = decoded

    def is_given_up():
        stream.chunk(TOKEN)
        return headless.closed.is_set()

    await until(is_given_up)
    other.cancel()
    posting.cancel()


async def test_a_chat_that_has_opened_may_hold_the_rest_back(start, prefillers, decoders):
    decoders[0].answer = None
    posting = ask(await start("--kv-lease", LEASE, only_one=True), stream=True)
    request = await decoders[0].next_request()
    request.start_stream()
    request.chunk(event({"choices": [{"index": 0, "delta": {"role": "assistant"}}]}))
    await advance(1.3 * LEASE)
    request.end_stream(END)
    assert ((await posting).status, len(prefillers[0].requests)) == (200, 1)


async def test_a_prefill_that_is_merely_long(rig):
    cluster = await leased(rig)
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=1.3 * LEASE))
    assert (await ask(cluster.pd, stream=True)).texts == RIGHT
    assert await cluster.recovery() == {}


async def test_a_long_first_step_is_not_taken_for_the_last_prefills_end(start, prefillers):
    prefiller = prefillers[0]
    page = b"vllm:num_requests_running 0\nvllm:num_requests_waiting 0\n"
    page += b"vllm:generation_tokens_total %d\n"
    prefiller.pages["/metrics"] = page % 0
    pd = await start("--kv-lease", LEASE, "--probe-interval", 60, only_one=True)
    await pd.post()
    prefiller.answer, prefiller.pages["/metrics"] = None, page % 1
    posting = pd.posting()
    await until(lambda: len(prefiller.requests) == 2)
    await advance(0.9 * LEASE)
    prefiller.answer = prefilled
    prefilled(prefiller.requests[1])
    assert ((await posting).status, len(prefiller.requests)) == (200, 2)


@pytest.mark.parametrize("whole_network", [True, False], ids=["all", "one connection"])
async def test_the_network_holds_the_prefillers_reply(rig, whole_network):
    prefiller, decoder = [await rig.sim(role, kv_lease=LEASE) for role in ("prefill", "decode")]
    async with Relay(prefiller.port) as relay:
        engines = ("--prefill", relay.address, "--decode", decoder.address)
        pd = await rig.pd("--kv-lease", LEASE, *engines)
        await pd.until_serving()
        prefiller.routes.faults.add(Fault("delay", seconds=0.2))
        probes = len(relay.connections)
        posting = ask(pd, stream=True)
        await until(lambda: prefiller.routes.snapshot()["open"])
        (relay if whole_network else relay.connections[probes]).silence()
        await until(lambda: prefiller.routes.snapshot()["kv_expired"])
        relay.mend()
        assert (await posting).texts == RIGHT


async def test_the_front_door_is_stopped():
    async with LocalCluster() as cluster:
        prefill_port, rank_port = free_port(), free_port()
        pd = cluster.pd_proxy(
            "--kv-lease", 3, "--lease", 2, "--prefill", f"127.0.0.1:{prefill_port}"
        )
        cluster.dp_proxy(pd, "--rank", f"127.0.0.1:{rank_port}", "--heartbeat", 0.5)
        ports = ("--prefill-port", prefill_port, "--rank-port", rank_port)
        sim = ("sim", "--stock", "--ranks", 1, "--kv-lease", 3, *ports)
        cluster.start("simulator", (sys.executable, "-m", "lockstep_cli", *sim))
        await cluster.wait_until(pd)
        front_door, prefiller = Client(cluster.http, pd.port), Client(cluster.http, prefill_port)
        await front_door.until_decoders_use("link")

        async def prefiller_has(name):
            return (await prefiller.get("/sim/stats")).json[name]

        streams = [ask(front_door, True, str(number), 300) for number in range(6)]
        await front_door.until_status(lambda status: status["recent"]["tokens_per_second"])
        await prefiller.post({"kind": "delay", "seconds": 0.5}, "/sim/faults")
        posting = ask(front_door, stream=False)
        await until(lambda: prefiller_has("open"))
        pd.process.send_signal(signal.SIGSTOP)
        try:
            await until(lambda: prefiller_has("kv_expired"))
            # By now the node has given up on the link too.
            await until(lambda: "lost the link" in cluster.services[1].log.read_text())
        finally:
            pd.process.send_signal(signal.SIGCONT)
        assert (await posting).texts == RIGHT
        for number, stream in enumerate(streams):
            assert (await stream).texts == [right_answer(CHAT, str(number), 300)]
        assert not any(word in pd.log.read_text() for word in (" left: ", " is down", "ejected"))
