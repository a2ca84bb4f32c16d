from dataclasses import dataclass

import pytest

from tests.support.mock_engine import MockEngine, prefilled
from tests.support.rig import Proxy


@dataclass
class Path:
    front: Proxy
    engine: MockEngine


@pytest.fixture(params=["dp", "pd", "pd-http-dp", "pd-link-dp"])
async def path(request, rig):
    """Each way from a client to a decoding engine."""
    engine = await rig.mock()
    limit = ("--max-body-size", "24MiB")
    if request.param == "dp":
        front = await rig.dp("--rank", engine.address, *limit)
    else:
        flags = ("--prefill", (await rig.mock(prefilled)).address, *limit, "--max-attempts", 1)
        if request.param == "pd":
            front = await rig.pd(*flags, "--decode", engine.address)
        else:
            transport = request.param.split("-")[1]
            front = await rig.pd(*flags, "--link", "http" if transport == "http" else "auto")
            await rig.dp("--rank", engine.address, pd=front)
            await front.until_decoders_use(transport)
    await front.until_serving()
    return Path(front, engine)
