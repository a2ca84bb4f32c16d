import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.clock import advance
from tests.support.cluster import KV_CONNECTORS, start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import DONE, event, question, right_answer
from tests.support.rig import ROUTES
from tests.support.waiting import settled, until
from tests.system.failures.conftest import handle_for

pytestmark = pytest.mark.usefixtures("skipping_clock")

WAYS = ["plain", "http", "link"]
# So that it is the request, and not a probe, that finds an engine dead.
NO_PROBES = "--probe-interval=100"
STREAM = {"prompt": "hi", "stream": True}


def requests_to(engines):
    return [request for engine in engines for request in engine.requests]


def handles(engines):
    return [request.json["kv_transfer_params"]["of"] for request in requests_to(engines)]


def error_first(code):
    def answer(request):
        request.start_stream()
        request.end_stream(event({"error": {"message": "no", "code": code}}) + DONE)

    return answer


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "fault",
    [lambda r: r.reply({}, 500), lambda r: r.cut(), error_first(500)],
    ids=["500", "cut", "error event"],
)
async def test_a_handle_that_a_decoder_has_seen_is_never_sent_again(
    start, prefillers, decoders, way, fault
):
    decoders[0].answer = fault
    answer = await (await start(way=way)).post(STREAM)
    assert answer.texts == ["decoded"]
    first, second = handles(decoders)
    assert first != second
    assert [r.headers["x-request-id"] for r in requests_to(prefillers)] == [first, second]


@pytest.mark.parametrize("way", WAYS)
async def test_a_handle_that_no_decoder_has_seen_goes_to_another(start, prefillers, decoders, way):
    pd = await start(NO_PROBES, "--max-attempts", 1, "--retry-budget", 0, way=way)
    await decoders[0].stop()
    assert (await pd.post()).texts == ["decoded"]
    assert handles(decoders) == [r.headers["x-request-id"] for r in requests_to(prefillers)]


@pytest.mark.parametrize("policy", ["round-robin", "least-tokens", "auto"])
async def test_once_all_have_failed_a_request_it_avoids_the_last_to_fail(start, decoders, policy):
    """An engine that failed a while ago may be back, and one that has just failed is not."""
    tried = []
    for decoder in decoders:
        decoder.answer = lambda request, one=decoder: (tried.append(one), request.cut())
    pd = await start(NO_PROBES, "--max-attempts", 6, "--decode-policy", policy)
    assert (await pd.post()).status == 502
    assert tried in (decoders * 3, decoders[::-1] * 3)


async def test_a_handle_near_the_end_of_its_lease_is_not_sent(start, prefillers, decoders):
    pd = await start("--kv-lease", 1.5, "--max-per-rank", 1)
    prefillers[0].answer = decoders[1].answer = None
    late = pd.posting()
    prefill = await prefillers[0].next_request()
    occupant = pd.posting()
    occupying = await decoders[1].next_request()
    decoders[0].health = 503
    await pd.until_status(lambda status: status["members"][2]["state"] == "down")
    prefillers[0].answer = handle_for
    handle_for(prefill)
    await pd.until_status(lambda status: status["waiting"]["decoder"] == 1)
    await advance(1.5)
    decoders[1].answer = decoded
    decoded(occupying)
    assert [answer.status for answer in await asyncio.gather(late, occupant)] == [200, 200]
    assert prefill.headers["x-request-id"] not in handles(decoders)


@pytest.mark.parametrize("status", [400, 403, 404, 422])
async def test_a_refusal_of_the_request_is_neither_retried_nor_held_against_anyone(
    start, prefillers, decoders, status
):
    pd = await start()
    for engines in (decoders, prefillers):
        for engine in engines:
            engine.answer, engine.requests = lambda request: request.reply(b"{}", status), []
        assert {(await pd.post()).status for _ in range(10)} == {status}
        assert len(requests_to(engines)) == 10
    recovery = (await pd.status())["recovery"]
    # We cannot see whether a decoder that refused has told the prefiller.
    assert {name: count for name, count in recovery.items() if count} == {"kv_stranded": 10}


@pytest.mark.parametrize(("code", "tries"), [(400, 1), (500, 3)])
async def test_an_error_in_place_of_the_first_event_has_its_status(start, decoders, code, tries):
    decoders[0].answer = decoders[1].answer = error_first(code)
    answer = await (await start()).post(STREAM)
    assert (answer.status, answer.json) == (code, {"error": {"message": "no", "code": code}})
    assert len(requests_to(decoders)) == tries


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_reset_on_a_reused_connection_blames_nobody(start, prefillers, decoders, way, role):
    engine = (prefillers if role == "prefill" else decoders)[0]
    usual, used = engine.answer, set()

    def reset_if_reused(request):
        (type(request).cut if request.connection in used else usual)(request)
        used.add(request.connection)

    engine.answer = reset_if_reused
    pd = await start("--max-attempts", 1, "--retry-budget", 0, way=way)
    assert [(await pd.post()).status for _ in range(12)] == [200] * 12
    assert len(set(handles(decoders))) == len(handles(decoders))
    recovery = (await pd.status())["recovery"]
    assert (recovery["retries"] > 0, recovery["ejections"]) == (True, 0)


