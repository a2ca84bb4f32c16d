import os

import pytest

from tests.support.cluster import start_cluster
from tests.system.clients.sdks import KEY


@pytest.fixture(autouse=True)
def no_sdk_settings(monkeypatch):
    """The SDKs read keys, base URLs and extra headers from the environment."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


@pytest.fixture
async def cluster(rig):
    return await start_cluster(rig, "nixl", "--api-key", KEY, way="link")


@pytest.fixture
async def no_decoder(rig):
    """A front door that knows the model from its prefiller, and cannot serve it."""
    prefiller = await rig.sim("prefill")
    pd = await rig.pd("--prefill", prefiller.address)
    await pd.until_members({prefiller.address: "up"})
    return pd
