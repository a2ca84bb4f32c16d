import pytest

from tests.support.mock_engine import decoded


def handle_for(request):
    """Parameters that tell which prefill they came from."""
    if request.target == "/detokenize":
        pieces = {100: "a", 101: "b", 103: "\ufffd", 105: " <"}
        request.reply({"prompt": "".join(pieces.get(id_, "") for id_ in request.json["tokens"])})
        return
    request.reply({"kv_transfer_params": {"of": request.headers["x-request-id"]}})


@pytest.fixture
async def prefillers(rig):
    return [await rig.mock(handle_for) for _ in range(2)]


@pytest.fixture
async def decoders(rig):
    return [await rig.mock(decoded) for _ in range(2)]


@pytest.fixture
async def start(rig, prefillers, decoders):
    async def start(*flags, way="plain", only_one=False):
        """With `only_one`, just the first of each role."""
        count = 1 if only_one else 2
        flags += tuple(f"--prefill={engine.address}" for engine in prefillers[:count])
        if way == "plain":
            pd = await rig.pd(
                *flags, *(f"--decode={engine.address}" for engine in decoders[:count])
            )
        else:
            pd = await rig.pd(*flags, "--link", "http" if way == "http" else "auto")
            pd.nodes = []
            for engine in decoders[:count]:
                pd.nodes.append(
                    await rig.dp("--rank", engine.address, *flags_for_probes(flags), pd=pd)
                )
                await pd.until_status(lambda s: len(s["members"]) == count + len(pd.nodes))
            await pd.until_decoders_use(way)
        await pd.until_status(lambda s: [m["state"] for m in s["members"]] == ["up"] * 2 * count)
        return pd

    return start


def flags_for_probes(flags):
    return [flag for flag in map(str, flags) if flag.startswith("--probe-")]
