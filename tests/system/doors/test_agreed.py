"""Drains, removals, added members and pauses hold at every front door."""

import asyncio
import json
import threading

import pytest

from engine_sim.faults import Fault
from engine_sim.scheduler import Collective
from pd_proxy.admin.reloading import Reloads
from tests.support.cluster import stat
from tests.support.doors import CLUSTER_KEY, Wire, start_doors
from tests.support.replies import question, right_text
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, paused, plain, split, until_requests
from tests.system.restarts.test_state_file import OLD_FILE, state_file


def flags(*engines):
    return "--connector", "none", *(f"--decode={engine.address}" for engine in engines)


async def serving(doors):
    for door in doors:
        await door.until_status(lambda s: s["serving"] and len(s["doors"]) == len(doors))
    return doors


@pytest.fixture
def configured(store, rig, tmp_path):
    """Start one front door for each config."""

    async def start(*configs):
        paths = [tmp_path / f"{number}.yaml" for number in range(len(configs))]
        for path, config in zip(paths, configs, strict=True):
            path.write_text(json.dumps(config))
        return await serving(
            await start_doors(rig, *(("--config", p, *store.flags) for p in paths))
        )

    return start


async def node_of(rig, engine, a, b, *more):
    line = "--rank", engine.address, "--pd-proxy", b.register, "--cluster-key", CLUSTER_KEY
    return await rig.dp(*line, "--heartbeat", 0.2, *more, pd=a)


async def change(door, what, *members, **fields):
    body = {"instances": [one.address for one in members], **fields}
    return await door.post(body, f"/instances/{what}")


async def users(door, *engines):
    """Send a few requests, and say which engines got any."""
    before = stat(engines, "requests")
    for _ in range(2 * len(engines)):
        assert (await door.post(ASK)).texts == RIGHT
    return [now > then for now, then in zip(stat(engines, "requests"), before, strict=True)]


async def are_paused(*doors):
    return [(await door.get("/is_paused")).json["is_paused"] for door in doors]


async def is_empty(door, member, **fields):
    return (await change(door, "drain", member, **fields)).json["empty"]


async def test_changes_to_members_hold_at_every_door_and_outlast_old_files(store, rig):
    engines = first, second, new = [await rig.sim("decode") for _ in range(3)]
    line = (*flags(first, second), "--decode-policy", "round-robin", *store.flags)
    a, b = await serving(await start_doors(rig, line, line))
    for door in a, b:
        await door.until_members({first.address: "up", second.address: "up"})
    answer = (await change(a, "drain", first)).json
    assert (answer["saved"], len(answer["doors"]), answer["unreached"]) == (True, 2, [])
    assert "warning" not in answer
    assert await users(b, *engines) == [False, True, False]
    assert "the last decoder" in (await change(b, "remove", second)).json["warning"]
    await change(a, "add", new, type="decode")
    assert new.address in [member["address"] for member in (await b.status())["members"]]
    await b.until_members({first.address: "drained", new.address: "up"})
    assert await users(b, *engines) == [False, False, True]

    # One door keeps its old file, and the store has only what that door last said.
    await b.stop()
    await change(a, "add", first, second)
    await change(a, "remove", new)
    store.empty()
    await b.start()
    for door in a, b:
        await door.until_members({first.address: "up", second.address: "up"})
    assert await users(a, *engines) == [True, True, False]
    await change(b, "add", new)
    await a.until_members({engine.address: "up" for engine in engines})


async def test_the_file_of_the_last_release_is_shared_whole(store, rig):
    engines = added, drained, removed = [await rig.sim("decode") for _ in range(3)]
    doors = a, b = [await rig.pd(*flags(drained, removed), *store.flags, start=False) for _ in "ab"]
    state_file(rig, a).write_text(OLD_FILE % tuple(one.address for one in engines))
    await asyncio.gather(a.start(), b.start())
    for door in doors:
        await door.until_members({drained.address: "drained", added.address: "up"})
    await b.post(b"", "/pause")
    # A rollback finds the keys that it knows.
    content = json.loads(state_file(rig, b).read_text())
    kept = content["deployments"]["default"]
    assert (content["version"], kept["removed"]) == (1, [removed.address])
    assert (list(kept["drained"]), kept["pause"]["is_complete"]) == ([drained.address], True)


@pytest.mark.parametrize("way", ["engine", "node", "rank"])
async def test_a_drain_counts_and_moves_the_streams_of_every_door(store, rig, way):
    old, new = await rig.sim("decode"), await rig.sim("decode")
    line = (*flags(*[old] * (way == "engine")), *store.flags)
    doors = a, b = await start_doors(rig, line, line)
    member = old
    if way != "engine":
        node = await node_of(rig, old, a, b, *["--independent"] * (way == "rank"))
        member = node if way == "node" else old
    await serving(doors)
    old.routes.faults.add(Fault("hang", after_tokens=3, times=3))
    streams = [door.posting(question(COMPLETIONS, "a", 20, stream=True)) for door in (a, b, b)]
    await until(lambda: stat([old], "tokens") >= [9])
    await change(a, "add", new, type="decode")
    await until(lambda: _counts(a, member, 3))
    await until(lambda: is_empty(a, member, move=True))
    assert [(await stream).texts for stream in streams] == [[right_text("a", 20)]] * 3
    await change(b, "add", member)
    await change(b, "drain", new)
    await until(lambda: _is_served(a))


