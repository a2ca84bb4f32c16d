import pytest


@pytest.fixture
async def prefiller(rig):
    return await rig.mock()


@pytest.fixture
async def decoder(rig):
    return await rig.mock()


@pytest.fixture
async def start(rig, prefiller, decoder):
    async def start(connector, *flags, prefiller_options=""):
        engines = ("--prefill", prefiller.address + prefiller_options, "--decode", decoder.address)
        pd = await rig.pd("--connector", connector, *engines, *flags)
        await pd.until_serving()
        return pd

    return start
