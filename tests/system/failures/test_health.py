import asyncio

import pytest
import zmq

from tests.support.clock import advance
from tests.support.mock_engine import decoded
from tests.support.replies import END, event
from tests.support.waiting import until
from tests.system.failures.conftest import handle_for

pytestmark = pytest.mark.usefixtures("skipping_clock")

TOKEN = event({"choices": [{"index": 0, "text": "t"}]})
STREAM = {"prompt": "hi", "stream": True}


def state_is(number, state):
    return lambda status: status["members"][number]["state"] == state


def fail(request):
    request.reply({}, 500)


async def test_a_failing_engine_rests_longer_each_time_and_returns(start, decoders):
    decoders[0].answer = fail
    pd = await start("--eject-time", 1)
    for rest, failures in (("1 s", 3), ("2 s", 4)):
        while (member := (await pd.status())["members"][2])["state"] != "ejected":
            assert (await pd.post()).status == 200
        assert f"ejected for {rest}" in member["reason"]
        assert len(decoders[0].requests) == failures
        await pd.until_status(state_is(2, "up"))
    decoders[0].answer = decoded
    await asyncio.gather(*(pd.post() for _ in range(4)))
    assert len(decoders[0].requests) == 6


async def test_a_request_that_fails_everywhere_cannot_empty_the_pool(start, prefillers, decoders):
    for engine in decoders:
        engine.answer = lambda request: (fail if "poison" in request.json else decoded)(request)
    pd = await start("--eject-time", 120)
    assert {(await pd.post({"poison": 1})).status for _ in range(30)} == {500}
    states = [member["state"] for member in (await pd.status())["members"][2:]]
    assert sorted(states) == ["ejected", "up"]
    assert (await pd.post()).status == 200
    # The ejected one is better than none.
    decoders[states.index("up")].health = 503
    await pd.until_status(state_is(2 + states.index("up"), "down"))
    assert [(await pd.get("/health")).status, (await pd.post()).status] == [200, 200]


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_node_that_passes_its_probes_and_emits_nothing_is_avoided(start, decoders, way):
    decoders[0].answer = lambda request: request.start_stream()
    pd = await start("--first-token-timeout", 0.1, way=way)
    assert [(await pd.post(STREAM)).status for _ in range(4)] == [200] * 4
    [request] = decoders[0].requests
    await asyncio.wait_for(request.closed.wait(), 5)


async def keep_sending(request, data):
    while not request.closed.is_set():
        request.chunk(data)
        await advance(0.02)


async def test_a_stalled_stream_ends_although_comments_keep_coming(start, decoders):
    decoders[0].answer = None
    posting = (await start("--stall-timeout", 0.2)).posting(STREAM)
    request = await decoders[0].next_request()
    request.start_stream()
    request.chunk(TOKEN)
    await keep_sending(request, b": keep-alive\n\n")
    assert b"sent no further token in 0.2 s" in (await posting).body


@pytest.mark.parametrize("way", ["plain", "http", "link"])
async def test_an_engine_whose_tokens_flow_is_alive(start, decoders, caplog, way):
    decoders[0].answer = None
    pd = await start("--probe-timeout=0.4", "--stall-timeout", 0.5, way=way, only_one=True)
    posting = pd.posting(STREAM)
    request = await decoders[0].next_request()
    request.start_stream()
    sending = asyncio.create_task(keep_sending(request, TOKEN))
    decoders[0].health, probes = None, decoders[0].probes
    await until(lambda: decoders[0].probes > probes + 4)
    assert "is down" not in caplog.text
    sending.cancel()
    request.end_stream(END)
    assert (await posting).events[-1] == "[DONE]"


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_frozen_engine_loses_its_requests_and_comes_back(start, decoders, way):
    pd = await start("--probe-timeout=0.15", way=way)
    decoders[0].answer = decoders[0].health = None
    assert (await pd.post()).texts == ["decoded"]
    assert [len(engine.requests) for engine in decoders] == [1, 1]
    decoders[0].health = 200
    await pd.until_status(state_is(2, "up"))


async def test_a_prefiller_whose_kv_is_bad_is_found_out(start, prefillers, decoders):
    prefillers[0].answer = lambda request: request.reply({"kv_transfer_params": {"bad": 1}})
    for engine in decoders:
        engine.answer = lambda request: (fail if b'"bad"' in request.body else decoded)(request)
    pd = await start()
    assert {(await pd.post()).status for _ in range(60)} == {200}
    assert (await pd.status())["members"][0]["state"] == "ejected"


async def test_an_engine_that_freezes_after_it_has_left_loses_its_requests(rig, decoders):
    prefiller = await rig.mock(handle_for)
    pd = await rig.pd("--prefill", prefiller.address, "--probe-timeout=0.15")
    dealer, decoders[0].answer = rig.peer(zmq.DEALER, pd.register), None
    await dealer.send(type="D", http_address=decoders[0].address)
    await pd.until_serving()
    posting = pd.posting()
    await decoders[0].next_request()
    await dealer.send(type="GOODBYE", role="D", http_address=decoders[0].address)
    await dealer.send(type="D", http_address=decoders[1].address)
    await pd.until_members({prefiller.address: "up", decoders[1].address: "up"})
    decoders[0].health = None
    assert (await posting).texts == ["decoded"]


async def test_the_only_engine_is_waited_for(start, decoders):
    pd = await start("--probe-timeout=0.1", only_one=True)
    decoders[0].answer = decoders[0].health = None
    posting = pd.posting()
    request = await decoders[0].next_request()
    await pd.until_serving(False)
    decoded(request)
    assert (await posting).status == 200
