"""Pre-emption, moves, usage, tokenizing once and model names, on both routes."""

import pytest

from engine_sim.faults import Fault
from tests.support.agents import MESSAGES, RESPONSES, ask, content, error_in
from tests.support.chats import Seen
from tests.support.cluster import stat
from tests.support.replies import question, without_comments, words
from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import cancel, settled, until
from tests.system.agents.parts import ENGINE, both_routes, own_answer, start
from tests.system.fleet.parts import all_up, plain, split
from tests.system.tenants.parts import (
    CHAT_AND_BATCH,
    PREEMPT,
    key,
    log_lines,
    send,
    suspensions,
    tenants,
    until_queued,
    until_tokens,
)

LONG = words(3000)


@both_routes
async def test_a_stream_gives_way_and_goes_on(rig, fleet, path):
    prefiller, decoder = [await rig.sim(role, **ENGINE) for role in ("prefill", "decode")]
    pd, body = await fleet(split(prefiller, decoder) | PREEMPT), ask(path)
    right = await pd.post(body, path, key("batch"))
    decoder.routes.faults.add(Fault("hang", after_tokens=4))
    stream = pd.posting(body, path, key("batch"))
    await until_tokens([decoder], right.usage["output_tokens"] + 4)
    assert (await pd.post(question(COMPLETIONS, "b"), headers=key("chat"))).status == 200
    assert content(without_comments(await stream)) == content(right)
    assert await suspensions(pd) + (await pd.status())["recovery"]["restarts"] == 1


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"thinking": {"type": "disabled"}}),
        (RESPONSES, {"tools": [{"type": "web_search"}]}),
    ],
)
async def test_streams_that_turn_out_to_keep_their_route_leave_a_seat(rig, fleet, path, fields):
    prefiller, engine = [await rig.sim(role, **ENGINE) for role in ("prefill", "decode")]
    pd = await fleet(split(prefiller, engine) | PREEMPT | {"max-per-rank": 4})
    engine.routes.faults.add(Fault("hang", after_tokens=2, times=6))
    batch = [pd.posting(ask(path, **fields), path, key("batch")) for _ in range(6)]
    await until_queued(pd, decoder=3)
    await until_tokens([engine], 6)
    assert await settled(lambda: stat([engine], "requests"), 0.5) == [3]
    await cancel(batch)


@both_routes
async def test_an_urgent_stream_does_not_wait_inside_a_full_engine(rig, fleet, path):
    engine = await rig.sim("decode", max_num_seqs=2, **ENGINE)
    pd = await fleet(plain(engine) | {"preempt": True} | CHAT_AND_BATCH)
    right = await pd.post(ask(path), path, key("chat"))
    batch = [send(pd, "batch", limit=100_000, stream=True) for _ in range(4)]
    await until(lambda: stat([engine], "running") == [2])
    assert content(without_comments(await pd.post(ask(path), path, key("chat")))) == content(right)
    await cancel(batch)


@both_routes
async def test_a_drain_moves_a_stream(rig, fleet, path):
    prefiller, old, new = [
        await rig.sim(role, **ENGINE) for role in ("prefill", "decode", "decode")
    ]
    pd, body = await fleet(split(prefiller, old)), ask(path)
    old.routes.faults.add(Fault("hang", after_tokens=4))
    stream = pd.posting(body, path)
    await until_tokens([old], 4)
    await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
    await all_up(pd, 3)
    await pd.post({"instances": old.address, "move": True}, "/instances/drain")
    assert content(without_comments(await stream)) == content(await pd.post(body, path))
    assert await suspensions(pd) == 1


@both_routes
@pytest.mark.parametrize("connector", ["nixl", "none"])
async def test_usage_is_exact_after_a_cut_and_tenants_share_no_cache(
    rig, fleet, tmp_path, path, connector
):
    engines = [await rig.sim(role, connector=connector, **ENGINE) for role in ("prefill", "decode")]
    members = (
        split(*engines)
        if connector == "nixl"
        else {"connector": "none", "decode": [engines[1].address]}
    )
    log = tmp_path / "usage.jsonl"
    pd, body = await fleet(members | tenants(a={}, b={}), "--usage-log", log), ask(path, LONG)
    first = await pd.post(body, path, key("a"))
    again = await pd.post(body, path, key("a"))
    if path == RESPONSES and connector == "none":
        engines[1].routes.faults.add(Fault("delay"))  # for the request that computes the prompt
    engines[1].routes.faults.add(Fault("cut", after_events=6))
    other = await pd.post(body, path, key("b"))
    assert (await pd.status())["recovery"]["resumes"] == 1
    assert content(other) == content(first)
    assert [one.cached_tokens > 2900 for one in (first, again, other)] == [False, True, False]
    lines = await log_lines(log, 3)
    assert {(one["route"], one["completion_tokens"]) for one in lines} == {
        (path, first.usage["output_tokens"])
    }
    assert {one["prompt_tokens"] for one in lines} == {first.usage["input_tokens"]}


@both_routes
@pytest.mark.parametrize("fields", [{}, {"stream": False}, {"surprise": 1}])
async def test_a_long_prompt_is_tokenized_once(rig, path, fields):
    cluster, body = (
        await start(rig, "--tokenize-once-from", 1000, way="link"),
        ask(path, LONG, thinks=False, limit=6, **fields),
    )
    right = await own_answer(rig, cluster, body, path)
    assert (await cluster.pd.post(body, path)).texts == right.texts
    assert 3000 < cluster.prefilled("prompt_tokens_tokenized") < 3100
    assert cluster.decoded("prompt_tokens_tokenized") == 0


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_so_is_one_that_leaves_no_room_for_its_whole_limit(rig, path):
    cluster = await start(rig, "--tokenize-once-from", 1000, max_model_len=3010)
    body = question(path, LONG, 2000, stream=True)
    right = await own_answer(rig, cluster, body, path)
    assert (await cluster.pd.post(body, path)).texts == right.texts
    assert cluster.decoded("prompt_tokens_tokenized") == 0


async def test_a_chat_with_a_thinking_budget_is_resumed(rig):
    cluster = await start(rig)
    body = question(CHAT, "a", 200, True) | {"reasoning_effort": "low", "thinking_token_budget": 99}
    right = Seen(await own_answer(rig, cluster, body, CHAT))
    cluster.decoders[0].routes.faults.add(Fault("cut", after_events=5))
    seen = Seen(await cluster.pd.post(body, CHAT))
    assert (seen.error, seen.reasoning, seen.content) == (None, right.reasoning, right.content)


def models_in(answer):
    parts = answer.events if answer.streamed else [answer.json]
    return {
        name
        for part in parts
        if (
            name := (
                part.get("message")
                if part.get("type") == "message_start"
                else part.get("response", part)
            ).get("model")
        )
    }


@both_routes
@pytest.mark.parametrize("fields", [{}, {"stream": False}, {"surprise": 1}])
async def test_a_reply_names_the_model_that_the_client_asked_for(rig, path, fields):
    cluster, name = await start(rig, "--alias", "claude-*=simulated"), 'claude-é"-20251001'
    assert models_in(await cluster.pd.post(ask(path, model=name, **fields), path)) == {name}


async def test_so_does_a_response_that_fails(rig):
    cluster = await start(rig, "--alias", "gpt-*=simulated")
    cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=4))
    answer = await cluster.pd.post(ask(RESPONSES, model="gpt-6", surprise=1), RESPONSES)
    assert error_in(answer)
    assert models_in(answer) == {"gpt-6"}
