"""Each connector against engines that answer wrongly, compute, or hang if a field is wrong."""

import asyncio
import itertools

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import KV_CONNECTORS, start_cluster
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import COMPLETIONS, MESSAGES, RESPONSES, ROUTES
from tests.support.waiting import until

ONE_TRY = ("--max-attempts", 1)
SETUPS = [*KV_CONNECTORS, "offloading --decoder-first"]


async def ask_everything(cluster):
    cases = list(itertools.product(ROUTES, (False, True)))
    answers = await asyncio.gather(
        *(
            cluster.pd.post(question(path, f"case {number}", stream=stream), path)
            for number, (path, stream) in enumerate(cases)
        )
    )
    assert [answer.texts for answer in answers] == [
        [right_answer(path, f"case {number}")] for number, (path, _) in enumerate(cases)
    ]
    assert cluster.decoded("prompt_tokens_computed") == 0
    assert cluster.decoded("prompt_tokens_pulled") == cluster.prefilled("prompt_tokens_computed")
    assert cluster.prefilled("kv_held") == cluster.decoded("kv_held") == 0
    assert await cluster.local_prefills() == {}


@pytest.mark.parametrize("way", ["plain", "http", "link"])
@pytest.mark.parametrize("setup", SETUPS)
async def test_kv_moves_on_every_route(rig, setup, way):
    cluster = await start_cluster(rig, *setup.split(), way=way, prefillers=2, decoders=2)
    await ask_everything(cluster)
    engines = cluster.prefillers + cluster.decoders
    assert [engine.routes.snapshot()["requests"] for engine in engines] == [4] * 4


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("setup", [setup for setup in SETUPS if setup != "p2p-nccl"])
async def test_every_rank_behind_a_port_is_used(rig, setup, way):
    cluster = await start_cluster(rig, *setup.split(), way=way, dp_size=4)
    await ask_everything(cluster)
    for engine in cluster.prefillers + cluster.decoders:
        assert (await engine.client.get("/sim/stats")).json["requests_by_rank"] == [2] * 4


@pytest.mark.parametrize("setup", SETUPS)
async def test_every_choice_answers_its_own_prompt(rig, setup):
    cluster = await start_cluster(rig, *setup.split(), decoders=2)
    for stream in (False, True):
        body = question(COMPLETIONS, ["Italy", "Spain is far"], stream=stream) | {"n": 2}
        answer = await cluster.pd.post(body)
        assert answer.texts == [right_text("Italy", 6)] * 2 + [right_text("Spain is far", 6)] * 2
        counts = [answer.usage[f"{name}_tokens"] for name in ("prompt", "completion", "total")]
        assert counts == [4, 24, 28]
    assert cluster.prefilled("kv_held") == 0
    bypassed = setup not in ("ascend-simple", "p2p-nccl", "lmcache", "shared-storage")
    assert await cluster.local_prefills() == ({"several_sequences": 2} if bypassed else {})
    assert cluster.decoded("prompt_tokens_computed") == (8 if bypassed else 0)


@pytest.mark.parametrize("setup", SETUPS)
async def test_clients_see_the_prefillers_cached_tokens(rig, setup):
    cluster = await start_cluster(rig, *setup.split())
    for number, (path, stream) in enumerate(itertools.product(ROUTES, (False, True))):
        body = question(path, words(40, f"text{number}-"), stream=stream)
        cold, warm = [await cluster.pd.post(body, path) for _ in range(2)]
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 32)


@pytest.mark.parametrize("path", [COMPLETIONS, RESPONSES])
@pytest.mark.parametrize("connector", ["ascend-mooncake", "mooncake"])
async def test_an_immediate_end_of_text_loses_no_kv(rig, connector, path):
    cluster = await start_cluster(rig, connector)
    cluster.prefillers[0].routes.faults.add(Fault("end_of_text"))
    assert (await cluster.pd.post(question(path, "a"), path)).texts == [right_answer(path, "a")]
    assert cluster.decoded("prompt_tokens_computed") == 0


