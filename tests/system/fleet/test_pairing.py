import asyncio

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.replies import question, right_answer, right_text, words
from tests.support.rig import COMPLETIONS, RESPONSES
from tests.support.waiting import until
from tests.system.fleet.parts import all_up, findings


async def front_door(rig, prefillers, decoders, *flags):
    specs = [[getattr(one, "address", one) for one in role] for role in (prefillers, decoders)]
    members = [f"--prefill={one}" for one in specs[0]] + [f"--decode={one}" for one in specs[1]]
    pd = await rig.pd(*members, *flags)
    await all_up(pd)
    return pd


async def ask_many(pd, count=12):
    texts = [f"case {number}" for number in range(count)]
    answers = await asyncio.gather(*(pd.post(question(COMPLETIONS, text)) for text in texts))
    assert [answer.texts for answer in answers] == [[right_text(text, 6)] for text in texts]


@pytest.mark.parametrize("way", ["plain", "nodes", "one node"])
@pytest.mark.parametrize("difference", [{"root": "v2"}, {"version": "0.35"}])
async def test_both_legs_go_to_engines_of_one_build(rig, difference, way):
    builds = [{"root": "v1", "version": "0.32"}, {"root": "v1", "version": "0.32"} | difference]
    prefillers = [await rig.sim("prefill", **build) for build in builds]
    decoders = [await rig.sim("decode", **build) for build in reversed(builds)]
    pd = await front_door(rig, prefillers, decoders * (way == "plain"), "--max-attempts", 1)
    for group in {"plain": [], "nodes": [decoders[:1], decoders[1:]], "one node": [decoders]}[way]:
        dp = await rig.dp("--independent", *(f"--rank={one.address}" for one in group), pd=pd)
        await all_up(dp)
    await pd.until_status(
        lambda s: (
            sum(len(m.get("ranks", "x")) for m in s["members"] if m["state"] == "up") == 4
            and all(r["state"] == "up" for m in s["members"] for r in m.get("ranks", []))
        )
    )
    await ask_many(pd)
    assert stat(prefillers + decoders, "requests") == [6] * 4
    for engine, partner in zip(prefillers, reversed(decoders), strict=True):
        assert set(engine.routes.recent_ids) == set(partner.routes.recent_ids)
    assert [one["level"] for one in findings(await pd.status(), "version")] == ["warning"]


async def test_a_decoder_without_a_partner_rests_until_it_is_the_only_one(rig):
    prefiller = await rig.sim("prefill", root="v1")
    old, new = [await rig.sim("decode", root=root) for root in ("v1", "v2")]
    pd = await front_door(rig, [prefiller], [old, new], "--retry-budget", 0)
    await ask_many(pd)
    assert stat([old, new], "requests") == [12, 0]
    assert [one["member"] for one in findings(await pd.status(), "version")] == [new.address]
    await old.stop()
    await pd.until_status(lambda status: findings(status, "down"))
    await ask_many(pd)
    status = await pd.status()
    assert (status["local_prefills"]["unreadable_kv"], status["recovery"]["ejections"]) == (12, 0)
    answer = await pd.post(question(RESPONSES, "a", stream=True), RESPONSES)
    assert answer.texts == [right_answer(RESPONSES, "a")]


async def test_a_request_whose_prefiller_goes_takes_another_decoder(rig):
    prefillers = [await rig.sim("prefill", root=root) for root in ("v1", "v2")]
    decoders = [await rig.sim("decode", root=root) for root in ("v1", "v2")]
    pd = await front_door(rig, prefillers, decoders, "--max-per-prefiller", 1)
    prefillers[0].routes.faults.add(Fault("hang"))
    asking = asyncio.create_task(ask_many(pd))
    await until(lambda: stat(decoders, "requests") == [0, 6])
    await prefillers[0].stop()
    await asking
    assert stat(decoders, "requests") == [0, 12]


async def test_labels_are_strict(rig):
    prefiller, labelled, bare = [await rig.sim(role) for role in ("prefill", "decode", "decode")]
    pd = await front_door(rig, [f"{prefiller.address},revision=2"], [bare], "--outage-grace", 0)
    assert "revision" in (await pd.get("/health")).error
    refused = await pd.post()
    assert (refused.status, "revision" in refused.error) == (503, True)
    await rig.join("decode", f"{labelled.address},revision=2", pd)
    await all_up(pd, 3)
    await ask_many(pd)
    assert stat([labelled, bare], "requests") == [12, 0]


