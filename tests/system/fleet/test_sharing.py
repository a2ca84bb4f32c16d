"""Deployments that serve one model share its requests."""

import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, right_text, without_comments, words
from tests.support.rig import CHAT, COMPLETIONS, ROUTES
from tests.support.waiting import settled
from tests.system.fleet.parts import ASK, RIGHT, plain, split, until_held, until_requests
from tests.system.tenants.parts import (
    PREEMPT,
    log_lines,
    send,
    suspensions,
    tenants,
    until_queued,
    until_tokens,
)

pytestmark = pytest.mark.usefixtures("skipping_clock")

ONE_SLOT = {"max-per-rank": 1}


def both(first, second, **keys):
    return {"deployments": {"a": first, "b": second}, **keys}


@pytest.fixture
async def engines(rig):
    return [await rig.sim("decode") for _ in range(2)]


async def occupy(pd, engine, headers=None):
    """Start a request that hangs in this engine, which must be the one that is next."""
    [before] = stat([engine], "requests")
    engine.routes.faults.add(Fault("hang"))
    task = pd.posting(ASK, headers=headers)
    await until_requests(engine, before + 1)
    return task


async def test_the_second_serves_while_the_first_is_full(fleet, engines):
    pd = await fleet(both(*map(plain, engines)) | ONE_SLOT)
    stuck = await occupy(pd, engines[0])
    for path in ROUTES:
        for stream in (False, True):
            answer = await pd.post(question(path, "hi", stream=stream), path)
            assert answer.texts == [right_answer(path, "hi")]
    assert (await pd.post({"prompt": "no model"})).status == 200
    assert stat(engines, "requests") == [1, 9]
    stuck.cancel()


async def test_the_second_serves_when_the_firsts_gauges_say_full(rig, fleet):
    engines = [await rig.sim("decode", max_num_seqs=1), await rig.sim("decode")]
    pd = await fleet(both(*map(plain, engines)))
    long = [pd.posting(question(COMPLETIONS, "a", 100_000, True)) for _ in range(3)]
    await until_requests(engines[0], 3)
    await settled(lambda: stat(engines, "requests"))
    assert (await pd.post(ASK)).texts == RIGHT
    for one in long:
        one.cancel()


async def test_those_that_wait_at_the_first_go_in_order_once_the_second_has_room(
    fleet, engines, tmp_path
):
    config = both(*map(plain, engines)) | PREEMPT | {"preempt": False}
    pd = await fleet(config, "--usage-log", tmp_path / "log")
    stuck = [await occupy(pd, one, {"x-api-key": "batch"}) for one in engines]
    waiting = []
    for tenant, limit in (("batch", 2), ("batch", 3), ("chat", 1)):
        waiting.append(send(pd, tenant, "a", limit))
        await until_queued(pd, len(waiting))
    stuck[1].cancel()
    await asyncio.gather(*waiting)
    _, *lines = await log_lines(tmp_path / "log", 4)
    served = [(line["deployment"], line["completion_tokens"]) for line in lines]
    assert served == [("b", 1), ("b", 2), ("b", 3)]
    stuck[0].cancel()


async def test_a_request_does_not_wait_for_a_prefiller_of_the_first(rig, fleet, engines):
    prefiller = await rig.sim("prefill")
    first = split(prefiller, engines[0], **{"max-per-prefiller": 1})
    pd = await fleet(both(first, plain(engines[1], **ONE_SLOT)))
    stuck = [await occupy(pd, one) for one in (prefiller, engines[1])]
    waiting = pd.posting(ASK)
    await until_queued(pd, prefiller=1)
    stuck[1].cancel()
    assert (await waiting).texts == RIGHT
    await prefiller.stop()
    assert (await stuck[0]).texts == RIGHT


async def test_both_queues_fill_before_a_request_is_refused(fleet, engines):
    pd = await fleet(both(*map(plain, engines)) | ONE_SLOT | {"queue-size": 1, "queue-timeout": 3})
    stuck = [await occupy(pd, one) for one in engines]
    waiting = [pd.posting(ASK) for _ in range(2)]
    await until_queued(pd, 2)
    assert "queue is full" in (await pd.post(ASK)).error
    assert ["none had room in 3 s" in (await one).error for one in waiting] == [True, True]
    for one in stuck:
        one.cancel()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [429, 500, 503])
