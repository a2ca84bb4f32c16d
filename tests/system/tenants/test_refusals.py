"""Who is turned away, and that it is always with a status."""

import asyncio

import pytest

from tests.support.clock import advance
from tests.support.cluster import start_cluster
from tests.support.mock_engine import decoded
from tests.support.replies import END, event, question, right_answer
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import plain, until_held
from tests.system.tenants.parts import CHAT_AND_BATCH, HIGH, LOW, send, tenants, until_queued
from tests.system.tenants.test_order import line_up, prompts

pytestmark = pytest.mark.usefixtures("skipping_clock")

ONE_SLOT = {"max-per-rank": 1}
KEEP_ALIVE = {"sse-keep-alive-interval": 0.5}


def answer(request):
    if request.json.get("stream"):
        request.start_stream()
        request.end_stream(event({"choices": [{"index": 0, "text": "decoded"}]}) + END)
    else:
        decoded(request)


async def unpause(pd, engine):
    resuming = pd.posting(b"", "/resume")
    await until(lambda: engine.requests)
    engine.requests.pop().reply({})
    await resuming


async def finish(engine, sent):
    """Let the engine answer, and check that all these are served."""
    engine.answer = answer
    for request in engine.requests[:1]:
        answer(request)
    for one in await asyncio.gather(*sent):
        assert (one.status, one.texts) == (200, ["decoded"])


async def test_a_tenant_has_its_own_timeout(rig, fleet):
    engine = await rig.mock()
    own = tenants(hasty={"queue-timeout": 0.3}, usual={}, patient={"queue-timeout": 60})
    pd = await fleet(plain(engine, **ONE_SLOT, **{"queue-timeout": 1}) | own)
    running, patient = await line_up(pd, [("usual", "a"), ("patient", "b")])
    for tenant, seconds in (("hasty", b"0.3 s"), ("usual", b"1 s")):
        refusal = await send(pd, tenant)
        assert (refusal.status, seconds in refusal.body) == (429, True)
    await finish(engine, [running, patient])


@pytest.mark.parametrize("timeout", [0.3, 0.5])
async def test_a_timeout_within_the_keep_alive_interval_is_a_status(rig, fleet, timeout):
    engine = await rig.mock()
    own = tenants(a={"queue-timeout": timeout})
    pd = await fleet(plain(engine, **ONE_SLOT) | KEEP_ALIVE | own)
    running = await line_up(pd, [("a", "a")])
    assert (await send(pd, "a", stream=True)).status == 429
    await finish(engine, running)


async def test_no_head_is_sent_behind_a_request_that_has_outlasted_its_timeout(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(
        plain(engine, **ONE_SLOT, **{"queue-timeout": 1}) | KEEP_ALIVE | CHAT_AND_BATCH
    )
    sent = [*await line_up(pd, [("batch", "a")]), send(pd, "batch", stream=True)]
    await advance(1)
    sent.append(send(pd, "chat", stream=True))
    assert (await send(pd, "batch", stream=True)).status == 429
    await finish(engine, sent)


@pytest.mark.parametrize("is_paused", [False, True])
async def test_streams_that_have_their_head_keep_their_places(rig, fleet, is_paused):
    engine = await rig.mock()
    pd = await fleet(plain(engine, **ONE_SLOT, **{"queue-size": 2}) | KEEP_ALIVE | CHAT_AND_BATCH)
    if is_paused:
        await pd.post(b"", "/pause?hold_only=true")
    sent = [] if is_paused else await line_up(pd, [("batch", "a")])
    sent += [send(pd, "batch", stream=True) for _ in range(2)]
    await advance(0.7)
    sent += await line_up(pd, [("chat", "b"), ("chat", "c")])
    assert [(await send(pd, name, stream=True)).status for name in ("batch", "chat")] == [429, 429]
    if is_paused:
        await unpause(pd, engine)
    await finish(engine, sent)


async def test_a_pause_turns_the_lowest_away_and_lets_the_highest_go_first(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine, **ONE_SLOT, **{"queue-size": 4}) | tenants(h=HIGH, a=LOW, b=LOW))
    await pd.post(b"", "/pause?hold_only=true")
    sent = await line_up(pd, [("a", f"a{number}") for number in range(4)])
    for tenant, why in (("h", b"a higher priority"), ("b", b"a tenant with fewer")):
        sent.insert(0, send(pd, tenant, tenant))
        refusal = await sent.pop()
        assert (refusal.status, why in refusal.body) == (429, True)
    await until_held(pd, 4)
    await unpause(pd, engine)
    await finish(engine, sent)
    assert prompts(engine) == ["h", "a0", "b", "a1"]


async def test_a_split_request_does_not_lose_its_parts_to_a_timeout(rig):
    cluster = await start_cluster(rig, "p2p-nccl", "--max-per-rank", 1, "--queue-timeout", 0.3)
    pd = cluster.pd
    # These take each slot that a part gives up, and keep it for longer than the timeout.
    whole = pd.posting(question(COMPLETIONS, list("abcdef"), 100))
    await until(lambda: cluster.decoded("requests"))
    others = []
    while not whole.done():
        others.append(pd.posting(question(COMPLETIONS, "x", 400)))
        await advance(0.1)
    assert whole.result().texts == [right_answer(COMPLETIONS, text, 100) for text in "abcdef"]
    assert {one.status for one in await asyncio.gather(*others)} == {200, 429}


async def test_a_stream_that_has_its_head_waits_longer_in_an_outage(rig, fleet):
    engine = await rig.mock()
    pd = await fleet(plain(engine, **ONE_SLOT, **{"outage-grace": 1}) | KEEP_ALIVE | CHAT_AND_BATCH)
    running, whole = await line_up(pd, [("batch", "a"), ("batch", "b")])
    streamed = send(pd, "batch", stream=True)
    await until_queued(pd, decoder=2)
    await advance(0.6)
    engine.health = 503
    assert (await whole).status == 503
    await advance(0.5)
    engine.health = 200
    await finish(engine, [running, streamed])
