"""Loading and unloading adapters, and never answering from an adapter's earlier weights."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from engine_sim.faults import Fault
from tests.support.cluster import start_cluster, stat
from tests.support.doors import start_doors
from tests.support.replies import question, right_text, words
from tests.support.rig import COMPLETIONS, bearer
from tests.support.waiting import until
from tests.system.fleet.parts import ASK, RIGHT, all_up, plain, split

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
NAME = {"lora_name": "policy"}
TEXT = words(200)
ASK_ADAPTER = question(COMPLETIONS, TEXT, 8, model="policy")
# No probe comes in time to find the adapter by chance.
SLOW_PROBES = "--probe-interval", 30


def right(version):
    return [right_text(TEXT, 8, version)]


def outcomes(answer):
    return sorted(one["outcome"] for one in answer.json["engines"])


@pytest.fixture
def load(tmp_path):
    """Write these weights to the adapter's one path, and have them loaded."""

    async def load(proxy, version, path=LOAD, **fields):
        (file := tmp_path / "adapter").write_text(str(version))
        return await proxy.post(NAME | {"lora_path": str(file)} | fields, path)

    return load


@pytest.mark.parametrize("way", ["plain", "link"])
@pytest.mark.parametrize("prefix", ["/v1", ""])
async def test_an_adapter_is_served_at_once_and_gone_at_once(rig, load, way, prefix):
    cluster = await start_cluster(rig, "nixl", *SLOW_PROBES, way=way, decoders=2)
    pd, engines = cluster.pd, cluster.prefillers + cluster.decoders
    loaded = await load(pd, 1, f"{prefix}/load_lora_adapter")
    assert (loaded.status, outcomes(loaded)) == (200, ["done"] * 3)
    assert {one["url"] for one in loaded.json["engines"]} == {one.client.url for one in engines}
    assert (await pd.post(ASK_ADAPTER)).texts == right(1)
    assert (await pd.post(NAME, f"{prefix}/unload_lora_adapter")).status == 200
    assert (await pd.post(ASK_ADAPTER)).status == 404
    assert sum(stat(engines, "requests")) == 2


async def test_an_engine_alone_answers_from_the_old_weights(rig, load):
    engine = (await rig.sim("decode")).client
    await load(engine, 1)
    assert (await engine.post(ASK_ADAPTER)).texts == right(1)
    await load(engine, 2, load_inplace=True)
    assert (await engine.post(ASK_ADAPTER)).texts != right(2)


@pytest.mark.parametrize("connector", ["nixl", "lmcache", "none"])
async def test_new_weights_never_meet_the_old_kv(rig, load, connector):
    cluster = await start_cluster(rig, connector, prefillers=int(connector != "none"))
    pd = cluster.pd
    for engine in cluster.prefillers + cluster.decoders:
        await load(engine.client, 1)
    await until(lambda: _lists_adapter(pd))
    assert (await pd.post(ASK_ADAPTER)).texts == right(1)
    await load(pd, 2, load_inplace=True)
    assert (await pd.post(ASK_ADAPTER)).texts == right(2)
    await pd.post(NAME, UNLOAD)
    await load(pd, 3)
    assert (await pd.post(ASK_ADAPTER | {"n": 2})).texts[0] == right(3)[0]
    await pd.stop()
    await pd.start()
    await all_up(pd)
    assert (await pd.post(ASK_ADAPTER)).texts == right(3)


async def test_a_store_that_ignores_salts_serves_no_replaced_adapter(rig, load):
    pd = (await start_cluster(rig, "shared-storage")).pd
    await load(pd, 1)
    assert (await pd.post(ASK_ADAPTER)).texts == right(1)
    await load(pd, 2, load_inplace=True)
    refused = await pd.post(ASK_ADAPTER)
    assert (refused.status, b"under a new name" in refused.body) == (503, True)


async def _lists_adapter(pd):
    return (await pd.get("/v1/models/policy")).status == 200


