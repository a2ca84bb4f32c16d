"""KV and streams never cross between weights."""

import asyncio

import pytest

from engine_sim.faults import Fault
from engine_sim.kv.ledger import Store
from tests.support.cluster import start_cluster, stat
from tests.support.mock_engine import SALT, decoded, prefilled
from tests.support.replies import question, right_text, words
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import all_up, split

pytestmark = pytest.mark.usefixtures("skipping_clock")

TEXT = words(600)
STREAM = question(COMPLETIONS, "a", 9, stream=True)


async def plain_door(rig, *members):
    pd = await rig.pd("--connector", "none", *(f"--decode={one}" for one in members))
    await all_up(pd)
    return pd


@pytest.mark.parametrize(
    ("roots", "labels"),
    [(("v1", "v2"), ("", "")), (("v", "v"), (",revision=1", ",revision=2"))],
    ids=["roots", "labels"],
)
async def test_a_stream_waits_for_its_own_weights_and_then_fails(rig, roots, labels):
    engines = [await rig.sim("decode", root=root) for root in roots]
    members = [f"--decode={e.address}{label}" for e, label in zip(engines, labels, strict=True)]
    pd = await rig.pd("--connector", "none", "--outage-grace", 0.2, *members)
    await all_up(pd)
    engines[0].routes.faults.add(Fault("hang", after_tokens=3))
    posting = pd.posting(STREAM)
    await until(lambda: stat(engines, "tokens")[0] >= 3)
    await engines[0].stop()
    assert "error" in (await posting).events[-1]
    assert stat(engines[1:], "requests") == [0]


async def test_a_stream_goes_on_when_its_own_weights_are_back(rig):
    old, new = [await rig.sim("decode", root=root) for root in ("v1", "v2")]
    later = await rig.sim("decode", root="v1", start=False)
    members = (f"--decode={one.address}" for one in (old, new, later))
    pd = await rig.pd("--connector", "none", *members)
    await pd.until_status(lambda s: [m["state"] for m in s["members"]].count("up") == 2)
    old.routes.faults.add(Fault("hang", after_tokens=3))
    posting = pd.posting(STREAM)
    await until(lambda: stat([old], "tokens")[0] >= 3)
    await old.stop()
    await pd.until_status(lambda status: status["waiting"]["decoder"])
    await later.start()
    assert (await posting).texts == [right_text("a", 9)]
    assert stat([new, later], "requests") == [0, 1]


async def test_a_stream_keeps_to_its_weights_among_the_ranks_of_a_node(rig):
    ranks = [await rig.sim("decode", root=root) for root in ("v1", "v2", "v2", "v1")]
    pd = await rig.pd("--connector", "none")
    await all_up(await rig.dp("--independent", *(f"--rank={e.address}" for e in ranks), pd=pd))
    await pd.until_status(
        lambda s: [r["state"] for m in s["members"] for r in m.get("ranks", [])] == ["up"] * 4
    )
    await pd.until_serving()
    ranks[0].routes.faults.add(Fault("hang", after_tokens=3))
    posting = pd.posting(STREAM)
    await until(lambda: stat(ranks, "tokens")[0] >= 3)
    await ranks[0].stop()
    assert (await posting).texts == [right_text("a", 9)]
    assert stat(ranks[1:], "requests") == [0, 0, 1]


@pytest.mark.parametrize(
    ("connector", "label", "outcome"),
    [
        ("ascend-mooncake", "", "local"),
        ("ascend-simple", "", "refused"),
        ("ascend-simple", ",revision=1", "handed over"),
    ],
)
async def test_no_hand_off_between_model_roots(rig, connector, label, outcome):
    prefiller = await rig.sim("prefill", connector=connector, root="/a")
    root = "/a" if label else "/b"
    sources = (prefiller.address,)
    decoder = await rig.sim("decode", connector=connector, root=root, kv_sources=sources)
    members = (f"--prefill={prefiller.address}{label}", f"--decode={decoder.address}{label}")
    pd = await rig.pd("--connector", connector, "--outage-grace", 0, *members)
    await all_up(pd)
    answer = await pd.post(question(COMPLETIONS, "a"))
    if outcome == "refused":
        assert (answer.status, "model root" in answer.error) == (503, True)
    else:
        assert answer.texts == [right_text("a", 6)]
    assert stat([prefiller], "requests") == [int(outcome == "handed over")]


async def test_equal_labels_vouch_for_different_paths(rig):
    engines = [await rig.sim("decode", root=root) for root in ("/a", "/b")]
    pd = await plain_door(rig, *(f"{one.address},revision=1" for one in engines))
    engines[0].routes.faults.add(Fault("cut", after_tokens=3))
    assert (await pd.post(STREAM)).texts == [right_text("a", 9)]
    assert stat(engines, "requests") == [1, 1]


def channel_of(engine):
    return engine.routes.ranks[0].dialect.channel


async def update_weights(cluster):
    assert (await cluster.pd.post(b"", "/pause")).status == 200
    engines = (*cluster.prefillers, *cluster.decoders)
    await asyncio.gather(*(one.client.post({"version": 1}, "/sim/weights") for one in engines))
    assert (await cluster.pd.post(b"", "/resume")).status == 200


