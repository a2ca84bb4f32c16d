"""The front door's state files: old ones, full disks, and starts with other settings."""

import asyncio
import json
import os
import time

import pytest

from lockstep_cli.cli import make_parser
from lockstep_cli.operate import drain
from tests.support.rig import Client
from tests.support.waiting import settled, until
from tests.system.fleet.parts import ASK, RIGHT, all_up, paused, plain, until_held
from tests.system.tenants.parts import send, tenants

# As release 0.1.0 wrote it.
OLD_FILE = (
    '{"version":1,"deployments":{"default":{"added":{"decode":["%s,revision=r"]},'
    '"drained":{"%s":""},"removed":["%s"]}}}\n'
)


def state_file(rig, pd, ending=".json"):
    rig.state_dir.mkdir(exist_ok=True)
    return rig.state_dir / f"pd-proxy-{pd.port}{ending}"


async def restart(pd, config=None):
    await pd.stop()
    if config:
        pd.settings.config.write_text(json.dumps(config))
    await pd.start()


def at(pd, host):
    pd.url = f"http://{host}:{pd.port}"
    pd.flags += ["--host", host]


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2"])
async def test_the_file_of_the_last_release_opens_whole(rig, host):
    engines = added, drained, removed = [await rig.sim("decode") for _ in range(3)]
    named = [f"--decode={one.address}" for one in (drained, removed)]
    pd = await rig.pd("--connector", "none", *named, start=False)
    at(pd, host)
    state_file(rig, pd).write_text(OLD_FILE % tuple(one.address for one in engines))
    await pd.start()
    status = await pd.until_members({drained.address: "drained", added.address: "up"})
    assert status["members"][1]["revision"] == "r"
    assert status["held_out"]["removed"] == [removed.address]
    await pd.post({"instances": [drained.address, removed.address]}, "/instances/add")
    await restart(pd)
    await all_up(pd, 3)
    # No copy is left to bring the drain back.
    assert len(list(rig.state_dir.glob("*.json"))) == 1


async def test_a_rollback_finds_the_keys_that_it_knows(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine))
    await pd.post({"instances": engine.address}, "/instances/drain")
    await pd.post(b"", "/pause")
    content = json.loads(state_file(rig, pd).read_text())
    assert content["version"] == 1
    assert content["deployments"]["default"]["drained"] == {engine.address: ""}


async def test_a_drain_on_a_full_disk_says_so_and_is_saved_once_there_is_room(rig, fleet, capsys):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine))
    (draft := state_file(rig, pd, ".tmp")).symlink_to("/dev/full")
    answer = await pd.post({"instances": engine.address}, "/instances/drain")
    assert (answer.status, answer.json["saved"]) == (200, False)
    assert "no space left" in answer.json["warning"]
    assert "no space left" in (await pd.status())["state_error"]
    await drain.run(make_parser().parse_args(["drain", engine.address, "--url", pd.address]))
    assert "is not saved" in capsys.readouterr().err

    draft.unlink()
    await pd.until_status(lambda status: not status["state_error"])
    assert engine.address in state_file(rig, pd).read_text()
    await restart(pd)
    await pd.until_members({engine.address: "drained"})


async def test_a_disk_that_hangs_holds_up_no_request(rig, fleet):
    drained, other = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet(plain(drained, other))
    # Opening a pipe blocks until someone reads it.
    os.mkfifo(draft := state_file(rig, pd, ".tmp"))
    draining = pd.posting({"instances": drained.address}, "/instances/drain")
    await pd.until_members({drained.address: "drained", other.address: "up"})
    assert (await pd.post(ASK)).texts == RIGHT
    assert (await draining).json["saved"] is False
    reader = os.open(draft, os.O_RDONLY | os.O_NONBLOCK)
    draft.unlink()
    await until(state_file(rig, pd).exists)
    os.close(reader)