async def _counts(door, member, count):
    answer = (await change(door, "drain", member)).json
    assert answer["open_requests"] <= count
    assert not answer["empty"]
    return answer["open_requests"] == count


async def _is_served(door):
    return (await door.post(ASK)).status == 200


async def test_a_node_that_is_put_back_by_its_own_route_stays_back(store, rig):
    engine = await rig.sim("decode")
    line = (*flags(), *store.flags)
    a, b = await start_doors(rig, line, line)
    node = await node_of(rig, engine, a, b)
    await serving([a, b])
    await until(lambda: is_empty(a, node))

    def has_heard_it_confirmed(door):
        deployments = json.loads(state_file(rig, door).read_text())["deployments"]
        return all(deployments["default"].get("drained", {"": ""}).values())

    await until(lambda: has_heard_it_confirmed(a) and has_heard_it_confirmed(b))
    await node.post(b"", "/resume")

    def has_ended():
        directives = json.loads(state_file(rig, b).read_text())["directives"]["directives"]
        return not any(directive["in_force"] for directive in directives)

    await until(has_ended)
    assert [await _is_served(door) for door in (a, b)] == [True, True]


async def test_a_pause_waits_for_every_doors_hand_offs_and_any_door_resumes(configured, rig):
    engines = prefiller, decoder = await rig.sim("prefill"), await rig.sim("decode")
    # The doors do not even agree on the deployment's name.
    a, b = await configured(*({"deployments": {name: split(*engines)}} for name in "xy"))
    prefiller.routes.faults.add(Fault("stuck"))
    begun = b.posting(ASK)
    await until_requests(prefiller)
    pausing = a.posting(b"", "/pause?deployment=x")
    await until(lambda: _all_paused(a, b))
    held = b.posting(ASK)
    await b.until_status(lambda status: status["waiting"].get("pause"))
    assert (paused(engines), pausing.done()) == ([False, False], False)
    prefiller.routes.faults.clear()
    assert ((await pausing).json["status"], paused(engines)) == ("paused", [True, True])
    assert ((await begun).texts, stat([decoder], "requests")) == (RIGHT, [1])

    await a.stop()
    assert (await b.post(b"", "/resume?deployment=y")).json["status"] == "resumed"
    assert ((await held).texts, paused(engines)) == (RIGHT, [False, False])
    # Its state file still has the pause.
    await a.start()
    assert await are_paused(a, b) == [False, False]


async def test_a_pause_whose_door_has_gone_half_way_holds_until_a_resume(configured, rig):
    engines = prefiller, _ = await rig.sim("prefill"), await rig.sim("decode")
    a, b = await configured(split(*engines), split(*engines))
    prefiller.routes.faults.add(Fault("stuck"))
    begun = b.posting(ASK)
    await until_requests(prefiller)
    pausing = a.posting(b"", "/pause")
    await until(lambda: _all_paused(a, b))
    pausing.cancel()
    await a.stop()
    prefiller.routes.faults.clear()
    assert (await begun).texts == RIGHT
    assert (await are_paused(b), paused(engines)) == ([True], [False, False])
    await b.post(b"", "/resume")
    assert (await b.post(ASK)).texts == RIGHT


async def _all_paused(*doors):
    return all(await are_paused(*doors))


async def test_calls_reach_the_members_that_only_another_door_has(configured, rig):
    both, only = [await rig.mock(lambda request: request.reply({})) for _ in range(2)]
    a, b = await configured(plain(both), {"deployments": {"other": plain(both, only)}})
    for path in ("/pause", "/resume", "/reset_prefix_cache?deployment=other"):
        assert (await a.post(b"", path)).json["success"]
    for engine in (both, only):
        told = [request.target for request in engine.requests]
        assert told == ["/pause?mode=wait", "/resume", "/reset_prefix_cache"]
    assert await is_empty(a, only)
    await b.until_status(lambda status: status["held_out"]["drained"] == [only.address])
    for path in ("/pause", "/resume", "/reset_prefix_cache"):
        assert (await a.post(b"", f"{path}?deployment=none")).status == 404


async def test_calls_at_once_leave_gates_and_engines_agreeing(configured, rig):
    engine = await rig.sim("decode")
    doors = await configured(plain(engine), plain(engine))
    for paths in [("/pause", "/resume"), ("/resume", "/pause"), ("/pause", "/pause?mode=keep")] * 2:
        answers = await asyncio.gather(*(d.post(b"", p) for d, p in zip(doors, paths, strict=True)))
        assert 200 in [answer.status for answer in answers]
        assert await are_paused(*doors) == paused([engine]) * 2
    for path, is_paused in (("/pause", True), ("/resume", False)):
        answers = await asyncio.gather(*(door.post(b"", path) for door in doors))
        assert [answer.status for answer in answers] == [200, 200]
        assert await are_paused(*doors) == paused([engine]) * 2 == [is_paused] * 2