async def test_only_the_front_door_retries(rig, decoders):
    decoders[0].answer = lambda request: request.cut()
    node = await rig.dp(*(f"--rank={engine.address}" for engine in decoders))
    await node.until_serving()
    answer = await node.post()
    assert (answer.status, answer.headers["x-lockstep-cause"]) == (502, "died")
    assert decoders[1].requests == []


async def test_retries_on_living_engines_stay_within_the_budget(start, prefillers):
    prefillers[0].answer = prefillers[1].answer = None
    pd = await start("--prefill-timeout", 0.05)
    answers = await asyncio.gather(*(pd.post() for _ in range(50)))
    assert {answer.status for answer in answers} == {504}
    assert 50 < len(requests_to(prefillers)) <= 50 + 10 + 0.2 * 50
    assert (await pd.status())["recovery"]["over_budget"] > 0


async def test_the_500s_of_a_dying_engine_need_no_budget(start, decoders):
    def die(request):
        decoders[0].health = 503
        request.reply({}, 500)

    decoders[0].answer = die
    pd = await start(NO_PROBES, "--retry-budget", 0)
    assert (await pd.post()).status == 200


async def test_dead_members_use_up_no_attempts(rig, decoders):
    prefillers = [await rig.mock(handle_for) for _ in range(6)]
    flags = [f"--prefill={engine.address}" for engine in prefillers]
    pd = await rig.pd(*flags, "--decode", decoders[0].address, NO_PROBES)
    await pd.until_status(lambda status: {m["state"] for m in status["members"]} == {"up"})
    for engine in prefillers[:-1]:
        await engine.stop()
    assert (await pd.post()).status == 200


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_every_connector_starts_again_on_every_route(rig, connector):
    cluster = await start_cluster(rig, connector, "--eject-time", 0, prefillers=2, decoders=2)
    cluster.prefillers[0].routes.faults.add(Fault("refuse", times=-1))
    cluster.decoders[1].routes.faults.add(Fault("cut", times=-1))
    for number, path in enumerate(ROUTES):
        answer = await cluster.pd.post(question(path, "a", stream=number % 2 == 0), path)
        assert answer.texts == [right_answer(path, "a")]
    assert (await cluster.recovery())["retries"] >= len(ROUTES)


@pytest.mark.parametrize("connector", ["nixl", "ascend-simple", "p2p-nccl", "offloading"])
async def test_the_kv_of_a_client_that_left_is_released(rig, connector):
    cluster = await start_cluster(rig, connector, way="link")
    # A prefill gets 0.4 s to finish after its client has left.
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=0.2))
    _, writer = await cluster.pd.connect(b'{"prompt": "a", "max_tokens": 999}')
    await until(lambda: cluster.prefilled("open"))
    writer.close()
    await cluster.pd.until_status(lambda status: status["recovery"]["kv_released"] == 1)
    assert cluster.decoded("tokens") == 1
    assert cluster.prefilled("kv_held") == cluster.decoded("kv_held") == 0


async def test_kv_is_released_once_a_decoder_is_back(start, prefillers, decoders):
    prefillers[0].answer = None
    pd = await start("--outage-grace", 0, only_one=True)
    posting = pd.posting({"prompt": "a", "max_tokens": 99})
    prefill = await prefillers[0].next_request()
    decoders[0].health = 503
    await pd.until_serving(False)
    handle_for(prefill)
    assert (await posting).status == 503
    decoders[0].health = 200
    release = await decoders[0].next_request()
    assert (handles(decoders), release.json["max_tokens"]) == ([prefill.headers["x-request-id"]], 1)


async def test_a_queued_request_is_not_prefilled_for_a_decoder_that_has_gone(
    start, prefillers, decoders
):
    prefillers[0].answer = None
    pd = await start("--max-per-prefiller", 1, "--outage-grace", 0, only_one=True)
    postings = [pd.posting() for _ in range(3)]
    await pd.until_status(lambda status: status["waiting"]["prefiller"] == 2)
    decoders[0].health = 503
    await pd.until_serving(False)
    (await prefillers[0].next_request()).reply({}, 400)
    assert sorted(answer.status for answer in await asyncio.gather(*postings)) == [400, 503, 503]
    assert await settled(lambda: len(prefillers[0].requests)) == 1


async def test_a_decoder_that_goes_during_the_prefill_uses_up_no_attempt(
    start, prefillers, decoders
):
    pd = await start("--max-attempts", 2)
    decoders[0].answer = prefillers[1].answer = None
    posting = pd.posting()
    (await decoders[0].next_request()).cut()
    second_prefill = await prefillers[1].next_request()
    decoders[1].health = 503
    await pd.until_status(lambda status: "down" in [one["state"] for one in status["members"]])
    decoders[0].answer = decoded
    handle_for(second_prefill)
    assert (await posting).texts == ["decoded"]