@pytest.mark.parametrize("connector", ["lmcache", "offloading-p2p"])
async def test_a_store_never_gives_the_old_weights_kv(rig, connector):
    cluster = await start_cluster(rig, connector)
    pd, body = cluster.pd, question(COMPLETIONS, TEXT)
    assert (await pd.post(body)).texts == [right_text(TEXT, 6)]
    await update_weights(cluster)
    assert (await pd.post(body)).texts == [right_text(TEXT, 6, 1)]
    await pd.stop()
    await pd.start()
    await all_up(pd)
    assert (await pd.post(body)).texts == [right_text(TEXT, 6, 1)]


async def test_a_store_that_ignores_the_salt_must_be_emptied_first(rig):
    cluster = await start_cluster(rig, "shared-storage")
    pd, body = cluster.pd, question(COMPLETIONS, TEXT)
    assert (await pd.post(body)).texts == [right_text(TEXT, 6)]
    await until(lambda: stat(cluster.decoders, "probes")[0])
    await update_weights(cluster)
    refused = await pd.post(body)
    assert (refused.status, "must empty it" in refused.error) == (503, True)
    await pd.stop()
    await pd.start()
    await all_up(pd)
    assert (await pd.post(body)).status == 503
    channel_of(cluster.prefillers[0]).store = Store()

    async def served():
        return (answer := await pd.post(body)).status == 200 and answer

    assert (await until(served)).texts == [right_text(TEXT, 6, 1)]


async def test_such_a_store_serves_one_set_of_weights_at_a_time(rig):
    cluster = await start_cluster(rig, "shared-storage")
    pd, [old] = cluster.pd, cluster.prefillers
    await pd.post(question(COMPLETIONS, "z"))
    await until(lambda: stat(cluster.decoders, "probes")[0])
    config = {"connector": "shared-storage", "weights_version": 1, "root": "v2"}
    new = await rig.sim("prefill", **config)
    decoder = await rig.sim("decode", kv_sources=(old.address,), **config)
    channel_of(old).store = channel_of(new).store = Store()
    # The old weights refill the emptied store.
    assert (await pd.post(question(COMPLETIONS, TEXT))).status == 200
    for engine, role in ((new, "prefill"), (decoder, "decode")):
        await pd.post({"instances": engine.address, "type": role}, "/instances/add")
    await all_up(pd, 4)
    answers = [await pd.post(question(COMPLETIONS, TEXT)) for _ in range(6)]
    right = ([right_text(TEXT, 6)], [right_text(TEXT, 6, 1)])
    assert all(one.texts in right for one in answers if one.status == 200)
    assert {one.status for one in answers} == {200, 503}


async def test_a_frozen_decoder_holds_up_no_request_for_another(rig):
    prefiller, frozen, well = [await rig.mock(answer) for answer in (prefilled, None, decoded)]
    frozen.answer_question = lambda request: None
    members = (f"--prefill={prefiller.address}", *(f"--decode={e.address}" for e in (frozen, well)))
    pd = await rig.pd("--connector", "shared-storage", *members)
    await all_up(pd)
    stuck = pd.posting()
    await until(lambda: frozen.questions)
    assert (await pd.post()).status == 200
    stuck.cancel()


async def test_a_store_gets_one_salt_on_both_legs_and_on_every_route(rig, fleet):
    prefiller, decoder = await rig.mock(prefilled), await rig.mock(decoded)
    pd = await fleet(split(prefiller, decoder))
    await pd.post()
    await pd.reload(split(prefiller, decoder, connector="offloading"))
    await pd.post()
    assert prefiller.requests[-1].json["cache_salt"] == decoder.requests[-1].json["cache_salt"]
    await pd.post({"input": "a"}, "/v1/embeddings")
    assert prefiller.requests[-1].json == {"input": "a", "cache_salt": SALT}


async def test_a_prefiller_with_other_weights_comes_while_a_request_waits(rig):
    cluster = await start_cluster(rig, "ascend-mooncake", root="v1")
    pd, [old] = cluster.pd, cluster.prefillers
    new = await rig.sim("prefill", connector="ascend-mooncake", root="v2", weights_version=1)
    old.routes.faults.add(Fault("hang"))
    posting = pd.posting(question(COMPLETIONS, TEXT))
    await until(lambda: cluster.prefilled("requests"))
    await old.stop()
    await pd.until_status(lambda status: status["waiting"]["prefiller"])
    await pd.post({"instances": new.address, "type": "prefill"}, "/instances/add")
    assert (await posting).texts == [right_text(TEXT, 6)]
    assert stat([new], "requests") == [0]


async def test_a_dp_proxy_that_sends_no_heartbeats_names_its_ranks_weights(rig):
    ranks = [await rig.sim("decode", root=root) for root in ("v1", "v2")]
    dp = await rig.dp("--independent", *(f"--rank={one.address}" for one in ranks))
    await all_up(dp)
    pd = await plain_door(rig, dp.address)
    for rank in ranks:
        rank.routes.faults.add(Fault("cut", after_tokens=3))
    assert (await pd.post(STREAM)).texts == [right_text("a", 9)]
    assert sorted(stat(ranks, "requests")) == [0, 2]