async def test_after_a_partial_failure_the_adapter_is_refused_until_it_is_mended(rig, load):
    cluster = await start_cluster(rig, "nixl", way="link", decoders=2)
    pd, failing = cluster.pd, cluster.decoders[1]
    await load(pd, 1)
    failing.routes.faults.add(Fault("refuse", target="adapters"))
    failed = await load(pd, 2, load_inplace=True)
    assert (failed.status, outcomes(failed)) == (500, ["done", "done", "unknown"])
    assert failed.json["reasons"] == {
        f"{failing.client.url} behind {cluster.nodes[0].url}": "simulated refusal"
    }
    assert "503" in failed.json["warning"]
    # A call that every engine refuses mends nothing.
    assert (await load(pd, 2)).status == 400
    refused = await pd.post(ASK_ADAPTER)
    assert (refused.status, b"has not reached every engine" in refused.body) == (503, True)
    assert (await pd.post(ASK)).texts == RIGHT
    assert (await load(pd, 2, load_inplace=True)).status == 200
    assert (await pd.post(ASK_ADAPTER)).texts == right(2)


async def test_a_call_that_all_refuse_keeps_their_status_and_the_cache(rig, load):
    cluster = await start_cluster(rig, "nixl")
    pd = cluster.pd
    assert (await pd.post(NAME, UNLOAD)).status == 404
    assert (await pd.post({"lora_path": "a"}, LOAD)).status == 400
    await load(pd, 1)
    await pd.post(ASK_ADAPTER)
    computed = cluster.prefilled("prompt_tokens_computed")
    again = await load(pd, 1)
    assert (again.status, "already been loaded" in again.json["error_message"]) == (400, True)
    assert (await pd.post(ASK_ADAPTER)).texts == right(1)
    assert cluster.prefilled("prompt_tokens_computed") < 1.5 * computed


async def test_a_dead_engine_is_reported_and_the_others_serve(rig, load):
    cluster = await start_cluster(rig, "nixl", decoders=2)
    await cluster.decoders[0].stop()
    await cluster.pd.until_status(lambda s: "down" in [one["state"] for one in s["members"]])
    loaded = await load(cluster.pd, 1)
    assert (loaded.status, outcomes(loaded)) == (500, ["done", "done", "down"])
    assert (await cluster.pd.post(ASK_ADAPTER)).texts == right(1)


async def test_a_node_without_ranks_is_reported_and_the_others_serve(rig, load):
    engine, node = await rig.sim("decode"), await rig.dp()
    pd = await rig.pd("--connector", "none", f"--decode={engine.spec}", f"--decode={node.address}")
    await pd.until_serving()
    await pd.until_status(lambda status: "503" in status["members"][1]["reason"])
    assert outcomes(await load(pd, 1)) == ["done", "down"]
    assert (await pd.post(ASK_ADAPTER)).texts == right(1)


async def test_a_missing_route_comes_with_its_cure(rig, load):
    loaded = await load((await start_cluster(rig, "nixl", runtime_lora=False)).pd, 1)
    assert loaded.status == 500
    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in loaded.json["error_message"]


@pytest.mark.parametrize(("status", "success"), [(200, True), (200, False), (400, False)])
async def test_sglangs_answers_are_understood(rig, load, status, success):
    async def answer(request):
        said = {"success": success, "error_message": None if success else "no room"}
        return web.json_response(said, status=status)

    app = web.Application()
    app.router.add_post(LOAD, answer)
    async with TestServer(app) as engine:
        pd = await rig.pd("--connector", "none", f"--decode=127.0.0.1:{engine.port}")
        await all_up(pd)
        loaded = await load(pd, 1)
    expected = (200, "") if success else (400, "no room")
    assert (loaded.status, loaded.json["error_message"]) == expected


async def test_requests_wait_for_a_change_and_a_second_change_is_refused(rig, load):
    cluster = await start_cluster(rig, "nixl")
    pd, [prefiller], [decoder] = cluster.pd, cluster.prefillers, cluster.decoders
    await load(pd, 1)
    decoder.routes.faults.add(Fault("delay", seconds=1, target="adapters"))
    loading = asyncio.create_task(load(pd, 2, load_inplace=True))
    await until(lambda: prefiller.routes.config.loaded_adapters["policy"].weights_version == 2)
    posting = pd.posting(ASK_ADAPTER)
    assert (await pd.post(NAME, UNLOAD)).status == 409
    assert (await pd.post(ASK)).texts == RIGHT
    assert ((await posting).texts, (await loading).status) == (right(2), 200)


