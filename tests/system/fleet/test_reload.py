import asyncio
import json
import signal

import pytest

from engine_sim.faults import Fault
from lockstep_cli.local_cluster import LocalCluster
from tests.support.cluster import stat
from tests.support.rig import Client
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, plain, split, until_requests

pytestmark = pytest.mark.usefixtures("skipping_clock")


async def test_members_that_stay_keep_their_state(rig, fleet):
    stays, drained, goes, comes, added = [await rig.sim("decode") for _ in range(5)]
    pd = await fleet(plain(stays, drained, goes))
    for _ in range(3):
        await pd.post(ASK)
    await pd.post({"instances": drained.address}, "/instances/drain")
    await pd.post({"instances": added.address, "type": "decode"}, "/instances/add")
    await pd.until_status(lambda status: status["members"][-1]["state"] == "up")

    answer = await pd.reload(plain(stays, drained, comes, **{"decode-policy": "least-requests"}))
    assert answer.json == {"success": True, "deployments": ["default"], "needs_restart": []}
    members = {m["address"]: (m["state"], m["requests"]) for m in (await pd.status())["members"]}
    assert members == {
        stays.address: ("up", 1),
        drained.address: ("drained", 1),
        added.address: ("up", 0),
        comes.address: ("up", 0),
    }
    for _ in range(3):
        await pd.post(ASK)
    assert stat([stays, drained, goes, comes, added], "requests") == [2, 1, 1, 1, 1]


@pytest.mark.parametrize("change", ["connector", "members", "deployment", "options"])
async def test_running_and_waiting_requests_outlive_any_change(rig, fleet, change):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    other = await rig.sim("decode", model="other")
    limits = {"max-per-prefiller": 1, "max-per-rank": 2, "outage-grace": 0}
    pd = await fleet(limits | {"deployments": {"a": split(prefiller, decoder)}})
    prefiller.routes.faults.add(Fault("stuck"))
    asked = [pd.posting(ASK | {"stream": n % 2 == 0}) for n in range(4)]
    await pd.until_status(lambda s: (s["waiting"]["prefiller"], s["waiting"]["decoder"]) == (1, 2))

    labelled = {
        "prefill": f"{prefiller.address},revision=2",
        "decode": f"{decoder.address},revision=2",
    }
    deployments = {
        "connector": {"a": plain(decoder)},
        "members": {"a": plain(other)},
        "deployment": {"b": plain(other)},
        "options": {"a": labelled},
    }
    reloading = asyncio.create_task(
        pd.reload(limits | {"probe-timeout": 2, "deployments": deployments[change]})
    )
    assert (await reloading).status == 200
    if change in ("members", "deployment"):
        assert (await pd.post(ASK)).status in (404, 503)
    prefiller.routes.faults.clear()
    assert [answer.texts for answer in await asyncio.gather(*asked)] == [RIGHT] * 4
    assert stat([prefiller, decoder], "requests") == [4, 4]


async def test_an_open_request_keeps_its_deadline_and_a_new_one_gets_the_new(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine))
    engine.routes.faults.add(Fault("delay", seconds=1.5))
    old = pd.posting(ASK)
    await until_requests(engine)
    await pd.reload(plain(engine, **{"reply-timeout": 0.1, "max-attempts": 1}))
    engine.routes.faults.add(Fault("hang"))
    assert [(await pd.post(ASK)).status, (await old).status] == [504, 200]


async def test_a_higher_limit_lets_waiting_requests_in(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine, **{"max-per-rank": 1}))
    engine.routes.faults.add(Fault("hang"))
    hung = pd.posting(ASK)
    await until_requests(engine)
    waiting = pd.posting(ASK)
    await pd.until_status(lambda status: status["waiting"]["decoder"])
    await pd.reload(plain(engine))
    assert (await waiting).texts == RIGHT
    hung.cancel()


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "the file is empty"),
        ("decode: [", "line 1"),
        ("max-per-rnak: 1", "did you mean max-per-rank?"),
        ("deployments: {a: {connector: lmcache}}", "needs a restart"),
    ],
)
async def test_a_bad_file_changes_nothing(rig, fleet, text, said):
    config = plain(await rig.sim("decode"))
    pd = await fleet(config)
    answer = await pd.reload(text)
    assert (answer.status, said in answer.error) == (400, True)
    assert said in (await pd.status())["config"]["error"]
    assert b"\nlockstep_reload_failed 1" in (await pd.get("/metrics")).body
    assert (await pd.post(ASK)).texts == RIGHT
    await pd.reload(config)
    assert (await pd.status())["config"] == {"reloads": 1, "error": "", "needs_restart": []}


