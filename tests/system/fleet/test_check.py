import asyncio
import json

import pytest
import zmq

from engine_sim.faults import Fault
from lockstep_cli import cli
from lockstep_cli.operate import check
from proxy_core.errors import StartupError
from tests.support.cluster import KV_CONNECTORS, start_cluster, stat
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import question, words
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled
from tests.system.fleet.parts import all_up, findings, plain, split

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def faults(pd):
    report = (await pd.post(b"", "/check")).json
    found = [one for each in report["deployments"] for one in each["findings"]]
    assert all(one["cure"] for one in found)
    at_fault = {(one["kind"], one["member"]) for one in found if one["level"] == "fault"}
    assert report["ok"] == (not at_fault)
    return at_fault


async def leave_kv_behind(pd):
    """A decoder that does not pull strands KV. The rig allows that once a proxy has stopped."""
    await pd.stop()


async def front_door(rig, prefillers, decoders, *flags):
    members = [f"--prefill={e.address}" for e in prefillers] + [
        f"--decode={e.address}" for e in decoders
    ]
    pd = await rig.pd(*members, *flags)
    await all_up(pd)
    return pd


@pytest.mark.parametrize("connector", KV_CONNECTORS)
async def test_a_sound_cluster_passes_and_every_engine_is_used(rig, connector):
    cluster = await start_cluster(rig, connector, prefillers=2, decoders=3, scale_out=True)
    report = (await cluster.pd.post(b"", "/check")).json
    trials = 6 if connector == "ascend-simple" else 3  # there, any one pair may be set up wrongly
    sound = {"name": "default", "requests": trials, "kv_moved": trials, "findings": []}
    if connector == "shared-storage":
        assert "store ignores cache_salt" in report["deployments"][0]["findings"].pop()["problem"]
    assert len(report["deployments"][0].pop("resume")) == 4
    assert report == {"ok": True, "deployments": [sound]}
    assert all(stat(cluster.prefillers + cluster.decoders, "probes"))


async def test_every_rank_behind_a_dp_proxy_is_checked(rig):
    prefiller = await rig.sim("prefill", scale_out=True)
    ranks = [await rig.sim("decode", connector=name) for name in ("nixl", "none", "nixl")]
    pd = await front_door(rig, [prefiller], [])
    dp = await rig.dp(*(f"--rank={rank.address}" for rank in ranks), "--heartbeat", 0.05, pd=pd)
    await pd.until_status(lambda s: s["serving"] and "pulled_tokens" in s["members"][-1])
    [one] = (await pd.post(b"", "/check")).json["deployments"]
    [finding] = one["findings"]
    assert (one["kv_moved"], finding["kind"], finding["member"]) == (2, "kv_not_pulled", dp.address)
    assert ranks[1].address in finding["problem"]
    await leave_kv_behind(pd)


@pytest.mark.parametrize(
    ("role", "config", "kind"),
    [
        ("decode", {"connector": "none"}, "kv_not_pulled"),
        ("prefill", {"connector": "none"}, "no_hand_off"),
        ("decode", {"model": "other"}, "model"),
    ],
)
async def test_only_the_member_at_fault_is_named(rig, role, config, kind):
    engines = {name: [await rig.sim(name)] for name in ("prefill", "decode")}
    engines[role].append(bad := await rig.sim(role, **config))
    pd = await front_door(rig, *engines.values())
    assert await faults(pd) == {(kind, bad.address)}
    await leave_kv_behind(pd)


async def test_a_failing_member_is_told_from_its_partner(rig):
    prefillers = [await rig.sim("prefill") for _ in range(2)]
    decoders = [await rig.sim("decode") for _ in range(2)]
    decoders[1].routes.faults.add(Fault("refuse", times=-1))
    pd = await front_door(rig, prefillers, decoders)
    assert await faults(pd) == {("request", decoders[1].address)}


async def test_a_wrong_connector_is_named_as_the_cure(rig, capsys):
    engines = [await rig.sim(role) for role in ("prefill", "decode")]
    pd = await front_door(rig, engines[:1], engines[1:], "--connector", "offloading")
    for flags in ([], ["--json"]):
        with pytest.raises(StartupError, match="1 fault"):
            await check.run(cli.make_parser().parse_args(["check", pd.url, *flags]))
    words_said, _, as_json = capsys.readouterr().out.partition("{")
    assert f"fault: {engines[1].address}" in words_said
    assert "offloading is the right --connector" in words_said
    assert json.loads("{" + as_json)["ok"] is False