async def test_two_front_doors_on_one_port_keep_their_states_apart(rig, caplog):
    engine = await rig.sim("decode")
    first = await rig.pd("--connector", "none", "--decode", engine.address)
    await first.post({"instances": engine.address}, "/instances/drain")
    second = await rig.pd(start=False)
    second.port, second.flags = first.port, list(first.flags)
    at(second, "127.0.0.2")
    await second.start()
    await all_up(second, 1)
    assert f"{state_file(rig, first)} is for another --host" in caplog.text
    await second.post(b"", "/pause?hold_only=true")
    for pd in (first, second):
        await restart(pd)
    statuses = [await pd.status() for pd in (first, second)]
    assert [(bool(s["held_out"]["drained"]), s["paused"]) for s in statuses] == [
        (True, False),
        (False, True),
    ]


async def test_port_zero_leaves_nothing_for_a_stranger(rig, caplog):
    pd = await rig.pd("--port", 0)
    port = int(caplog.text.split("serving on http://127.0.0.1:")[1].split()[0])
    answer = await Client(rig.http, port).post(b"", "/pause")
    await pd.stop()
    assert (answer.json["saved"], list(rig.state_dir.glob("*"))) == (False, [])


async def test_a_start_without_a_deployment_does_not_forget_it(rig, fleet, caplog, skipping_clock):
    a, b, added = [await rig.sim("decode", model=name) for name in "abb"]
    both = {"deployments": {"a": plain(a), "b": plain(b)}}
    pd = await fleet(both)
    await pd.post({"instances": b.address}, "/instances/drain")
    await pd.post(
        {"instances": added.address, "type": "decode", "deployment": "b"}, "/instances/add"
    )
    await pd.post(b"", "/pause?deployment=b")

    await restart(pd, {"deployments": {"a": plain(a)}})
    assert "until deployment b is back" in caplog.text
    for change in ("drain", "add"):
        await pd.post({"instances": a.address}, f"/instances/{change}")

    await restart(pd, both)
    held = pd.posting(ASK | {"model": "b"})
    await until_held(pd, 1)
    await pd.until_status(lambda status: status["members"][0]["state"] == "up")
    assert (await pd.post(ASK | {"model": "a"})).status == 200
    await pd.post(b"", "/resume?deployment=b")
    assert (await held).status == 200
    await pd.until_members({a.address: "up", b.address: "drained", added.address: "up"})


async def test_a_drain_and_a_pause_follow_their_engines_to_another_name(rig, fleet):
    drained, other = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet({"deployments": {"a": plain(drained, other)}})
    await pd.post({"instances": drained.address}, "/instances/drain")
    await pd.post(b"", "/pause?deployment=a")
    await restart(pd, {"deployments": {"b": plain(drained, other)}})
    assert (await pd.get("/is_paused?deployment=b")).json["is_paused"]
    await pd.post(b"", "/resume?deployment=b")
    await pd.until_members({drained.address: "drained", other.address: "up"})
    await pd.post({"instances": drained.address}, "/instances/add")
    await restart(pd)
    assert not (await all_up(pd, 2))["paused"]


@pytest.mark.parametrize("name", ["a", "renamed"])
async def test_the_kv_of_old_weights_stays_out_of_reach_after_a_restart(rig, fleet, name):
    engine = await rig.mock(lambda request: request.reply({}))
    pd = await fleet({"deployments": {"a": plain(engine)}})
    await pd.post()
    assert "cache_salt" not in engine.requests[-1].json
    for path in ("/pause", "/resume"):
        await pd.post(b"", path)
    await restart(pd, {"deployments": {name: plain(engine)}})
    await all_up(pd, 1)
    await pd.post()
    assert "cache_salt" in engine.requests[-1].json


@pytest.mark.parametrize("deployment", ["a", "renamed"])
async def test_engines_that_are_no_longer_named_are_resumed_too(rig, fleet, deployment):
    old, new = await rig.sim("decode"), await rig.sim("decode")
    pd = await fleet({"deployments": {"a": plain(old)}})
    await pd.post(b"", "/pause")
    await restart(pd, {"deployments": {deployment: plain(new)}})
    assert (await pd.status())["paused"]
    assert (await pd.post(b"", "/resume")).json["pending"] == []
    assert paused([old]) == [False]


