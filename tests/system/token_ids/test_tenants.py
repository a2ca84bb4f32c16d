"""Tenants' caches, priorities, limits and usage on /inference/v1/generate."""

import json

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster
from tests.support.token_ids import GENERATE, ask_ids, ids_in, pieces, right_ids
from tests.system.fleet.parts import plain, split
from tests.system.tenants.parts import CHAT_AND_BATCH, key, log_lines, tenants

PRIVATE = tenants(a={"private-cache": True}, b={"private-cache": True})
NO_USAGE = {"choices": [{"index": 0, "token_ids": [5, 6, 7], "finish_reason": "stop"}]}


def counts(line):
    return line["prompt_tokens"], line["completion_tokens"], line["estimated"]


@pytest.fixture
async def engines(rig, tmp_path):
    config = {"scale_out": True, "request_log": str(tmp_path / "requests")}
    return [await rig.sim(role, **config) for role in ("prefill", "decode")]


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_usage_is_logged_exactly_even_if_it_was_not_asked_for(rig, tmp_path, way):
    log = tmp_path / "usage"
    cluster = await start_cluster(rig, "nixl", "--usage-log", log, way=way, scale_out=True)
    await cluster.pd.post(ask_ids(), GENERATE)
    for faults in (0, 1):
        cluster.decoders[0].routes.faults.add(Fault("cut", after_tokens=3, times=faults))
        answer = await cluster.pd.post(ask_ids() | {"stream": True}, GENERATE)
        assert ids_in(answer) == [right_ids()]
        assert all(one["choices"] for one in pieces(answer))
    lines = await log_lines(log, 3)
    assert list(map(counts, lines)) == [(40, 8, [])] * 3
    assert [line["cached_tokens"] for line in lines] == [0, 32, 32]


async def test_a_reply_without_usage_is_counted_by_its_ids(rig, fleet, tmp_path):
    engine = await rig.mock(lambda request: request.reply(NO_USAGE))
    pd = await fleet(plain(engine), "--usage-log", tmp_path / "usage")
    assert (await pd.post(ask_ids(), GENERATE)).json == NO_USAGE
    [line] = await log_lines(tmp_path / "usage", 1)
    assert counts(line) == (40, 3, ["cached_tokens"])


async def test_the_limit_on_tokens_counts_the_ids(fleet, engines):
    pd = await fleet(split(*engines) | tenants(a={"tokens-per-minute": 100}))
    answers = [await pd.post(ask_ids(), GENERATE, key("a")) for _ in range(4)]
    assert [answer.status for answer in answers] == [200, 200, 429, 429]


async def test_a_private_cache_is_kept_from_other_tenants(fleet, engines):
    pd = await fleet(split(*engines) | PRIVATE)
    answers = [await pd.post(ask_ids(), GENERATE, key(name)) for name in "aba"]
    assert [answer.cached_tokens for answer in answers] == [0, 0, 32]


@pytest.mark.parametrize(
    ("name", "media"),
    [
        ("features", {"mm_hashes": {"image": ["chosen"]}, "kwargs_data": None}),
        ("content_parts", [{"type": "image_url", "uuid": "chosen"}]),
    ],
)
async def test_so_are_its_media(rig, fleet, name, media):
    engine = await rig.mock(lambda request: request.reply(NO_USAGE))
    pd = await fleet(plain(engine) | PRIVATE)
    for tenant in "aba":
        await pd.post(ask_ids() | {name: media}, GENERATE, key(tenant))
    first, other, again = (json.dumps(request.json[name]) for request in engine.requests)
    assert first == again != other
    assert len(first) == len(json.dumps(media).replace("chosen", "0" * 64))


async def test_both_legs_have_the_tenants_priority(fleet, engines, tmp_path):
    pd = await fleet(split(*engines) | CHAT_AND_BATCH)
    for tenant, fields in (("chat", {}), ("batch", {}), ("batch", {"priority": -9})):
        await pd.post(ask_ids() | fields, GENERATE, key(tenant))
    entries = await log_lines(tmp_path / "requests", 6)
    priorities = [one["priority"] for one in entries if "generate-tokens" in one["id"]]
    assert priorities == [priorities[0]] * 2 + [priorities[2]] * 4
    assert priorities[0] < priorities[2]
