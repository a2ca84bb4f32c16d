"""What steers a simulated SGLang engine: fields, headers, keys and admin routes."""

import asyncio

import pytest

from engine_sim.oracle import right_reply
from engine_sim.vocabulary import END_OF_TEXT, END_THINK
from tests.support.replies import question, right_text, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES, ROUTES, bearer
from tests.support.waiting import until
from tests.system.simulator.sglang.legs import GENERATE, plain, stat

ADMIN = bearer("admin")
SHORT, ENDLESS = question(COMPLETIONS, "a"), question(COMPLETIONS, "a", 100_000)


def finish(answer):
    return answer.json["choices"][0]["finish_reason"]


@pytest.mark.parametrize(
    ("path", "priority"), [(COMPLETIONS, 3), (CHAT, 9), (MESSAGES, 9), (RESPONSES, None)]
)
async def test_each_route_takes_its_own_fields(rig, path, priority):
    engine = await plain(rig, dp_size=2, header_overrides=True)
    body = question(path, words(40)) | {"priority": 3, "routed_dp_rank": 0, "rid": "mine"}
    headers = {"X-Data-Parallel-Rank": "1", "X-Override-Priority": "9"}
    answers = [await engine.client.post(body | {"cache_salt": s}, path, headers) for s in "aab"]
    call = engine.routes.calls[-1]
    assert (call.steering.priority, call.rank) == (priority, 1)
    assert (call.rids == ["mine"]) == (path in (COMPLETIONS, CHAT))
    assert [answer.cached_tokens or 0 for answer in answers] == [0, 32, 0]


@pytest.mark.parametrize(
    ("config", "order"),
    [
        ({}, ["None", "1", "5"]),
        ({"enable_priority_scheduling": True}, ["5", "1", "None"]),
        (
            {"enable_priority_scheduling": True, "schedule_low_priority_values_first": True},
            ["1", "5", "None"],
        ),
    ],
)
async def test_priorities_order_the_queue(rig, config, order):
    engine = await plain(rig, max_num_seqs=1, **config)
    first = engine.client.posting(ENDLESS)
    await until(lambda: stat(engine, "running"))
    replies = []
    for priority in (None, 1, 5):
        replies.append(engine.client.posting(SHORT | {"priority": priority, "rid": str(priority)}))
        await until(lambda: stat(engine, "waiting") == len(replies))
    first.cancel()
    assert [(await reply).json["id"] for reply in asyncio.as_completed(replies)] == order


async def test_an_abort_needs_a_whole_rid_and_then_takes_it_as_a_prefix(rig):
    engine = await plain(rig)
    client = engine.client
    replies = [client.posting(ENDLESS | {"rid": rid}) for rid in ("r1", "r10", "r2")]
    await until(lambda: stat(engine, "running") == 3)
    assert "Duplicate request ID" in (await client.post(SHORT | {"rid": "r2"})).json["message"]
    for rid in ("", "r", "r1"):
        await client.post({"rid": rid}, "/abort_request")
    assert [finish(await reply) for reply in replies[:2]] == ["abort"] * 2
    assert list(engine.routes.control.open) == ["r2"]
    assert finish(await client.post(SHORT | {"rid": "r"})) == "abort"
    await client.post({"abort_all": True}, "/abort_request")
    assert finish(await replies[2]) == "abort"


@pytest.mark.parametrize(
    ("mode", "flush", "ending"),
    [("abort", 200, "abort"), ("retract", 200, "length"), ("in_place", 400, "length")],
)
async def test_pauses(rig, mode, flush, ending):
    engine = await plain(rig, admin_api_key="admin")
    client = engine.client
    running = client.posting(question(COMPLETIONS, "a", 300))
    await until(lambda: stat(engine, "tokens"))
    await client.post({"mode": mode}, "/pause_generation", ADMIN)
    later = client.posting(SHORT)
    await until(lambda: stat(engine, "waiting"))
    assert (await client.get("/ready")).status == 503
    assert (await client.post(b"", "/flush_cache", ADMIN)).status == flush
    await client.post(b"{}", "/continue_generation", ADMIN)
    assert (finish(await running), finish(await later)) == (ending, "length")