@pytest.mark.parametrize(("connector", "samples"), [("nixl", 1), ("ascend-simple", 2)])
async def test_what_was_prefilled_before_a_change_begins_anew(rig, load, connector, samples):
    cluster = await start_cluster(rig, connector)
    await load(cluster.pd, 1)
    cluster.prefillers[0].routes.faults.add(Fault("delay", seconds=1))
    posting = cluster.pd.posting(ASK_ADAPTER | {"n": samples})
    await until(lambda: cluster.prefilled("open"))
    await load(cluster.pd, 2, load_inplace=True)
    assert (await posting).texts[0] == right(2)[0]
    await rig.books_at_zero()


@pytest.mark.parametrize(("changed", "resumes"), [("policy", False), ("another", True)])
async def test_a_stream_is_not_resumed_across_a_change_of_its_adapter(rig, load, changed, resumes):
    cluster = await start_cluster(rig, "nixl", decoders=2)
    await load(cluster.pd, 1)
    for engine in cluster.decoders:
        engine.routes.faults.add(Fault("hang", after_tokens=3))
    posting = cluster.pd.posting(ASK_ADAPTER | {"stream": True})
    await until(lambda: cluster.decoded("tokens") >= 3)
    await load(cluster.pd, 2, load_inplace=True, lora_name=changed)
    idle, busy = sorted(cluster.decoders, key=lambda one: stat([one], "tokens"))
    idle.routes.faults.clear()
    await busy.stop()
    answer = await posting
    assert answer.texts == right(1) if resumes else b"its adapter has changed" in answer.body


async def test_a_call_reaches_one_deployment_and_those_that_share_its_engines(rig, fleet, load):
    shared, *decoders = [await rig.sim(role) for role in ("prefill", "decode", "decode", "decode")]
    deployments = {"a": split(shared, decoders[0]), "b": split(shared, decoders[1])}
    pd = await fleet({"deployments": deployments | {"c": plain(decoders[2])}})
    assert outcomes(await load(pd, 1, f"{LOAD}?deployment=a")) == ["done"] * 3
    assert [bool(one.routes.config.loaded_adapters) for one in decoders] == [True, True, False]
    assert (await load(pd, 1, f"{LOAD}?deployment=d")).status == 404


async def test_a_clients_key_does_not_do(rig, load):
    pd = await rig.pd("--connector", "none", "--api-key", "client", "--engine-api-key", "inner")
    dp = await rig.dp("--api-key", "inner", f"--rank={(await rig.sim('decode')).spec}", pd=pd)
    await all_up(pd, 1)
    for proxy, key in ((pd, "client"), (dp, "inner")):
        for path in (LOAD, UNLOAD, LOAD[3:], UNLOAD[3:]):
            assert (await proxy.post(NAME, path, bearer(key))).status == 401
    assert (await load(pd, 1)).status == 200


async def test_every_front_door_follows_a_change(store, rig, load):
    engines = [await rig.sim("decode") for _ in range(2)]
    flags = "--connector", "none", *SLOW_PROBES, *store.flags
    doors = await start_doors(rig, *((*flags, f"--decode={one.address}") for one in engines))
    for door in doors:
        await door.until_status(lambda status: status["serving"] and len(status["doors"]) == 2)
    for version, (caller, other) in enumerate((doors, doors[::-1], doors), 1):
        assert outcomes(await load(caller, version, load_inplace=True)) == ["done"] * 2
        assert (await other.post(ASK_ADAPTER)).texts == right(version)
    engines[0].routes.faults.add(Fault("refuse", target="adapters"))
    assert (await load(doors[0], 4, load_inplace=True)).status == 500
    assert (await doors[1].post(ASK_ADAPTER)).status == 503
