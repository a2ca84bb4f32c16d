import pytest

from engine_sim.faults import Fault
from lockstep_cli import cli
from tests.support.replies import right_text
from tests.support.waiting import until


async def test_an_engine_is_offered_only_while_it_is_healthy(rig):
    front_doors = [await rig.pd(), await rig.pd()]
    engine = await rig.mock()
    engine.health = 503
    sidecar = await rig.join("prefill", engine.address, *front_doors)
    await until(lambda: engine.probes > 3)
    assert (await front_doors[0].status())["members"] == []
    for health, state in ((200, "up"), (503, "standby"), (200, "up")):
        engine.health = health
        for pd in front_doors:
            [member] = (await pd.until_members({engine.address: state}))["members"]
            assert (member["role"], "503" in member["reason"]) == ("prefill", health == 503)
    await sidecar.stop()
    for pd in front_doors:
        await pd.until_members({})


async def test_it_needs_no_key_of_the_engines(rig):
    pd, engine = await rig.pd("--engine-api-key", "secret"), await rig.mock()
    guarded = await rig.dp("--rank", engine.address, "--api-key", "secret")
    await rig.join("decode", guarded.address, pd)
    await pd.until_members({guarded.address: "up"})


async def test_heartbeats_keep_the_lease(rig):
    pd, engine = await rig.pd("--lease", 0.5), await rig.mock()
    await rig.join("decode", engine.address, pd, flags=["--heartbeat", "0.05"])
    await pd.until_members({engine.address: "up"})
    await until(lambda: engine.probes > 30)
    assert len((await pd.status())["members"]) == 1


@pytest.mark.parametrize(("connector", "dp_size"), [("offloading", 2), ("p2p-nccl", 1)])
async def test_ranks_and_kv_addresses_travel_with_the_heartbeat(rig, connector, dp_size):
    pd = await rig.pd("--connector", connector)
    node = await rig.dp("--dp-size", dp_size, pd=pd)
    engines = [
        await rig.sim(role, connector=connector, dp_size=dp_size) for role in ("prefill", "decode")
    ]
    await rig.join("prefill", engines[0].spec, pd)
    await rig.join("rank", engines[1].spec, node)
    await pd.until_serving()
    for _ in range(dp_size):
        assert (await pd.post()).texts == [right_text("hi", 16)]
    for engine in engines:
        assert (await engine.client.get("/sim/stats")).json["requests_by_rank"] == [1] * dp_size
    assert engines[1].routes.snapshot()["prompt_tokens_computed"] == 0


async def test_a_joined_rank_fails_returns_and_leaves(rig):
    node, engine = await rig.dp("--dp-size", 1), await rig.sim("decode")
    sidecar = await rig.join("rank", engine.address, node)
    await node.until_serving()
    engine.routes.faults.add(Fault("unhealthy"))
    await node.until_serving(False)
    engine.routes.faults.clear()
    await node.stop()
    await node.start()
    await node.until_serving()
    await sidecar.stop()
    await node.until_members({})
    await node.stop()
    await node.start()
    assert (await node.status())["members"] == []


async def test_a_wildcard_stands_for_the_address_that_reaches_the_proxy(rig):
    pd, engine = await rig.pd(), await rig.mock()
    await rig.join("decode", f"0.0.0.0:{engine.port},kv=0.0.0.0:7000", pd)
    status = await pd.until_members({engine.address: "up"})
    assert status["members"][0]["kv_address"] == "127.0.0.1:7000"


@pytest.mark.parametrize(
    ("line", "cause"),
    [("--role rank", "required: --engine"), ("--engine a:1 --role P", "not one of: prefill")],
)
def test_a_bad_command_gets_one_line(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["join", *line.split()])
    [message] = capsys.readouterr().err.splitlines()
    assert cause in message