async def test_keys(rig):
    client = (await plain(rig, api_key="key")).client
    statuses = [(await client.get(path)).status for path in ("/ready", "/metrics", "/v1/loads")]
    assert statuses == [200, 200, 401]
    assert (await client.post(SHORT, headers=bearer("key"))).status == 200
    assert (await client.post(b"", "/start_profile", bearer("key"))).status == 403


async def test_only_health_runs_a_token(rig):
    engine = await rig.sim("decode", connector="sglang", health_time=0, dp_size=2)
    for path in ("/ready", "/v1/loads", "/model_info", "/health", "/health_generate"):
        assert (await engine.client.get(path)).status == 200
    assert (stat(engine, "health_tokens"), stat(engine, "steps")) == (2, 2)
    assert (await engine.client.get("/metrics")).body.count(b"sglang:num_queue_reqs{dp_rank") == 2


async def test_an_unloaded_adapter_comes_back_when_asked_for(rig):
    engine = await plain(rig, admin_api_key="admin", enable_lora=True)
    client, adapter = engine.client, {"lora_name": "sql", "lora_path": "/sql"}
    asking = SHORT | {"model": "simulated:sql"}
    assert (await client.post(asking)).status == 400
    paths = ["/load_lora_adapter"] * 2 + ["/unload_lora_adapter"] * 2
    statuses = [(await client.post(adapter, path, ADMIN)).status for path in paths]
    assert statuses == [200, 400, 200, 400]
    assert (await client.post(asking)).status == 200
    assert (await client.get("/v1/models")).json["data"][1]["id"] == "sql"


async def test_events_near_a_stop_are_withheld_with_their_ids(rig):
    engine = await plain(rig)
    first, second, third = (f" {word}" for word in right_text("a", 3).split())
    body = SHORT | {"stream": True, "return_token_ids": True, "stop": second + third}
    choices = [event["choices"][0] for event in (await engine.client.post(body)).events[:-1]]
    assert [(one["text"], len(one["token_ids"])) for one in choices] == [(first, 1), ("", 2)]
    assert choices[-1]["matched_stop"] == second + third


async def test_the_reasoning_parser_ignores_a_continued_prompt(rig):
    engine = await plain(rig, parser="streaming")
    body = question(CHAT, "why", 500) | {"reasoning_effort": "low"}
    right = right_reply(CHAT, body, engine.config)
    reasoned = right.token_ids[: right.token_ids.index(END_THINK) + 1]
    body["input_ids"] = right.prompt_token_ids + reasoned
    blind = (await engine.client.post(body, CHAT)).json["choices"][0]
    assert blind["message"]["reasoning_content"] == right.content
    assert blind["matched_stop"] == END_OF_TEXT
    cured = await engine.client.post(body | {"separate_reasoning": False}, CHAT)
    assert cured.texts == [right.content]


async def test_generate_takes_ids_and_can_be_incremental(rig):
    client = (await plain(rig, incremental_streaming_output=True)).client
    ids = (await client.post({"prompt": "a b"}, "/tokenize")).json["tokens"]
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 4}, "stream": True}
    events = (await client.post(body, GENERATE)).events[:-1]
    made = [token for event in events for token in event["output_ids"]]
    text = (await client.post({"tokens": [*made, END_OF_TEXT]}, "/detokenize")).json["text"]
    assert text == "".join(event["text"] for event in events) == right_text("a b", 4)


@pytest.mark.parametrize("path", ROUTES)
async def test_faults_apply(rig, path):
    engine = await plain(rig)
    await engine.client.post({"kind": "error_event", "after_tokens": 2}, "/sim/faults")
    answer = await engine.client.post(question(path, "a", stream=True), path)
    assert answer.status == 200
    assert any(mark in answer.body for mark in (b'"code": 500', b"api_error", b"server_error"))
