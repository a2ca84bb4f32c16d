"""A client whose base URL ends in a slash doubles that slash."""

import pytest

from tests.support.mock_engine import decoded
from tests.support.rig import ROUTES, bearer


async def test_every_route_is_served_and_engines_get_its_usual_path(path):
    path.engine.answer = decoded
    for route in ROUTES:
        for doubled in (route.replace("/v1/", "/v1//"), f"/{route}", f"{route}//"):
            body = {"prompt": "a", "input": "a", "max_tokens": 1}
            assert (await path.front.post(body, f"{doubled}?a=//")).status == 200
            assert path.engine.requests[-1].target == f"{route}?a=//"
    for route in ("//health", "//status", "/v1//models"):
        assert (await path.front.get(route)).status == 200


@pytest.mark.parametrize("name", ["org/model", "/data/model", "s3://bucket/model"])
async def test_a_models_name_keeps_its_slashes(rig, name):
    engine = await rig.mock()
    engine.models = [name]
    pd = await rig.pd("--connector", "none", "--decode", engine.address)
    await pd.until_serving()
    for start in ("/v1/models/", "/v1//models/", "//v1/models/"):
        assert (await pd.get(start + name)).json["id"] == name


async def test_no_guard_is_passed(rig):
    pd = await rig.pd("--api-key", "client")
    for path in ("//instances//add", "//pause", "/%2Freload"):
        assert (await pd.post({}, path, bearer("client"))).status == 401
    assert (await pd.ask("GET", "//status", bearer("client"))).status == 401
    assert (await pd.post({}, "/v1//completions")).status == 401
    assert (await pd.post({}, "/v1//chat/completions/derender", bearer("client"))).status == 404
