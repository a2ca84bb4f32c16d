"""Priorities, private caches, pauses and adapters mean on SGLang what they mean on vLLM."""

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from tests.support.waiting import settled, until
from tests.system.fleet.parts import plain, split, until_held
from tests.system.sglang.parts import (
    ADMIN,
    APIS,
    on_every_way,
    split_and_plain,
    start,
    taken,
)
from tests.system.tenants.parts import CHAT_AND_BATCH, key, send, tenants, until_tokens

pytestmark = pytest.mark.usefixtures("skipping_clock")

SLOW = Fault("delay", after_tokens=3, seconds=3)
MINE = {"lora_name": "mine", "lora_path": "/adapters/mine"}
SPLIT = {"connector": "sglang"}


async def pair(rig, **config):
    return [await rig.sim(role, **SPLIT, **config) for role in ("prefill", "decode")]


@pytest.mark.parametrize(("low_first", "sign"), [(False, -1), (True, 1)])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES])
async def test_a_high_priority_goes_first_and_cannot_be_claimed(rig, fleet, path, low_first, sign):
    config = {"schedule_low_priority_values_first": low_first, "header_overrides": True}
    engines = await pair(rig, enable_priority_scheduling=True, **config)
    pd = await fleet(split(*engines, **SPLIT) | CHAT_AND_BATCH)
    claims = {"headers": {"x-override-priority": "99"}, "priority": -99}
    for tenant, fields in (
        ("chat", {}),
        ("batch", {}),
        ("batch", claims),
        ("chat", {"priority": 9}),
    ):
        assert (await send(pd, tenant, path=path, **fields)).status == 200
    for engine in engines:
        high, low, claimed, lowered = (sign * one.priority for one in taken(engine))
        assert high < low == claimed < lowered == 9


@on_every_way
async def test_without_tenants_a_lower_number_still_goes_first(rig, way):
    cluster = await start(rig, way=way, enable_priority_scheduling=True)
    for fields in ({}, {"priority": 3}):
        await cluster.pd.post(question(COMPLETIONS, "a") | fields)
    for engine in (*cluster.prefillers, *cluster.decoders):
        assert [one.priority for one in taken(engine)] == [0, -3]


async def test_an_engine_that_takes_no_priority_is_sent_none(rig, fleet):
    engines = await pair(rig, abort_on_priority_when_disabled=True)
    pd = await fleet(split(*engines, **SPLIT) | CHAT_AND_BATCH)
    assert (await send(pd, "batch", priority=5)).status == 200


@split_and_plain
@pytest.mark.parametrize("path", APIS)
async def test_tenants_do_not_share_a_cache(rig, fleet, connector, path):
    if connector == "none":
        members = plain(await rig.sim("decode", family="sglang"))
    else:
        members = split(*await pair(rig), **SPLIT)
    pd = await fleet(members | tenants(a={}, b={}))
    answers = [await send(pd, tenant, words(300), path=path) for tenant in "aab"]
    assert [answer.status for answer in answers] == [200] * 3
    assert [bool(answer.cached_tokens) for answer in answers] == [False, True, False]


@on_every_way
@split_and_plain
async def test_a_pause_waits_for_open_requests_and_holds_new_ones(rig, connector, way):
    cluster = await start(rig, connector=connector, way=way, **ADMIN)
    pd, engines = cluster.pd, (*cluster.prefillers, *cluster.decoders)
    cluster.decoders[0].routes.faults.add(Fault("delay", after_tokens=2, seconds=5))
    stream = pd.posting(question(CHAT, "a", 6, True), CHAT)
    await until_tokens(cluster.decoders, 2)
    assert (await pd.post(b"", "/pause")).status == 200
    assert (await stream).texts == [right_answer(CHAT, "a")]
    assert all(engine.routes.control.pause_mode for engine in engines)
    assert set(stat(engines, "flushes")) == {1}
    held = pd.posting(question(CHAT, "b"), CHAT)
    await until_held(pd, 1)
    assert await settled(lambda: held.done(), 10) is False
    assert (await pd.post(b"", "/resume")).status == 200
    assert (await held).texts == [right_answer(CHAT, "b")]
    assert set(stat(engines, "health_tokens")) == {0}


@on_every_way
@pytest.mark.parametrize("path", APIS)
async def test_a_stream_that_a_pause_aborts_does_not_look_whole(rig, path, way):
    cluster = await start(rig, way=way, **ADMIN)
    cluster.decoders[0].routes.faults.add(SLOW)
    stream = cluster.pd.posting(question(path, "a", 500, True), path)
    await until_tokens(cluster.decoders, 3)
    assert (await cluster.pd.post(b"", "/pause?mode=abort")).status == 200
    answer = await stream
    assert b"error" in answer.body
    assert not any(end in answer.body for end in (b"end_turn", b'"abort"', b"response.completed"))
    await cluster.pd.post(b"", "/resume")


