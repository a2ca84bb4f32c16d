"""Recognising SGLang engines, finding their ranks, and naming those that do not fit."""

import asyncio

import pytest

from engine_sim.api.fields import Refusal
from engine_sim.faults import Fault
from engine_sim.sglang.routes import SglangRoutes
from tests.support.cluster import stat
from tests.support.replies import question, right_answer, words
from tests.support.rig import CHAT, COMPLETIONS
from tests.support.waiting import cancel, until
from tests.system.fleet.parts import all_up, findings, plain, split, until_requests
from tests.system.sglang.parts import on_every_way, split_and_plain, start, taken

pytestmark = pytest.mark.usefixtures("skipping_clock")

PLAIN, SPLIT = {"family": "sglang"}, {"connector": "sglang"}


@on_every_way
@split_and_plain
async def test_probes_run_no_token_and_read_the_settings_once(rig, connector, way):
    cluster = await start(rig, connector=connector, way=way)
    await asyncio.sleep(70)
    engines = (*cluster.prefillers, *cluster.decoders)
    assert set(stat(engines, "health_tokens")) == set(stat(engines, "tokens")) == {0}
    assert set(stat(engines, "server_info_calls")) == {1}


async def test_ranks_and_the_bootstrap_port_need_not_be_named(rig):
    prefiller, decoder = [await rig.sim(r, dp_size=3, **SPLIT) for r in ("prefill", "decode")]
    pd = await rig.pd("--connector=sglang", "--prefill", prefiller.address)
    await rig.join("decode", decoder.address, pd)
    await all_up(pd, 6)
    for text in "abc":
        answer = await pd.post(question(CHAT, text), CHAT)
        assert answer.texts == [right_answer(CHAT, text)]
    assert sorted(one.bootstrap_room % 3 for one in taken(prefiller)) == [0, 1, 2]
    assert sorted(call.rank for call in decoder.routes.calls) == [0, 1, 2]


async def test_prefix_keeps_a_conversation_on_its_prefill_rank(rig):
    cluster = await start(rig, "--prefill-policy", "prefix", dp_size=4)
    for turn in range(1, 4):
        answers = [
            await cluster.pd.post(question(COMPLETIONS, words(1000 + 100 * turn, seed)))
            for seed in "abc"
        ]
    assert min(answer.cached_tokens for answer in answers) > 1000


@pytest.mark.parametrize("policy", ["barrier", "auto"])
async def test_a_policy_spreads_streams_over_the_decode_ranks(rig, policy):
    cluster = await start(rig, "--decode-policy", policy, dp_size=4)
    [decoder] = cluster.decoders
    decoder.routes.faults.add(Fault("hang", after_tokens=2, times=4))
    streams = [cluster.pd.posting(question(COMPLETIONS, words(500, s), 9, True)) for s in "abcd"]
    await until(lambda: len(decoder.routes.calls) == 4)
    assert {call.rank for call in decoder.routes.calls} == {0, 1, 2, 3}
    await cancel(streams)


@pytest.mark.parametrize(
    ("connector", "named_as", "role", "config", "cure"),
    [
        ("nixl", "decode", "decode", SPLIT, "--connector sglang"),
        ("nixl", "decode", "decode", PLAIN, "--connector none"),
        ("none", "decode", "decode", SPLIT, "--connector sglang"),
        ("sglang", "decode", "decode", PLAIN, "--disaggregation-mode decode"),
        ("sglang", "decode", "prefill", SPLIT, "name it with --prefill"),
        ("sglang", "prefill", "prefill", {}, "a --connector for vLLM"),
    ],
)
async def test_an_engine_that_does_not_fit_is_named(rig, connector, named_as, role, config, cure):
    engine = await rig.sim(role, **config)
    pd = await rig.pd("--connector", connector, f"--{named_as}", engine.address)
    [found] = findings(await pd.until_status(lambda s: findings(s, "misfit")), "misfit")
    assert (found["member"], cure in found["cure"]) == (engine.address, True)
    [report] = (await pd.post(b"", "/check")).json["deployments"]
    assert [one["kind"] for one in report["findings"] if one["level"] == "fault"] == ["misfit"]
    assert (await pd.post(question(COMPLETIONS, "a"))).status == 503
    assert stat([engine], "requests") == [0]