async def test_the_second_serves_what_the_first_refuses(fleet, engines, tmp_path, status, stream):
    pd = await fleet(both(*map(plain, engines)), "--usage-log", tmp_path / "log")
    engines[0].routes.faults.add(Fault("refuse", times=3, status=status))
    assert (await pd.post(ASK | {"stream": stream})).texts == RIGHT
    [line] = await log_lines(tmp_path / "log", 1)
    assert (line["deployment"], line["prompt_tokens"], line["completion_tokens"]) == ("b", 1, 8)


@pytest.mark.parametrize(
    ("status", "attempts", "tries"), [(400, 3, [1, 0]), (500, 1, [1, 0]), (500, 3, [3, 1])]
)
async def test_tries_are_bounded(rig, fleet, status, attempts, tries):
    engines = [await rig.mock(lambda request: request.reply({}, status)) for _ in range(2)]
    for engine in engines:
        engine.models = ["simulated"]
    pd = await fleet(both(*map(plain, engines)) | {"max-attempts": attempts})
    assert (await pd.post(ASK)).status == status
    assert [len(one.requests) for one in engines] == tries


@pytest.mark.parametrize("samples", [1, 3])
async def test_a_death_before_any_output_costs_no_wait(rig, fleet, engines, samples):
    """Three samples are split. A keep-alive comment is no output."""
    prefiller = await rig.sim("prefill", connector="ascend-simple")
    decoder = await rig.sim("decode", connector="ascend-simple")
    first = split(prefiller, decoder, connector="ascend-simple")
    keys = {"outage-grace": 600, "sse-keep-alive-interval": 0.1}
    pd = await fleet(both(first, plain(engines[1])) | keys)
    prefiller.routes.faults.add(Fault("hang"))
    doomed = pd.posting(ASK | {"stream": True, "n": samples, "temperature": 1})
    await until_requests(prefiller)
    await settled(lambda: stat([prefiller], "requests"), 0.3)
    await prefiller.stop()
    answer = await doomed
    assert answer.body.startswith(b": keep-alive")
    assert len(without_comments(answer).texts) == samples
    assert stat(engines, "requests") == [0, 1]


async def test_a_stream_that_has_shown_output_stays(fleet, engines):
    pd = await fleet(both(*map(plain, engines)) | {"outage-grace": 1})
    engines[0].routes.faults.add(Fault("hang", after_tokens=2))
    stream = pd.posting(ASK | {"stream": True})
    await until_tokens(engines, 2)
    await settled(lambda: stat(engines, "tokens"), 0.3)
    await engines[0].stop()
    assert b'"error"' in (await stream).body
    assert stat(engines[1:], "requests") == [0]


async def test_an_embedding_goes_on_too(rig, fleet):
    engines = [await rig.sim("decode", pooling=True) for _ in range(2)]
    pd = await fleet(both(*map(plain, engines)))
    engines[0].routes.faults.add(Fault("refuse", status=429))
    assert (await pd.post({"model": "simulated", "input": "a"}, "/v1/embeddings")).status == 200


async def test_no_other_model_and_no_shorter_context_takes_a_request(rig, fleet):
    first, other = await rig.sim("decode"), await rig.sim("decode", model="other")
    short = await rig.sim("decode", max_model_len=200)
    deployments = {
        "a": plain(first, alias=["best=simulated"]),
        "b": plain(other, alias=["best=other"]),
        "c": plain(short),
    }
    pd = await fleet({"deployments": deployments, "queue-timeout": 1} | ONE_SLOT)
    stuck = await occupy(pd, first)
    assert (await pd.post(ASK | {"model": "best"})).status == 429
    assert (await pd.post(ASK | {"prompt": words(300)})).status == 429
    assert (await pd.post({"prompt": "a", "max_tokens": 8})).texts == RIGHT
    assert stat([first, other, short], "requests") == [1, 0, 1]
    stuck.cancel()


async def test_a_high_request_takes_a_free_slot_rather_than_preempt(fleet, engines):
    pd = await fleet(both(*map(plain, engines)) | PREEMPT)
    engines[0].routes.faults.add(Fault("hang", after_tokens=2))
    batch = send(pd, "batch", stream=True)
    await until_tokens(engines, 2)
    assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
    assert await suspensions(pd) == 0
    batch.cancel()