@pytest.mark.parametrize("flags", [(), ("--admin-key", "k")])
async def test_a_resume_waits_for_the_members_to_register_again(rig, flags):
    engines = [await rig.sim("decode") for _ in range(2)]
    headers = {"authorization": "Bearer k"} if flags else None
    pd = await rig.pd("--connector", "none", *flags)
    await rig.join("decode", engines[0].address, pd)
    await rig.dp("--rank", engines[1].address, *flags, pd=pd)
    await all_up(pd, 2)
    await pd.post(b"", "/pause", headers)
    await restart(pd)
    held = pd.posting(ASK)
    assert (await pd.post(b"", "/resume", headers)).json["success"]
    assert (await held).texts == RIGHT
    await until(lambda: paused(engines) == [False, False])


async def test_an_engine_whose_sidecar_has_restarted_too_is_resumed(rig):
    engine = await rig.sim("decode")
    pd = await rig.pd("--connector", "none")
    sidecar = await rig.join("decode", engine.address, pd)
    await all_up(pd, 1)
    await pd.post(b"", "/pause")
    await sidecar.stop()
    await restart(pd)
    await rig.join("decode", engine.address, pd)
    held = pd.posting(ASK)
    await until_held(pd, 1)
    assert (await pd.post(b"", "/resume")).status == 200
    assert (await held).texts == RIGHT


async def test_a_node_that_registers_after_the_resume_is_resumed_then(rig):
    engine, other = await rig.sim("decode"), await rig.sim("decode")
    pd = await rig.pd("--connector", "none", "--decode", other.address)
    dp = await rig.dp("--rank", engine.address, pd=pd)
    await all_up(pd, 2)
    await pd.post(b"", "/pause")
    await dp.stop()
    assert (await pd.post(b"", "/resume")).json["pending"] == [dp.url]

    await restart(pd)
    await dp.start()
    await all_up(pd, 2)
    # It is resumed once, and so another front door can pause it again.
    await engine.client.post(b"", "/pause")
    assert await settled(lambda: paused([engine])) == [True]


@pytest.mark.parametrize(("seconds_down", "served"), [(0, 0), (31, 1), (9999, 2), (-9999, 0)])
async def test_a_limit_refills_by_the_wall_clock(rig, fleet, seconds_down, served):
    pd = await fleet(plain(await rig.sim("decode")) | tenants(a={"requests-per-minute": 2}))
    await pd.stop()
    buckets = {"requests": {"size": 2, "level": 0}}
    account = {"version": 1, "tenant": "a", "time": time.time() - seconds_down, "usage": []}
    line = json.dumps(account | {"buckets": buckets})
    state_file(rig, pd, ".tenants.jsonl").write_text(f"\ufeff{line}\r\n{line[:30]}")
    await pd.start()
    await all_up(pd)
    answers = await asyncio.gather(*(send(pd, "a") for _ in range(3)))
    assert [answer.status for answer in answers].count(200) == served
    await restart(pd)
    await all_up(pd)
    assert (await send(pd, "a")).status == 429


async def test_a_tenant_keeps_its_usage_through_a_start_that_lacks_it(rig, fleet):
    members = plain(await rig.sim("decode"))
    pd = await fleet(members | tenants(a={"tokens-per-minute": 100_000}, b={}))
    await send(pd, "a", limit=300)
    await restart(pd, members | tenants(b={}))
    await all_up(pd)
    await send(pd, "b")
    await restart(pd, members | tenants(a={"tokens-per-minute": 1}, b={}))
    status = await all_up(pd)
    assert [one["usage"][0]["completion_tokens"] for one in status["tenants"]] == [300, 4]
    # What it used under a far higher limit does not lock it out for hours.
    assert int((await send(pd, "a")).headers.get("retry-after", 0)) <= 60
