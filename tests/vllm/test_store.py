"""vLLM's ExampleConnector ignores `cache_salt`, and the front door must find that out."""

import json
import shutil

import pytest

from lockstep_cli.local_cluster import LocalCluster
from tests.support.replies import question
from tests.support.rig import COMPLETIONS, Client, bearer
from tests.support.waiting import until
from tests.vllm.engines import START_SECONDS, start_engine, story
from tests.vllm.test_connectors import kv_config

pytestmark = pytest.mark.asyncio(loop_scope="session")

PATIENCE = 120


async def test_it_serves_no_private_tenant_and_no_new_weights_until_it_is_emptied(tmp_path):
    store, path = tmp_path / "store", tmp_path / "lockstep.yaml"
    config = kv_config("ExampleConnector", shared_storage_path=str(store))
    async with LocalCluster() as cluster:
        prefiller, decoder = (
            start_engine(cluster, "engine", config, env={"VLLM_SERVER_DEV_MODE": "1"}) for _ in "pd"
        )
        tenants = {"private": {"keys": "a"}, "sharing": {"keys": "b", "private-cache": False}}
        members = {"prefill": prefiller.address, "decode": decoder.address}
        path.write_text(json.dumps({"connector": "shared-storage", "tenants": tenants} | members))
        door = cluster.pd_proxy("--config", path, "--admin-key", "operator")
        await cluster.wait_until(door, seconds=START_SECONDS)
        pd = Client(cluster.http, door.port)

        async def status_for(key):
            body = question(COMPLETIONS, story("baker"), 2, model="smol")
            return (await pd.post(body, COMPLETIONS, bearer(key))).status

        async def is_served():
            return await status_for("b") == 200

        assert [await status_for(key) for key in "ab"] == [400, 200]
        for route in ("/pause", "/resume"):
            assert (await pd.post(b"", route, bearer("operator"))).status == 200
        assert await status_for("b") == 503
        shutil.rmtree(store)
        await until(is_served, PATIENCE)
