"""/tokenizer_info, which evaluation harnesses read before they call /tokenize."""

import pytest

from tests.support.cluster import start_cluster
from tests.system.fleet.parts import all_up, plain
from tests.system.tenants.parts import key, tenants

PATH = "/tokenizer_info"


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_it_is_passed_on_without_the_engines_paths_even_in_a_pause(rig, way):
    cluster = await start_cluster(rig, "none", way=way, prefillers=0, max_model_len=777)
    expected = {"tokenizer_class": "SimulatedTokenizer", "model_max_length": 777}
    assert "tokenizer_file" in (await cluster.decoders[0].client.get(PATH)).json
    assert (await cluster.pd.get(PATH)).json == expected
    await cluster.pd.post(b"", "/pause")
    await cluster.pd.until_status(lambda status: status["members"][0]["state"] != "up")
    assert (await cluster.pd.get(PATH)).json == expected


@pytest.mark.parametrize("way", ["plain", "link"])
async def test_a_missing_route_comes_with_its_cure(rig, way):
    answer = await (await start_cluster(rig, "nixl", way=way, tokenizer_info=False)).pd.get(PATH)
    assert (answer.status, b"--enable-tokenizer-info-endpoint" in answer.body) == (404, True)


async def test_one_role_with_the_route_is_enough(rig):
    prefiller, decoder = await rig.sim("prefill", tokenizer_info=False), await rig.sim("decode")
    pd = await rig.pd(f"--prefill={prefiller.spec}", f"--decode={decoder.spec}")
    await all_up(pd)
    assert (await pd.get(PATH)).status == 200


async def test_the_model_is_chosen_as_for_any_request(rig, fleet):
    big = await rig.sim("decode", model="big", max_model_len=2000)
    small = await rig.sim("decode", model="small", max_model_len=1000)
    deployments = {"big": plain(big), "small": plain(small, alias=["mini=small"])}
    pd = await fleet({"deployments": deployments} | tenants(all={}, few={"models": ["small"]}))

    async def ask(tenant, query=""):
        answer = await pd.ask("GET", PATH + query, headers=key(tenant))
        assert b"127.0.0.1" not in answer.body
        return answer.json["model_max_length"] if answer.status == 200 else answer.status

    assert [await ask("all"), await ask("all", "?model=mini")] == [2000, 1000]
    assert [await ask("few"), await ask("few", "?model=big")] == [1000, 404]
    assert [await ask("nobody"), await ask("all", "?model=none")] == [401, 404]
    await big.stop()
    await pd.until_status(lambda status: "down" in [one["state"] for one in status["members"]])
    assert await ask("all") == 503
