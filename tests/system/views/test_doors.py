"""What an operator sees of front doors that share a real store."""

import asyncio
import json

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from engine_sim.faults import Fault
from lockstep_cli.local_cluster import free_port
from tests.support.doors import CLUSTER_KEY, Wire, running_store, start_doors
from tests.system.tenants.parts import send, tenants


def kinds(status):
    return {finding["kind"] for finding in status["findings"]}


def other_door(status):
    [door] = [door for door in status["doors"] if not door["this"]]
    return door


async def until_both_answer(door):
    return await door.until_status(lambda it: [one["answered"] for one in it["doors"]] == [1, 1])


async def metric(door, name, **labels):
    families = text_string_to_metric_families((await door.get("/metrics")).body.decode())
    samples = (one for family in families for one in family.samples if one.name == name)
    return sum(one.value for one in samples if labels.items() <= one.labels.items())


@pytest.fixture
async def engine(rig):
    engine = await rig.sim("decode", connector="none")
    engine.flags = "--connector", "none", "--decode", engine.address
    return engine


async def test_any_door_shows_the_sums_and_the_store_sees_no_client_text(
    rig, store, engine, tmp_path
):
    config = tenants(chat={"keys": ["chat label=private-label"], "max-concurrent": 1})
    (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    a, b = await start_doors(rig, *[(*store.flags, *engine.flags, "--config", path)] * 2)
    for door in (a, b):
        await door.until_serving()
    for door in (a, b, b):
        assert (await send(door, "chat", "x y z", 5, stream=True)).status == 200
    engine.routes.faults.add(Fault("hang", after_tokens=2))
    held = send(b, "chat", stream=True, headers={"x-request-id": "private-id"})
    await b.until_status(lambda status: status["members"][0]["in_flight"])
    assert (await send(b, "chat")).status == 429
    listening = store.client.pubsub(ignore_subscribe_messages=True)
    listening.psubscribe("*")
    listening.get_message(timeout=5)

    for door in (a, b):
        status = await until_both_answer(door)
        [tenant], [member], [key] = status["tenants"], status["members"], status["keys"]
        assert status["in_flight"] == status["deployments"][0]["in_flight"] == 1
        assert (member["in_flight"], member["requests"], key["requests"]) == (1, 4, 5)
        assert (tenant["in_flight"], tenant["limited"]["concurrent"]) == (1, 1)
        assert [(one["requests"], one["completion_tokens"]) for one in tenant["usage"]] == [(3, 15)]
        assert status["store"] == {"url": store.url, "reachable": True, "error": ""}
        assert (status["findings"], other_door(status)["differs"]) == ([], [])
    assert (await b.status())["oldest_request"]["id"] == "private-id"
    status = await a.status()
    assert status["oldest_request"]["door"] == other_door(status)["name"]
    assert other_door(status)["in_flight"] == 1
    published = b"".join(one["data"] for one in iter(listening.get_message, None))
    listening.close()
    assert b"buffered_bytes" in published
    assert b"private-" not in published

    # Prometheus adds the doors up itself.
    assert [await metric(one, "lockstep_requests_in_flight") for one in (a, b)] == [0, 1]
    assert [await metric(one, "lockstep_tenant_requests_total") for one in (a, b)] == [1, 2]
    assert await metric(a, "lockstep_doors") == 2
    held.cancel()
    await asyncio.wait([held])


async def test_a_door_whose_config_differs_is_named_until_it_reloads(
    rig, store, engine, tmp_path, lockstep
):
    paths = [tmp_path / name for name in ("a.yaml", "b.yaml")]
    usual = {"max-per-rank": 4} | tenants(chat={"requests-per-minute": 20})
    odd = {"max-per-rank": 7654} | tenants(chat={"requests-per-minute": 9876}, extra={})
    for path, config in zip(paths, (usual, odd), strict=True):
        path.write_text(yaml.safe_dump(config))
    flags = [(*store.flags, *engine.flags, "--config", path) for path in paths]
    a, b = await start_doors(rig, flags[0], (*flags[1], "--log-level", "debug"))
    status = await until_both_answer(a)
    names = ["max-per-rank", "tenants.chat.requests-per-minute", "tenants.extra"]
    assert (other_door(status)["differs"], kinds(status)) == (names, {"config"})
    assert await metric(a, "lockstep_door_findings", kind="config") == 1

    shown = (await lockstep("status", "--url", a.url, "--url", b.url)).out
    assert shown.count("Front doors") == 1
    assert f"{other_door(status)['name']} has other settings than this one: max-per" in shown

    paths[1].write_text(yaml.safe_dump(usual))
    assert (await b.post(path="/reload")).status == 200
    await a.until_status(lambda status: not status["findings"] + other_door(status)["differs"])


async def test_a_door_that_is_cut_off_says_so_and_the_other_loses_it(rig, store, engine):
    async with Wire(store) as wire:
        a, b = await start_doors(rig, (*store.flags, *engine.flags), (*wire.flags, *engine.flags))
        await until_both_answer(a)
        wire.cut()
        assert kinds(await a.status()) == {"no_answer"}
        status = await b.until_status(lambda status: "store" in kinds(status))
        assert not status["store"]["reachable"]
        assert "admin changes are refused" in status["findings"][0]["problem"]
        assert await metric(b, "lockstep_door_findings", kind="store") == 1
        status = await a.until_status(lambda status: other_door(status)["lost"])
        assert kinds(status) == {"door_lost"}
        wire.mend()
        for door in (a, b):
            await door.until_status(lambda status: not status["findings"])


async def test_another_view_of_a_member_another_key_and_no_password(rig):
    async with running_store() as store:
        store.client.execute_command("ACL SETUSER door on >hunter2 ~* &* +@all")
        flags = "--shared-state", store.url.replace("//", "//door:hunter2@"), "--cluster-key"
        a, b, c = await start_doors(rig, *[(*flags, CLUSTER_KEY)] * 2, (*flags, "another key"))
        engine = await rig.mock()
        await rig.join("decode", engine.address, b, flags=store.flags[2:])
        status = await a.until_status(lambda status: kinds(status) == {"view", "cluster_key"})
        there = f"the front door {other_door(status)['name']}"
        assert status["findings"][-1]["problem"] == f"it is absent here, but up for {there}"
        assert status["store"]["url"] == store.url
        assert "hunter2" not in json.dumps(status)
        for door in (a, b, c):
            await door.stop()


async def test_doors_that_share_nothing_are_both_shown_and_notice_each_other(rig, lockstep):
    a, b = await start_doors(rig, *[("--connector", "none")] * 2)
    node = await rig.node(1, "--pd-proxy", b.register, "--heartbeat", 0.1, pd=a, connector="none")
    await b.until_serving()
    node.ranks[0].routes.faults.add(Fault("hang", after_tokens=2))
    held = b.posting({"prompt": "a", "stream": True})
    status = await a.until_status(lambda status: kinds(status) == {"unshared"})
    assert (status["doors"], status["findings"][0]["member"]) == ([], node.address)
    assert (await b.status())["findings"] == []

    nobody = f"127.0.0.1:{free_port()}"
    result = await lockstep("status", "--url", a.url, "--url", nobody, "--url", b.url)
    assert all(f"Front door {door.address}" in result.out for door in (a, b))
    assert f"cannot reach {nobody}" in result.error
    checked = (await lockstep("check", a.url, b.url)).out
    assert all(f"At {door.address}:\ndefault is" in checked for door in (a, b))
    held.cancel()
    await asyncio.wait([held])


async def test_a_drain_names_the_doors_once_and_warns_of_the_last_prefiller(rig, store, lockstep):
    prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    flags = *store.flags, "--prefill", prefiller.spec, "--decode", decoder.spec
    a, b = await start_doors(rig, flags, flags)
    await a.until_serving()
    names = ", ".join(door["name"] for door in (await until_both_answer(a))["doors"])
    line = "drain", prefiller.address, "--url", a.url, "--url", b.url
    result = await lockstep(*line)
    assert result.out.count(f"{prefiller.address} at {names}: empty") == 1
    assert result.err.count("last prefiller") == 1
    undone = (await lockstep(*line, "--undo")).out
    assert undone == f"{prefiller.address} is put back at {names}.\n"
