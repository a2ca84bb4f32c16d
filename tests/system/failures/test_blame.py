"""Whose fault a failure is, and what is then believed of each member."""

import asyncio
import errno

import pytest
import zmq

from engine_sim.faults import Fault
from proxy_core.upstream import Upstream
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded, prefilled
from tests.support.network import Relay
from tests.support.replies import DONE, event, question, right_answer
from tests.support.rig import CHAT, MESSAGES
from tests.support.waiting import until
from tests.system.failures.conftest import handle_for

pytestmark = pytest.mark.usefixtures("skipping_clock")

NO_MODEL = {"error": {"message": "no", "type": "NotFoundError", "param": None, "code": 404}}


def refusing(status, body=b"{}"):
    return lambda request: request.reply(body, status)


def states(status):
    return [member["state"] for member in status["members"]]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize(
    "refusal",
    [
        refusing(503),
        refusing(429),
        refusing(401),
        refusing(404, NO_MODEL),
        lambda r: (r.start_stream(), r.end_stream(event({"error": {"code": 503}}) + DONE)),
    ],
    ids=["503", "429", "401", "no model", "503 as an event"],
)
async def test_a_refusal_about_the_engine_is_tried_elsewhere(start, decoders, way, refusal):
    decoders[0].answer = refusal
    pd = await start("--retry-budget", 0, way=way)
    answers = await asyncio.gather(*(pd.post() for _ in range(30)))
    assert {answer.status for answer in answers} == {200}
    status = await pd.status()
    assert [states(status)[number] for number in (0, 1, 3)] == ["up"] * 3


async def test_a_full_rank_is_tried_on_its_neighbour(rig, decoders):
    decoders[0].answer = refusing(429)
    pd = await rig.pd("--prefill", (await rig.mock(prefilled)).address)
    await rig.dp(*(f"--rank={engine.address}" for engine in decoders), pd=pd)
    await pd.until_serving()
    assert {(await pd.post()).status for _ in range(10)} == {200}


async def test_when_every_engine_is_full_the_client_hears_so(start, decoders):
    decoders[0].answer = decoders[1].answer = refusing(429)
    assert (await (await start()).post()).status == 429
    assert [len(engine.requests) for engine in decoders] == [1, 1]


async def test_an_engine_that_has_lost_a_model_is_asked_for_its_list(start, decoders):
    decoders[0].models = decoders[1].models = ["a", "b"]
    pd = await start("--eject-time", 0)
    decoders[0].models, decoders[0].answer = ["b"], refusing(404, NO_MODEL)
    listed = decoders[0].listings
    assert (await pd.post({"model": "a"})).status == 200
    await until(lambda: decoders[0].listings > listed)
    # Probes follow each other, so by the next one the proxy has taken the list in.
    probes = decoders[0].probes
    await until(lambda: decoders[0].probes > probes)
    assert {(await pd.post({"model": "a"})).status for _ in range(6)} == {200}
    assert len(decoders[0].requests) == 1


async def test_an_invalid_request_event_is_final(start, prefillers, decoders):
    error = {"type": "error", "error": {"type": "invalid_request_error", "message": "no"}}
    events = b"event: error\n" + event(error)
    decoders[0].answer = lambda request: (request.start_stream(), request.end_stream(events))
    answer = await (await start()).post(question(MESSAGES, "a", stream=True), MESSAGES)
    assert (answer.status, answer.json) == (400, error)
    assert sum(len(engine.requests) for engine in prefillers) == 1


@pytest.mark.parametrize("link", ["http", "auto"])
async def test_a_wrong_engine_key_is_not_the_clients_fault(rig, decoders, link):
    prefiller = await rig.mock(prefilled)
    pd = await rig.pd("--prefill", prefiller.address, "--engine-api-key", "old", "--link", link)
    await rig.dp("--rank", decoders[0].address, "--api-key", "new", pd=pd)
    status = await pd.until_status(lambda status: "--engine-api-key" in status["reason"])
    assert states(status) == ["up", "starting"]
    answer = await pd.post()
    assert (answer.status, "--engine-api-key" in answer.error) == (502, True)


async def test_a_dead_prefiller_costs_its_decoder_nothing(start, prefillers, decoders):
    def die(request):
        prefillers[0].health = 503
        handle_for(request)

    def fail_on_its_kv(request):
        is_lost = any(one.headers["x-request-id"].encode() in request.body for one in lost)
        (refusing(500) if is_lost else decoded)(request)

    lost, prefillers[0].answer = prefillers[0].requests, None
    decoders[0].answer = decoders[1].answer = fail_on_its_kv
    pd = await start("--probe-interval=100")
    postings = [pd.posting() for _ in range(16)]
    await until(lambda: len(lost) == 8)
    for request in lost:
        die(request)
    assert {answer.status for answer in await asyncio.gather(*postings)} == {200}
    assert states(await pd.status()) == ["down", "up", "up", "up"]