async def test_ranks_that_do_not_fit_are_named_behind_a_dp_proxy(rig):
    pd = await rig.pd("--connector", "none")
    await rig.dp("--rank", (await rig.sim("decode", **SPLIT)).spec, pd=pd)
    [found] = findings(await pd.until_status(lambda s: findings(s, "misfit")), "misfit")
    assert "--connector sglang" in found["cure"]


@pytest.mark.parametrize("flags", [(), ("--independent",)])
async def test_a_dp_proxy_does_not_serve_ranks_of_two_kinds(rig, flags):
    ranks = [await rig.sim("decode", **config) for config in ({}, PLAIN)]
    dp = await rig.dp(*flags, *(f"--rank={rank.spec}" for rank in ranks))
    status = await dp.until_status(lambda status: "several kinds" in status["reason"])
    assert "SGLang whole and vLLM" in status["reason"]


async def test_one_deployment_has_one_family_and_follows_its_members(rig, fleet):
    old, new = await rig.sim("decode"), await rig.sim("decode", **PLAIN)
    pd = await fleet(plain(old))
    await pd.post({"type": "decode", "instances": new.address}, "/instances/add")
    [found] = findings(await pd.until_status(lambda s: findings(s, "misfit")), "misfit")
    assert (found["member"], "of its own" in found["cure"]) == (new.address, True)
    await pd.post({"instances": old.address}, "/instances/drain")
    answer = await pd.post(question(CHAT, "a", 6, True), CHAT)
    assert answer.texts == [right_answer(CHAT, "a")]
    assert stat([old, new], "requests") == [0, 1]


async def test_a_request_is_made_ready_anew_for_an_engine_of_another_family(rig):
    old = await rig.sim("decode")
    pd = await rig.pd("--connector=none", "--decode", old.address)
    await pd.until_serving()
    old.routes.faults.add(Fault("hang"))
    request = pd.posting(question(CHAT, "a", 6, True) | {"bootstrap_room": 7}, CHAT)
    await until_requests(old)
    await old.stop()
    await pd.until_serving(False)
    new = await rig.sim("decode", port=old.port, **PLAIN)
    assert (await request).texts == [right_answer(CHAT, "a")]
    assert [one.bootstrap_room for one in taken(new)] == [None]


async def test_one_front_door_serves_both_families(rig, fleet):
    ours, theirs = [
        [await rig.sim(role, model=model, **config) for role in ("prefill", "decode")]
        for model, config in (("a", {}), ("b", SPLIT))
    ]
    pd = await fleet({"deployments": {"a": split(*ours), "b": split(*theirs, **SPLIT)}})
    for model in "ab":
        answer = await pd.post(question(CHAT, "q", 6, True, model), CHAT)
        assert answer.texts == [right_answer(CHAT, "q")]
    assert stat((ours[1], theirs[1]), "tokens") == [6, 6]


@on_every_way
async def test_a_check_passes_and_says_what_can_be_resumed(rig, way):
    cluster = await start(rig, way=way, dp_size=2)
    [report] = (await cluster.pd.post(b"", "/check")).json["deployments"]
    assert report["findings"] == []
    assert report["kv_moved"] == report["requests"] == 2
    resumable = [one["route"] for one in report["resume"] if one["can_resume"]]
    assert resumable == [COMPLETIONS, "/generate"]


async def test_an_engine_gets_no_work_until_it_has_told_its_settings(rig, monkeypatch):
    real, failures = SglangRoutes._server_info, [Refusal("busy", status=500)]

    def failing_once(self, port):
        if failures:
            raise failures.pop()
        return real(self, port)

    monkeypatch.setattr(SglangRoutes, "_server_info", failing_once)
    pd = await rig.pd("--connector=none", "--decode", (await rig.sim("prefill", **SPLIT)).address)
    status = await pd.until_status(lambda status: findings(status, "misfit"))
    assert (failures, status["serving"]) == ([], False)


async def test_a_dp_proxy_fits_again_once_its_ranks_have_been_replaced(rig):
    old = await rig.sim("decode", **PLAIN)
    pd = await rig.pd("--prefill", (await rig.sim("prefill")).address)
    await rig.dp("--rank", old.spec, pd=pd)
    await pd.until_status(lambda status: findings(status, "misfit"))
    await old.stop()
    await pd.until_status(lambda status: "ranks answer" in status["reason"])
    await rig.sim("decode", port=old.port)
    await pd.until_serving()
    assert (await pd.post(question(CHAT, "a"), CHAT)).texts == [right_answer(CHAT, "a")]