async def test_a_message_that_someone_elses_pause_cuts_does_not_look_whole(rig):
    cluster = await start(rig, connector="none", **ADMIN)
    [engine] = cluster.decoders
    engine.routes.faults.add(SLOW)
    stream = cluster.pd.posting(question(MESSAGES, "a", 500, True), MESSAGES)
    await until_tokens([engine], 3)
    url = f"http://{engine.address}/pause_generation"
    await rig.http.post(url, json={"mode": "abort"}, headers=key("engine-key"))
    assert b"end_turn" not in (await stream).body


async def test_a_pause_without_the_admin_key_names_the_flag(rig):
    cluster = await start(rig)
    answer = await cluster.pd.post(b"", "/pause")
    assert (answer.status, b"--admin-api-key" in answer.body) == (500, True)


@on_every_way
async def test_an_adapter_is_asked_for_in_sglangs_way(rig, way):
    cluster = await start(rig, way=way, enable_lora=True, **ADMIN)
    pd = cluster.pd
    assert (await pd.post(MINE, "/load_lora_adapter")).status == 200
    for path in (COMPLETIONS, CHAT, MESSAGES):
        answer = await pd.post(question(path, "a", model="mine"), path)
        assert answer.json["model"] == "mine"
    for engine in (*cluster.prefillers, *cluster.decoders):
        assert [one.lora_path for one in taken(engine)] == ["mine"] * 3
    refused = await pd.post(question(RESPONSES, "a", model="mine"), RESPONSES)
    assert (refused.status, "no adapter" in refused.error) == (400, True)
    assert (await pd.post({"lora_name": "mine"}, "/unload_lora_adapter")).status == 200
    await until(lambda: not any(e.routes.adapters.loaded for e in cluster.decoders))
    assert (await pd.post(question(CHAT, "a", model="mine"), CHAT)).status == 404


async def test_an_unknown_model_is_not_answered_by_the_base_model(rig):
    cluster = await start(rig, "--any-model", connector="none")
    assert (await cluster.pd.post(question(CHAT, "a", model="other"), CHAT)).status == 404


async def test_a_client_cannot_name_an_adapters_cache(rig):
    cluster = await start(rig)
    for name in ("0a1b", "0a1b", "2c3d"):
        await cluster.pd.post(question(COMPLETIONS, "a") | {"extra_key": name})
    for engine in (*cluster.prefillers, *cluster.decoders):
        first, again, other = (call.body["extra_key"] for call in engine.routes.calls)
        assert first == again != other
        assert first.endswith(":")  # an adapter's id does not


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_an_adapter_is_replaced_in_place_even_where_it_was_missing(rig, way):
    cluster = await start(rig, way=way, enable_lora=True, **ADMIN)
    pd, engines = cluster.pd, (*cluster.prefillers, *cluster.decoders)
    await pd.post(MINE, "/load_lora_adapter")
    engines[0].routes.adapters.loaded.clear()
    newer = MINE | {"lora_path": "/adapters/newer", "load_inplace": True}
    assert (await pd.post(newer, "/load_lora_adapter")).status == 200
    assert all("/adapters/newer" in str(engine.routes.adapters.loaded) for engine in engines)
    assert (await pd.post(question(CHAT, "a", model="mine"), CHAT)).status == 200
    engines[0].routes.adapters.loaded.clear()
    await pd.post({"lora_name": "mine"}, "/unload_lora_adapter")
    assert (await pd.post(question(CHAT, "a", model="mine"), CHAT)).status == 404


@pytest.mark.parametrize("name", ["mine", "simulated:mine"])
async def test_no_name_brings_back_an_adapter_that_was_unloaded(rig, name):
    cluster = await start(rig, "--any-model", enable_lora=True, **ADMIN)
    for path in ("/load_lora_adapter", "/unload_lora_adapter"):
        assert (await cluster.pd.post(MINE, path)).status == 200
    assert (await cluster.pd.post(question(CHAT, "a", model=name), CHAT)).status == 404
    assert not cluster.decoders[0].routes.adapters.loaded


async def test_a_dp_proxy_takes_an_adapter_on_generate(rig):
    cluster = await start(rig, connector="none", way="http", adapters=("mine",))
    answer = await cluster.nodes[0].post({"input_ids": [41], "lora_path": "mine"}, "/generate")
    assert (answer.status, taken(cluster.decoders[0])[0].lora_path) == (200, "mine")


@pytest.mark.parametrize(("connector", "mode"), [("sglang", "in_place"), ("none", "retract")])
async def test_only_a_plain_engine_computes_kept_requests_again(rig, connector, mode):
    cluster = await start(rig, connector=connector, **ADMIN)
    assert (await cluster.pd.post(b"", "/pause?mode=keep")).status == 200
    assert cluster.decoders[0].routes.control.pause_mode == mode