async def test_our_own_lack_of_descriptors_is_no_ones_fault(start, monkeypatch):
    pd = await start()

    def no_descriptors(*arguments, **options):
        raise OSError(errno.EMFILE, "Too many open files")

    with monkeypatch.context() as patch:
        patch.setattr("proxy_core.relay.http_client.Connection", no_descriptors)
        answers = [await pd.post() for _ in range(8)]
    assert {(answer.status, answer.error) for answer in answers} == {
        (503, "this proxy cannot open a connection: too many open files")
    }
    assert states(await pd.status()) == ["up"] * 4
    assert (await pd.post()).status == 200


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize(
    ("halt", "undo"), [("/pause?mode=keep", "/resume"), ("/sleep", "/wake_up")]
)
async def test_a_halted_engine_gets_no_work(rig, way, halt, undo):
    cluster = await start_cluster(rig, "nixl", way=way, prefillers=2, decoders=2, node_count=2)
    halted = cluster.prefillers[0], cluster.decoders[0]
    for engine in halted:
        await engine.client.post({}, halt)
    # These may reach it before its next probe does.
    answers = await asyncio.gather(*(cluster.pd.post(question(CHAT, "a"), CHAT) for _ in range(4)))
    assert [answer.texts for answer in answers] == [[right_answer(CHAT, "a")]] * 4
    status = await cluster.pd.until_status(lambda status: states(status).count("up") == 2)
    assert status["members"][0]["reason"] in ("it is paused", "it is asleep")
    for engine in halted:
        await engine.client.post({}, undo)
    await cluster.pd.until_status(lambda status: "down" not in states(status))


async def test_sleep_is_read_from_the_metrics(start, decoders):
    pd = await start()
    page = b'vllm:engine_sleep_state{engine="0",sleep_state="awake"} %d\n'
    decoders[0].health, decoders[0].pages["/metrics"] = 503, page % 0
    await pd.until_status(lambda status: states(status)[2] == "down")
    decoders[0].health = 200
    await pd.until_status(lambda status: status["members"][2]["reason"] == "it is asleep")
    decoders[0].pages["/metrics"] = page % 1
    await pd.until_status(lambda status: states(status)[2] == "up")


@pytest.mark.parametrize("behind_node", [False, True])
async def test_requests_on_an_engine_that_lost_power_are_retried(rig, decoders, behind_node):
    async with Relay(decoders[0].port) as relay:
        decoder, probes, decoders[0].answer = relay.address, "--probe-timeout=0.2", None
        if behind_node:
            decoder = (await rig.dp("--rank", decoder, probes)).address
        prefiller = await rig.mock(prefilled)
        pd = await rig.pd("--prefill", prefiller.address, "--decode", decoder, probes)
        await pd.until_serving()
        posting = pd.posting()
        await decoders[0].next_request()
        relay.silence()
        await pd.until_serving(False)
        decoders[0].answer = decoded
        relay.mend(old_too=False)
        assert (await posting).texts == ["decoded"]


async def test_probing_outlives_a_bug(start, decoders, monkeypatch, caplog):
    pd = await start()
    with monkeypatch.context() as patch:
        patch.setattr(Upstream, "follow_health", None)
        decoders[0].health = 503
        await until(lambda: "bug while probing" in caplog.text)
    caplog.clear()
    decoders[0].health = 200
    await pd.until_status(lambda status: states(status) == ["up"] * 4)


async def test_a_removed_address_that_heartbeats_is_reported(rig, decoders, caplog):
    pd, address = await rig.pd(), decoders[0].address
    dealer = rig.peer(zmq.DEALER, pd.register)
    await dealer.send(type="D", http_address=address, incarnation="old")
    await pd.until_members({address: "up"})
    await pd.post({"instances": address}, "/instances/remove")
    await dealer.send(type="D", http_address=address, incarnation="new")
    await pd.until_status(lambda status: status["held_out"]["turned_away"] == [address])
    assert f"{address} sends heartbeats, but an operator has removed" in caplog.text


async def test_a_front_door_with_no_model_in_both_roles_is_not_healthy(start, prefillers, decoders):
    prefillers[0].models, decoders[0].models = ["a"], ["b"]
    answer = await (await start(only_one=True)).get("/health")
    assert (answer.status, "no model" in answer.error) == (503, True)


async def test_only_the_value_1_turns_idle_requests_off(rig, decoders, caplog):
    node = await rig.dp("--rank", decoders[0].address)
    await node.until_serving()
    for value, is_off in (("0", False), ("1", True)):
        await node.post(headers={"x-lockstep-no-idle": value})
        assert (await node.status())["step_sync"]["idle_requests_forbidden"] is is_off
        assert ("X-Lockstep-No-Idle" in caplog.text) is is_off


@pytest.mark.parametrize("connector", ["ascend-layerwise", "mooncake"])
async def test_an_overlapped_prefill_outlives_its_client(rig, connector):
    cluster = await start_cluster(rig, connector)
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=1))
    posting = cluster.pd.posting()
    await until(lambda: cluster.prefilled("open"))
    posting.cancel()
    await cluster.pd.until_status(lambda status: status["recovery"]["kv_released"] == 1)
    await until(lambda: cluster.decoded("kv_held") + cluster.prefilled("kv_held") == 0)
    assert (cluster.prefilled("aborted"), cluster.decoded("tokens")) == (0, 0)


async def test_a_waiting_layerwise_decoder_gets_another_prefiller(rig):
    cluster = await start_cluster(rig, "ascend-layerwise", prefillers=2)
    cluster.prefillers[0].routes.faults.add(Fault("cut"))
    assert (await cluster.pd.post(question(CHAT, "a"), CHAT)).texts == [right_answer(CHAT, "a")]
    assert (cluster.decoded("requests"), await cluster.recovery()) == (1, {"retries": 1})
