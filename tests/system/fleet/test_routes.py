import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.replies import question
from tests.support.rig import CHAT, COMPLETIONS
from tests.system.fleet.parts import all_up, plain, split

pytestmark = pytest.mark.usefixtures("skipping_clock")

POOLING = (
    "/v1/embeddings /v2/embed /pooling /classify /score /v1/score /rerank /v1/rerank /v2/rerank"
)
PAGE = {"origin": "https://chat.example.com"}


@pytest.mark.parametrize("way", ["plain", "http", "auto"])
async def test_pooling_requests_reach_an_engine_with_the_model(rig, way):
    engine = await rig.mock(lambda request: request.reply({"data": request.target}))
    engine.models = ["e"]
    chat = [await rig.sim(role) for role in ("prefill", "decode")]
    flags = ["--prefill", chat[0].address, "--decode", chat[1].address]
    pd = await rig.pd(
        *flags, *(["--decode", engine.address] if way == "plain" else ["--link", way])
    )
    if way != "plain":
        await rig.dp("--rank", engine.address, pd=pd)
    await all_up(pd, 3)
    body = b'{"model": "e", "input": ["a"], "stream": true}'
    for path in POOLING.split():
        assert (await pd.post(body, f"{path}?x=1")).json == {"data": f"{path}?x=1"}
    assert (await pd.post(body, "/v1/embeddings/")).json == {"data": "/v1/embeddings"}
    assert {request.body for request in engine.requests} == {body}
    assert (await pd.post({"model": "f", "input": "a"}, "/v1/embeddings")).status == 404


async def test_an_embedding_is_retried_on_another_engine(rig, fleet):
    engines = [await rig.sim("decode", pooling=True, model="e") for _ in range(2)]
    pd = await fleet(plain(*engines, alias=["text-embedding-3-small=e"]))
    right = await engines[0].client.post({"model": "e", "input": "a"}, "/v1/embeddings")
    await engines[0].stop()
    answer = await pd.post({"model": "text-embedding-3-small", "input": "a"}, "/v1/embeddings")
    assert answer.json["data"] == right.json["data"]


async def test_other_routes_reach_no_engine(rig):
    engine = await rig.mock(lambda request: request.reply({}))
    pd = await rig.pd("--connector", "none", "--decode", engine.address, "--admin-key", "k")
    dp = await rig.dp("--rank", engine.address, "--admin-key", "k")
    for proxy in (pd, dp):
        await proxy.until_serving()
        for path in ("/sleep", "/collective_rpc", "/update_weights", "/pause_generation"):
            assert (await proxy.post({}, path)).status == 404
        for path in (
            "/start_profile",
            "/stop_profile",
            "/reset_prefix_cache",
            "/resume",
            "/v1/load_lora_adapter",
        ):
            assert (await proxy.post({}, path)).status == 401
    assert [(await pd.post({}, path)).status for path in ("/reload", "/check")] == [401] * 2
    assert (await dp.post({}, "/ranks/pause")).status == 401
    assert engine.requests == []


async def test_models_versions_and_profiles_pass_both_proxies(rig):
    prefiller = await rig.sim("prefill", model="/models/org/m", version="0.35")
    rank = await rig.sim("decode", model="/models/org/m", version="0.18")
    pd = await rig.pd("--prefill", prefiller.address, "--alias", "org/m=/models/org/m")
    dp = await rig.dp("--rank", rank.address, pd=pd)
    await pd.until_serving()
    for proxy in (pd, dp):
        for name in ("/models/org/m", "%2Fmodels%2Forg%2Fm"):
            assert (await proxy.get(f"/v1/models/{name}")).json["id"] == "/models/org/m"
        assert (await proxy.get("/v1/models/m")).status == 404
        assert (await proxy.get("/version")).json["version"].startswith("0.18")
    assert (await pd.get("/v1/models/org/m")).json["id"] == "org/m"
    assert len((await pd.get("/v1/models/")).json["data"]) == 2
    for path, count in (
        ("/start_profile", "profiles_started"),
        ("/stop_profile", "profiles_stopped"),
    ):
        assert (await pd.post(b"", path)).json["success"]
        assert stat([prefiller, rank], count) == [1, 1]


async def test_unknown_names_go_to_the_first_deployment_with_any_model(rig, fleet):
    other = await rig.sim("decode", model="other")
    prefiller, *decoders = [
        await rig.sim(r, adapters=("lora",)) for r in ("prefill", "decode", "decode")
    ]
    lenient = split(prefiller, decoders[0], **{"any-model": True})
    lenient["decode"].append(decoders[1].address)
    pd = await fleet({"deployments": {"a": plain(other), "b": lenient}})
    for _ in range(4):
        assert (await pd.post(question(COMPLETIONS, "a", model="lora"))).status == 200
        await pd.get("/v1/models")
    assert stat(decoders, "requests") == [2, 2]
    for _ in range(8):
        assert (await pd.post(question(COMPLETIONS, "a", model="typo"))).status == 404
    assert (await pd.status())["recovery"]["ejections"] == 0
    assert stat([other], "requests") == [0]


async def test_only_the_allowed_origins_may_read_replies(rig, fleet):
    engine = await rig.sim("decode")
    config = plain(engine, **{"allowed-origins": ["HTTPS://chat.example.com/"], "api-key": "k"})
    pd = await fleet(config)
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    preflight = await pd.ask("OPTIONS", CHAT, headers=PAGE | asks)
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (
        200,
        "x-api-key",
    )

    keyed = PAGE | {"x-api-key": "k"}
    engine.routes.faults.add(Fault("refuse", status=400))
    answers = [
        await pd.post(question(CHAT, "a", stream=s), CHAT, keyed) for s in (False, False, True)
    ]
    answers += [
        preflight,
        await pd.post({}, CHAT, PAGE),
        await pd.ask("GET", "/v1/models", headers=keyed),
    ]
    assert [answer.status for answer in answers] == [400, 200, 200, 200, 401, 200]
    assert {one.headers["access-control-allow-origin"] for one in answers} == {PAGE["origin"]}

    refused = [await pd.ask("GET", "/status", headers=keyed)]
    refused.append(await pd.post(headers=keyed | {"origin": "https://evil.example.com"}))
    await pd.reload(plain(engine) | {"api-key": "k"})
    refused.append(await pd.post(headers=keyed))
    assert not any("access-control-allow-origin" in answer.headers for answer in refused)


async def test_an_engines_own_cors_headers_are_dropped(rig):
    extra = "access-control-allow-origin: *\r\n"
    engine = await rig.mock(lambda request: request.reply({"count": 1}, extra=extra))
    pd = await rig.pd("--connector", "none", "--decode", engine.address)
    await pd.until_serving()
    assert "access-control-allow-origin" not in (await pd.post({}, "/tokenize", PAGE)).headers