async def test_keys_are_rotated_and_what_needs_a_restart_is_named(rig, fleet):
    config = plain(await rig.sim("decode"), **{"api-key": "old"})
    pd = await fleet(config)
    answer = await pd.reload(config | {"api-key": "new", "lease": 99, "cluster-key": "secret"})
    assert sorted(answer.json["needs_restart"]) == ["cluster-key", "lease"]
    answers = [await pd.post(ASK, headers={"x-api-key": key}) for key in ("old", "new")]
    assert [answer.status for answer in answers] == [401, 200]
    assert (await pd.reload(config)).json["needs_restart"] == []


async def test_without_a_file_there_is_nothing_to_reload(rig):
    answer = await (await rig.pd()).post(b"", "/reload")
    assert (answer.status, "without --config" in answer.error) == (400, True)


async def test_sighup_reloads_a_front_door_and_kills_no_proxy(rig, tmp_path):
    path, engine = tmp_path / "lockstep.yaml", await rig.sim("decode")
    path.write_text("connector: none")
    async with LocalCluster() as cluster:
        pd, dp = cluster.pd_proxy("--config", path), cluster.dp_proxy(None)
        for proxy in (pd, dp):
            await cluster.wait_until(proxy, "/live")
        path.write_text(json.dumps(plain(engine)))
        for proxy in (pd, dp):
            proxy.process.send_signal(signal.SIGHUP)
        await cluster.wait_until(pd)
        assert (await Client(rig.http, pd.port).post(ASK)).texts == RIGHT
        await until(lambda: "reloaded" in pd.log.read_text())
        await cluster.wait_until(dp, "/live")


async def test_drains_and_added_and_removed_members_outlast_a_restart(rig, fleet, tmp_path):
    drained, removed, added, other = [await rig.sim("decode") for _ in range(4)]
    config = {"deployments": {"a": plain(drained, removed), "b": plain(other)}}
    pd = await fleet(config, "--state-dir", tmp_path)
    new = {"instances": f"{added.address},revision=r", "type": "decode"}
    assert "give its deployment" in (await pd.post(new, "/instances/add")).error
    await pd.post(new | {"deployment": "a"}, "/instances/add")
    await pd.post({"instances": drained.address}, "/instances/drain")
    await pd.post({"instances": removed.address}, "/instances/remove")
    await pd.stop()
    await pd.start()
    states = {drained.address: "drained", added.address: "up", other.address: "up"}
    status = await pd.until_members(states)
    assert (status["members"][1]["deployment"], status["members"][1]["revision"]) == ("a", "r")

    await pd.post({"instances": [drained.address, removed.address]}, "/instances/add")
    await pd.stop()
    await pd.start()
    await all_up(pd, 4)


@pytest.mark.parametrize("content", ['{"version": 2}', "{", '{"version":1,"deployments":[]}'])
async def test_a_state_file_that_cannot_be_read_is_kept_aside(rig, tmp_path, content):
    pd = await rig.pd("--state-dir", tmp_path, start=False)
    (tmp_path / f"pd-proxy-{pd.port}.json").write_text(content)
    await pd.start()
    assert (tmp_path / f"pd-proxy-{pd.port}.unreadable").read_text() == content


async def test_a_member_that_moves_to_another_deployment_stays_drained(rig, fleet):
    drained, other = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet(plain(drained, other))
    await pd.post({"instances": drained.address}, "/instances/drain")
    await pd.reload({"deployments": {"a": plain(drained, other)}})
    await pd.until_members({drained.address: "drained", other.address: "up"})


async def test_decoders_that_wait_for_kv_get_it_from_their_own_revision(rig, fleet):
    connector = {"connector": "ascend-layerwise"}
    engines = [await rig.sim(role, **connector) for role in ("prefill", "decode") * 2]

    def config(prefiller, decoder, label):
        members = {"prefill": prefiller.spec, "decode": decoder.spec}
        labelled = {role: f"{spec},revision={label}" for role, spec in members.items()}
        return connector | labelled | {"max-per-prefiller": 1, "outage-grace": 0}

    pd = await fleet(config(*engines[:2], "v1"))
    engines[0].routes.faults.add(Fault("stuck"))
    asked = [pd.posting(ASK) for _ in range(3)]
    await pd.until_status(lambda status: status["waiting"]["prefiller"] == 2)
    await pd.reload(config(*engines[2:], "v2"))
    engines[0].routes.faults.clear()
    assert [answer.texts for answer in await asyncio.gather(*asked)] == [RIGHT] * 3
    assert stat(engines, "requests") == [3, 3, 0, 0]
