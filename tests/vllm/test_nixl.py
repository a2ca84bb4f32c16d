"""A prefiller and two ranks, all of which `lockstep join` brings in."""

import itertools

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, ROUTES, Client
from tests.support.waiting import until
from tests.vllm.engines import (
    BLOCK_TOKENS,
    START_SECONDS,
    RealCluster,
    join,
    metric,
    nixl,
    start_engine,
    story,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")

GREEDY = {"model": "smol", "max_tokens": 24, "temperature": 0}


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def real(single):
    async with LocalCluster() as cluster:
        prefiller = start_engine(cluster, "prefiller", nixl("kv_producer"))
        decoders = [start_engine(cluster, "decoder", nixl("kv_consumer")) for _ in range(2)]
        # The proxies start first, as they would beside engines that take minutes to load.
        pd, conditional = cluster.pd_proxy(), cluster.pd_proxy("--max-local-prefill", 150)
        auto = cluster.pd_proxy("--decode-policy", "auto")
        others = (f"--pd-proxy=127.0.0.1:{one.register_port}" for one in (conditional, auto))
        node = cluster.dp_proxy(pd, *others)
        for front_door in (pd, conditional, auto):
            join(cluster, "prefill", prefiller.address, front_door)
        for decoder in decoders:
            join(cluster, "rank", decoder.address, node)
        for front_door in (pd, conditional, auto):
            await cluster.wait_until(front_door, seconds=START_SECONDS)
        clients = [Client(cluster.http, s.port) for s in (pd, prefiller, *decoders)]
        await clients[0].until_decoders_use("link")
        real = RealCluster(clients[0], single, clients[1], clients[2:])
        real.conditional = Client(cluster.http, conditional.port)
        real.auto = Client(cluster.http, auto.port)
        real.decoder_process = decoders[0].process
        yield real


@pytest.mark.parametrize(("path", "stream"), list(itertools.product(ROUTES, (False, True))))
async def test_output_equals_a_single_engines_and_kv_moves(real, path, stream):
    body = question(path, story(f"{stream} {path}"), 24, stream, "smol")
    await real.check_hand_off(body, path)


async def test_auto_keeps_a_conversation_on_its_rank(real):
    async def served():
        return [await metric([one], "request_success_total") for one in real.decoders]

    before, messages = await served(), []
    for text in (story("tanner"), "Go on.", "Why?", "And then?"):
        messages.append({"role": "user", "content": text})
        body = GREEDY | {"messages": messages, "stream": True}
        [reply] = (await real.auto.post(body, CHAT)).texts
        assert [reply] == (await real.single.post(body, CHAT)).texts
        messages.append({"role": "assistant", "content": reply})
    assert sorted(now - then for now, then in zip(await served(), before, strict=True)) == [0, 4]
    assert b'lockstep_kv_usage_ratio{role="decode"}' in (await real.auto.get("/metrics")).body


async def test_short_and_cached_prompts_skip_the_prefiller(real):
    async def is_local(text):
        body = question(COMPLETIONS, text, 8, model="smol")
        prefills = await metric([real.prefiller], "request_success_total")
        _, computed = await real.prompt_tokens()
        assert (await real.conditional.post(body)).texts == (await real.single.post(body)).texts
        assert (await real.prompt_tokens())[1] - computed <= 150
        return await metric([real.prefiller], "request_success_total") == prefills

    long = story("miller")
    # Once for each rank.
    assert [await is_local(long) for _ in range(2)] == [False, False]
    assert await is_local("The capital of Chile is")
    assert await is_local(long + " the miller was")


async def test_cached_tokens_are_the_prefillers(real):
    body = question(COMPLETIONS, story("weaver"), 2, model="smol")
    cold, warm = [await real.front_door.post(body) for _ in range(2)]
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 2 * BLOCK_TOKENS)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "The capital of France is"}),
        ("/detokenize", {"tokens": [504, 3575]}),
        (
            MESSAGES + "/count_tokens",
            {"model": "smol", "messages": [{"role": "user", "content": "a"}]},
        ),
    ],
)
async def test_the_tokenizer_is_reached(real, path, body):
    answer = await real.front_door.post(body, path)
    assert (answer.status, answer.body) == (200, (await real.single.post(body, path)).body)


async def test_each_prompt_of_a_list_gets_its_own_answer(real):
    body = GREEDY | {"prompt": ["The capital of Italy is", "The capital of Spain is"]}
    texts = (await real.front_door.post(body)).texts
    assert texts == (await real.single.post(body)).texts
    assert texts[0] != texts[1]


async def test_several_samples_come_back(real):
    body = GREEDY | {"prompt": "The capital of Peru is", "n": 2, "temperature": 1, "seed": 7}
    assert (await real.front_door.post(body)).texts == (await real.single.post(body)).texts


async def test_limits_that_would_break_a_prefill_leg(real):
    messages = [{"role": "user", "content": "Name three rivers."}]
    body = GREEDY | {"messages": messages, "max_completion_tokens": 12, "min_tokens": 8}
    answer = await real.front_door.post(body, CHAT)
    assert answer.texts == (await real.single.post(body, CHAT)).texts


@pytest.mark.parametrize("mistake", [{"top_p": 7}, {"top_p": 7, "stream": True}])
async def test_refusals_are_the_engines_own(real, mistake):
    body = GREEDY | {"prompt": "Hello"} | mistake
    answer, expected = await real.front_door.post(body), await real.single.post(body)
    assert (answer.status, answer.body) == (expected.status, expected.body)
    assert answer.status == 400


@pytest.mark.parametrize(
    "mistake",
    [
        {"max_tokens": 5000},
        {"max_tokens": 0},
        {"max_tokens": 2, "min_tokens": 3},
        {"stream_options": {"include_usage": True}},
    ],
)
async def test_what_is_refused_before_the_prefill_an_engine_refuses_too(real, mistake):
    body = GREEDY | {"prompt": "Hello"} | mistake
    answers = [await client.post(body) for client in (real.front_door, real.single)]
    assert [answer.status for answer in answers] == [400, 400]


async def test_a_client_that_leaves_stops_the_engine(real):
    async def running():
        return await metric(real.decoders, "num_requests_running")

    async def stopped():
        return not await running()

    body = GREEDY | {"prompt": "Once", "max_tokens": 2000, "ignore_eos": True}
    posting = real.front_door.posting(body)
    await until(running, seconds=30)
    posting.cancel()
    await until(stopped)


async def test_models_are_listed(real):
    assert [model["id"] for model in (await real.front_door.get("/v1/models")).json["data"]] == [
        "smol"
    ]


async def test_no_kv_was_read_late_or_twice(real):
    assert await metric([real.prefiller], "nixl_num_notifications_after_expiry_total") == 0
    assert await metric(real.decoders, "nixl_num_failed_transfers_total") == 0


async def test_a_rank_that_stops_withdraws_its_node(real):
    real.decoder_process.terminate()
    status = await real.front_door.until_serving(False)
    assert "1 of 2 ranks answer" in status["reason"]