async def test_a_high_request_preempts_in_the_second_if_it_cannot_in_the_first(fleet, engines):
    pd = await fleet(both(*map(plain, engines)) | PREEMPT)
    stuck = await occupy(pd, engines[0], {"x-api-key": "chat"})
    engines[1].routes.faults.add(Fault("hang", after_tokens=2))
    batch = send(pd, "batch", stream=True)
    await until_tokens(engines, 2)
    assert (await send(pd, "chat", "b")).texts == [right_text("b", 4)]
    assert without_comments(await batch).texts == [right_text("a", 4)]
    stuck.cancel()


async def test_a_held_request_goes_to_the_deployment_that_is_resumed(fleet, engines):
    pd = await fleet(both(*map(plain, engines)))
    await pd.post(b"", "/pause")
    held = pd.posting(ASK)
    await until_held(pd, 1)
    await pd.post(b"", "/resume?deployment=b")
    assert (await held).texts == RIGHT


async def test_a_deployment_that_a_reload_adds_relieves_the_queue(fleet, engines):
    first, second = map(plain, engines)
    pd = await fleet({"deployments": {"a": first}} | ONE_SLOT)
    stuck = await occupy(pd, engines[0])
    waiting = pd.posting(ASK)
    await until_queued(pd, 1)
    await pd.reload(both(first, second) | ONE_SLOT)
    assert (await waiting).texts == RIGHT
    stuck.cancel()


async def test_weights_split_the_traffic_and_a_reload_changes_them(fleet, engines):
    def weighted(*weights):
        return both(*(plain(one, **keys) for one, keys in zip(engines, weights, strict=True)))

    async def served_by_second(count):
        before = stat(engines, "requests")[1]
        for _ in range(count):
            assert (await pd.post(question(CHAT, "the same", 1), CHAT)).status == 200
        return stat(engines, "requests")[1] - before

    pd = await fleet(weighted({"weight": 9}, {}))
    assert 4 <= await served_by_second(50) <= 6
    assert [one["weight"] for one in (await pd.status())["deployments"]] == [9, None]
    await pd.reload(weighted({"weight": 0}, {"weight": 0.5}))
    assert await served_by_second(5) == 5
    for wrong in (-1, "inf", "half"):
        refusal = await pd.reload(weighted({"weight": wrong}, {}))
        assert "deployments.a.weight: " in refusal.error
    engines[1].routes.faults.add(Fault("refuse", status=429))
    assert (await pd.post(ASK)).texts == RIGHT


async def test_a_conversation_stays_in_its_deployment(fleet, engines):
    pd = await fleet(both(*(plain(one, weight=1) for one in engines)) | tenants(chat={}))
    homes = set()
    for topic in "abcd":
        before, messages = stat(engines, "requests"), [{"role": "system", "content": "shared"}]
        for _ in range(4):
            messages.append({"role": "user", "content": topic})
            answer = await send(pd, "chat", path=CHAT, messages=messages)
            messages.append({"role": "assistant", "content": answer.texts[0]})
        turns = [now - then for now, then in zip(stat(engines, "requests"), before, strict=True)]
        homes.add(turns.index(4))
    assert homes == {0, 1}


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_request_stays_once_its_decoder_waits_for_its_prefill(rig, fleet, leaves):
    connector = "ascend-layerwise"
    prefiller, decoder = [await rig.sim(one, connector=connector) for one in ("prefill", "decode")]
    other = await rig.sim("decode")
    first = {"prefill": prefiller.spec, "decode": decoder.spec, "connector": connector}
    deployments = {"a": first | {"max-per-prefiller": 1}, "b": plain(other) | {"max-per-rank": 1}}
    pd = await fleet({"deployments": deployments})
    postings = []
    for engine, seconds in ((prefiller, 3), (other, 1)):
        engine.routes.faults.add(Fault("delay", seconds=seconds))
        postings.append(pd.posting(ASK))
        await until_requests(engine)
    postings.append(pd.posting(ASK))
    await pd.until_status(lambda status: status["waiting"]["prefiller"])
    if leaves:
        postings.pop().cancel()
    assert {(await one).status for one in postings} == {200}
    assert stat([other], "requests") == [1]
    assert (await pd.post(ASK)).texts == RIGHT