async def test_a_stream_is_resumed_on_its_own_model(rig):
    engines = [await rig.sim("decode", root=root) for root in ("v1", "v2", "v1")]
    pd = await front_door(rig, [], engines, "--connector", "none")
    engines[0].routes.faults.add(Fault("cut", after_tokens=3))
    assert (await pd.post(question(COMPLETIONS, "a", 9, stream=True))).texts == [right_text("a", 9)]
    assert stat(engines, "requests") == [1, 0, 1]


@pytest.mark.parametrize("short", ["prefill", "decode", "rank", "none"])
@pytest.mark.parametrize("prompt", [words(2000), "a " * 600], ids=["seen", "underestimated"])
async def test_a_request_goes_where_its_length_fits(rig, short, prompt):
    role = "prefill" if short == "prefill" else "decode"
    pair = [await rig.sim(role, max_model_len=length) for length in (512, 16384)]
    other = [await rig.sim("decode" if role == "prefill" else "prefill", max_model_len=16384)]
    if short == "rank":
        pd = await front_door(rig, other, [])
        await all_up(await rig.dp("--independent", *(f"--rank={e.address}" for e in pair), pd=pd))
        await pd.until_status(
            lambda s: [r["state"] for r in s["members"][-1].get("ranks", [])] == ["up"] * 2
        )
        await pd.until_serving()
    elif short == "none":
        pd = await front_door(rig, [], pair, "--connector", "none")
    else:
        pd = await front_door(rig, *((pair, other) if role == "prefill" else (other, pair)))
    for _ in range(4):
        assert (await pd.post(question(COMPLETIONS, prompt))).texts == [right_text(prompt, 6)]
    before = stat(pair, "requests")
    await ask_many(pd)
    assert all(now > then for now, then in zip(stat(pair, "requests"), before, strict=True))
    assert (await pd.post(question(COMPLETIONS, words(17000)))).status == 400
    assert (await pd.status())["recovery"]["kv_stranded"] == 0


@pytest.mark.parametrize("connector", ["mooncake", "offloading"])
@pytest.mark.parametrize(("version", "local"), [("0.32", {"rank_header": 4}), ("0.35", {})])
async def test_no_hand_off_relies_on_a_rank_header_that_is_ignored(rig, connector, version, local):
    cluster = await start_cluster(rig, connector, dp_size=2, version=version)
    for number in range(4):
        answer = await cluster.pd.post(question(RESPONSES, f"a {number}"), RESPONSES)
        assert answer.texts == [right_answer(RESPONSES, f"a {number}")]
    assert await cluster.local_prefills() == local


@pytest.mark.parametrize("connector", ["nixl", "p2p-nccl", "ascend-layerwise"])
async def test_labels_are_strict_among_the_ranks_of_a_node(rig, connector):
    prefiller, *ranks = [
        await rig.sim(r, connector=connector) for r in ("prefill", "decode", "decode")
    ]
    pd = await front_door(rig, [f"{prefiller.spec},revision=0"], [], "--connector", connector)
    await rig.dp(*(f"--rank={one.spec},revision={n}" for n, one in enumerate(ranks)), pd=pd)
    if connector == "nixl":
        await pd.until_serving()
        await ask_many(pd)
        assert stat(ranks, "requests") == [12, 0]
    else:
        await pd.until_status(lambda status: "the same revision" in status["reason"])


async def test_a_named_member_keeps_its_label_when_its_heartbeats_stop(rig):
    prefiller, bare, labelled = [await rig.sim(role) for role in ("prefill", "decode", "decode")]
    pd = await front_door(rig, [prefiller], [bare, labelled])
    sidecar = await rig.join("decode", f"{labelled.address},revision=2", pd)
    await pd.until_status(lambda status: "revision" in status["members"][-1])
    await sidecar.stop()
    await ask_many(pd)
    assert stat([bare, labelled], "requests") == [12, 0]


async def test_a_decoder_that_is_needed_for_its_length_gets_no_foreign_kv(rig):
    prefiller = await rig.sim("prefill", root="v1")
    short, long = (
        await rig.sim("decode", root="v1", max_model_len=512),
        await rig.sim("decode", root="v2"),
    )
    pd = await front_door(rig, [prefiller], [short, long])
    assert (await pd.post(question(COMPLETIONS, words(900)))).texts == [right_text(words(900), 6)]
    assert stat([prefiller, short, long], "requests") == [0, 0, 1]
