import json

import pytest

from tests.system.fleet.parts import all_up


@pytest.fixture
def fleet(rig, tmp_path):
    """Start a front door from a config file. Its `reload` writes another file, and applies it."""
    path = tmp_path / "lockstep.yaml"

    async def start(config, *flags):
        path.write_text(json.dumps(config))
        pd = await rig.pd("--config", path, *flags)

        async def reload(config, **options):
            path.write_text(config if isinstance(config, str) else json.dumps(config))
            return await pd.post(b"", "/reload", **options)

        pd.reload = reload
        await all_up(pd)
        return pd

    return start