async def test_a_thinking_budget_does_not_break_the_prefill(rig):
    cluster = await start_cluster(rig, "shared-storage")
    body = question(MESSAGES, "a") | {"thinking": {"type": "enabled", "budget_tokens": 4}}
    assert (await cluster.pd.post(body, MESSAGES)).texts == [right_answer(MESSAGES, "a")]


async def test_prompt_logprobs_need_the_decoder_to_compute_the_prompt(rig):
    cluster = await start_cluster(rig, "nixl")
    for fields in ({"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"echo": True}):
        await cluster.pd.post({"prompt": "a"} | fields)
    assert await cluster.local_prefills() == {"prompt_logprobs": 2}


@pytest.mark.parametrize(
    ("connector", "first", "second"),
    [("mooncake", "", ""), ("offloading", ",dp=2", ",kv=127.0.0.1:5711")],
)
async def test_two_prefillers_cannot_share_a_side_channel(rig, connector, first, second):
    one, two = (await rig.mock()).address, (await rig.mock()).address
    pd = await rig.pd("--connector", connector, "--prefill", one + first, "--prefill", two + second)
    status = await pd.until_members({one: "up", two: "standby"})
    assert f"{one} has the KV address" in status["members"][-1]["reason"]


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("setup", ["mooncake", "ascend-layerwise", "offloading --decoder-first"])
async def test_a_leg_that_fails_closes_the_other(rig, setup, way):
    cluster = await start_cluster(rig, *setup.split(), way=way)
    for path, stream in itertools.product((COMPLETIONS, RESPONSES), (False, True)):
        cluster.prefillers[0].routes.faults.add(Fault("refuse", status=422))
        answer = await cluster.pd.post(question(path, "a", stream=stream), path)
        assert (answer.status, answer.error) == (422, "simulated refusal")
        await until(lambda: not cluster.decoded("open"))


@pytest.mark.parametrize("setup", SETUPS)
async def test_a_client_may_leave_while_the_prefill_runs(rig, setup, skipping_clock):
    # A prefill that a decoder waits for is left to run until its deadline.
    is_awaited = setup in ("mooncake", "ascend-layerwise") or "--decoder-first" in setup
    deadline = ("--prefill-timeout", 1 if is_awaited else 600)
    cluster = await start_cluster(rig, *setup.split(), *deadline)
    cluster.prefillers[0].routes.faults.add(Fault("hang"))
    posting = cluster.pd.posting()
    await until(lambda: cluster.prefilled("open"))
    posting.cancel()
    await until(lambda: not cluster.prefilled("open") and not cluster.decoded("open"))
    assert cluster.decoded("tokens") == 0


@pytest.mark.parametrize("setup", ["nixl", "lmcache", "mooncake", "ascend-layerwise"])
@pytest.mark.parametrize(
    ("role", "stream", "flag", "complaint"),
    [
        ("prefillers", True, "--prefill-timeout", "did not finish the prefill"),
        ("decoders", True, "--first-token-timeout", "sent no token"),
        ("decoders", False, "--reply-timeout", "did not reply"),
    ],
)
async def test_a_silent_engine_meets_a_deadline(
    rig, caplog, setup, role, stream, flag, complaint, skipping_clock
):
    cluster = await start_cluster(rig, setup, flag, 0.1, "--handoff-timeout", 0.5, *ONE_TRY)
    [engine] = getattr(cluster, role)
    engine.routes.faults.add(Fault("hang"))
    answer = await cluster.pd.post({"prompt": "a", "stream": stream})
    if (setup, role) == ("ascend-layerwise", "decoders"):
        complaint = "did not call back"
    assert answer.status == 504
    assert complaint in answer.error
    assert f"{engine.address} {complaint}" in caplog.text
    await until(lambda: not cluster.prefilled("open") and not cluster.decoded("open"))


async def test_a_stream_that_has_begun_outlives_the_first_token_deadline(rig, skipping_clock):
    cluster = await start_cluster(rig, "mooncake", "--first-token-timeout", 0.3)
    cluster.decoders[0].routes.faults.add(Fault("delay", after_tokens=1, seconds=0.6))
    answer = await cluster.pd.post(question(COMPLETIONS, "a", stream=True))
    assert answer.texts == [right_text("a", 6)]