async def test_kv_that_moved_under_the_previous_connector_proves_nothing(rig, fleet):
    """The heartbeat that counts the first request arrives after the check has begun."""
    prefiller, decoder = [await rig.sim(role) for role in ("prefill", "decode")]
    pd = await fleet(config := {"prefill": [prefiller.address]})
    dp = await rig.dp("--rank", decoder.address, "--heartbeat", 1, pd=pd)
    await pd.until_status(lambda s: s["serving"] and "pulled_tokens" in s["members"][-1])
    assert (await pd.post(question(COMPLETIONS, words(2000), 2))).status == 200
    assert (await pd.reload(config | {"connector": "offloading"})).status == 200
    assert await faults(pd) == {("kv_not_pulled", dp.address)}


async def test_lengths_versions_and_keys_are_compared(rig):
    prefiller = await rig.sim("prefill", max_model_len=512, version="0.32")
    decoders = [await rig.sim("decode", version=version) for version in ("0.32", "0.35")]
    pd = await front_door(rig, [prefiller], decoders)
    keyed = await rig.dp("--rank", decoders[0].address, "--api-key", "k")
    await keyed.until_serving()
    await pd.post({"instances": keyed.address, "type": "decode"}, "/instances/add")
    expected = {
        ("length", prefiller.address),
        ("version", decoders[1].address),
        ("key", keyed.address),
    }
    assert await faults(pd) >= expected


async def test_what_cannot_be_told_is_a_warning(rig, capsys):
    pd = await front_door(rig, [await rig.mock(prefilled)], [await rig.mock(decoded)])
    await check.run(cli.make_parser().parse_args(["check", pd.url]))
    said = capsys.readouterr().out
    assert "is sound" in said
    assert "warning" in said


async def test_plain_and_embedding_deployments_pass_and_an_empty_one_fails(rig, fleet):
    pair = [await rig.sim(role) for role in ("prefill", "decode")]
    small, embedder = (
        await rig.sim("decode", model="s"),
        await rig.sim("decode", model="e", pooling=True),
    )
    deployments = {"a": split(*pair), "b": plain(small), "c": plain(embedder)}
    pd = await fleet({"deployments": deployments})
    assert await faults(pd) == set()
    await pd.reload({"deployments": deployments | {"d": {}}})
    assert await faults(pd) == {("down", "")}
    assert (await pd.post(b"", "/check?deployment=a")).json["ok"]


async def test_a_decoder_that_does_not_pull_is_seen_in_service(rig):
    decoders = [await rig.sim("decode", connector=name) for name in ("nixl", "none")]
    pd = await front_door(rig, [await rig.sim("prefill")], decoders)
    await asyncio.gather(*(pd.post(question(COMPLETIONS, words(20, f"{n}-"))) for n in range(8)))
    status = await pd.until_status(lambda status: findings(status, "kv_not_pulled"))
    assert [one["member"] for one in findings(status, "kv_not_pulled")] == [decoders[1].address]
    assert b'lockstep_findings{kind="kv_not_pulled"} 1' in (await pd.get("/metrics")).body
    await leave_kv_behind(pd)


async def test_cached_prompts_and_local_prefills_accuse_no_one(rig):
    cluster = await start_cluster(rig, "nixl", "--max-local-prefill", 30)
    for number in range(8):
        for text in (words(64), words(8, f"{number}-")):
            await cluster.pd.post(question(COMPLETIONS, text))

    async def found():
        return (await cluster.pd.status())["deployments"][0]["findings"]

    assert await settled(found) == []


async def test_a_lost_member_is_shown_until_it_returns(rig):
    pd, engine = await rig.pd("--lease", 0.3), await rig.sim("decode")
    peer = rig.peer(zmq.DEALER, connect=pd.register)
    await peer.send(type="D", http_address=engine.address, zmq_address="")
    status = await pd.until_status(lambda status: findings(status, "lost"))
    assert findings(status, "lost")[0]["member"] == engine.address
    await rig.join("decode", engine.address, pd, flags=["--heartbeat", "0.05"])
    await pd.until_status(lambda status: status["members"] and not findings(status, "lost"))