async def test_without_the_store_nothing_changes(store, rig):
    engine, other = await rig.sim("decode"), await rig.sim("decode")
    line = (*flags(engine, other), *store.flags)
    a, b = await serving(await start_doors(rig, line, line))
    await a.post(b"", "/pause")
    with store.frozen():
        for answer in (await a.post(b"", "/resume"), await change(b, "drain", engine)):
            assert answer.status == 503
            assert "cannot reach the others" in answer.json["error"]["message"]
        assert await are_paused(a, b) == paused([engine, other]) == [True, True]
    store.empty()

    async def resumes():
        return (await b.post(b"", "/resume")).status == 200

    await until(resumes)
    await a.until_members({engine.address: "up", other.address: "up"})


async def test_a_door_that_is_cut_off_is_named_and_counts_the_pause_that_it_missed(store, rig):
    engine = await rig.sim("decode", Collective(1, 0.1))
    async with Wire(store) as wire:
        lines = [(*flags(engine), *way.flags) for way in (store, wire)]
        doors = a, b = await serving(await start_doors(rig, *lines))
        stream = b.posting(question(COMPLETIONS, "a", 900, stream=True))
        await until_requests(engine)
        wire.cut()
        answer = (await change(a, "drain", engine)).json
        assert (answer["empty"], answer["open_requests"]) == (False, 1)
        assert answer["unreached"][0].endswith(f":{b.port}")
        assert answer["unreached"][0] in answer["warning"]
        stream.cancel()
        await until(lambda: is_empty(a, engine))
        await change(a, "add", engine)
        for path in ("/pause?hold_only=true", "/resume"):
            assert (await a.post(b"", path)).json["unreached"] == answer["unreached"]
        store.empty()
        await (late := await rig.pd(*lines[0])).until_serving()
        assert (await change(late, "add", engine)).json["unreached"] == answer["unreached"]
        await late.stop()
        wire.mend()

        def counts():
            files = [state_file(rig, door) for door in doors]
            kept = [json.loads(file.read_text()) for file in files if file.exists()]
            return [one["deployments"]["default"].get("pauses") for one in kept]

        await until(lambda: counts() == [1, 1])


async def test_every_door_reloads_its_own_file(configured, rig):
    old, new = await rig.sim("decode"), await rig.sim("decode")
    a, b = await configured(plain(old), plain(old))
    await change(a, "add", new, type="decode")
    b.settings.config.write_text("decode: [")
    answer = await a.post(b"", "/reload")
    assert (answer.status, len(answer.json["failed"]), len(answer.json["doors"])) == (500, 1, 1)
    # An added member that a file takes over goes when the file drops it.
    for members in ((old, new), (old,)):
        b.settings.config.write_text(json.dumps(plain(*members)))
        assert (await a.post(b"", "/reload")).json["success"]
    for door in (a, b):
        await door.until_members({old.address: "up"})


async def test_a_door_that_comes_during_a_reload_is_asked_too(configured, store, rig, monkeypatch):
    a, slow = await configured(*[plain(await rig.sim("decode"))] * 2)
    is_reading, may_go_on, read = threading.Event(), threading.Event(), Reloads._read

    def read_slowly(reloads):
        if reloads._first.process.config == slow.settings.config:
            is_reading.set()
            may_go_on.wait(30)
        return read(reloads)

    monkeypatch.setattr(Reloads, "_read", read_slowly)
    reloading = a.posting(b"", "/reload")
    await until(is_reading.is_set)
    late = await rig.pd("--config", a.settings.config, *store.flags)
    await serving([a, slow, late])
    may_go_on.set()
    assert len((await reloading).json["doors"]) == 3
    assert (await late.status())["config"]["reloads"] == 1


async def test_workers_agree_and_one_writes_the_state_file(rig, processes):
    engines = drained, _ = await rig.sim("decode"), await rig.sim("decode")
    door = await processes.pd("--workers", 2, *flags(*engines), start=False)
    # The door was paused while it ran alone.
    pause = {"pauses": 3, "pause": {"members": [engine.address for engine in engines]}}
    state_file(rig, door).write_text(json.dumps({"version": 1, "deployments": {"default": pause}}))
    await door.start()
    assert await are_paused(door, door) == [True, True]
    await door.post(b"", "/resume")
    for _ in range(2):
        assert (await change(door, "drain", drained)).json["saved"]
    assert await users(door, *engines) == [False, True]
    assert (await door.post(b"", "/pause")).json["saved"]
    await door.replace(door.workers()[0])
    assert await are_paused(door, door) == [True, True]
    assert (await door.post(b"", "/resume")).json["saved"]
    assert await users(door, *engines) == [False, True]
    kept = json.loads(state_file(rig, door).read_text())["deployments"]["default"]
    assert (list(kept["drained"]), kept["pauses"], "pause" in kept) == ([drained.address], 4, False)
