"""No tenant can find another's prompt or picture in a cache."""

import json

import pytest

from tests.support.cluster import stat
from tests.support.mock_engine import decoded
from tests.support.replies import words
from tests.support.rig import CHAT, MESSAGES, RESPONSES, ROUTES
from tests.system.fleet.parts import plain, split, until_held
from tests.system.tenants.parts import key, send, tenants

TWO = tenants(a={}, b={})
SHARING = {"private-cache": False}
TEXT = words(200)


@pytest.mark.parametrize("path", ROUTES)
async def test_a_guess_at_another_tenants_prompt_is_never_cached(rig, fleet, path):
    pd = await fleet(split(await rig.sim("prefill"), await rig.sim("decode")) | TWO)
    cached = [(await send(pd, name, TEXT, path=path)).cached_tokens or 0 for name in "aba"]
    assert cached[:2] == [0, 0]
    assert cached[2] > 150


@pytest.mark.parametrize("way", ["plain", "node"])
async def test_a_route_that_would_ignore_the_salt_is_refused(rig, fleet, way):
    engine = await rig.sim("decode", version="0.26")
    members = plain(engine) if way == "plain" else {"connector": "none"}
    pd = await fleet(members | tenants(a={}, b=SHARING))
    if way == "node":
        await rig.dp("--rank", engine.address, pd=pd)
    await pd.until_serving()
    refused = await send(pd, "a", path=MESSAGES)
    assert (refused.status, b"private-cache: false" in refused.body) == (400, True)
    assert stat([engine], "requests") == [0]
    assert (await send(pd, "a", path=CHAT)).status == 200
    assert (await send(pd, "b", path=MESSAGES)).status == 200


async def test_it_is_the_engines_answer_that_counts_and_not_its_version(rig, fleet):
    def check_only_the_model(request):
        if isinstance(request.json.get("model", ""), str):
            return decoded(request)
        return request.reply({"error": {"message": "model must be a string"}}, 400)

    engine = await rig.mock(decoded)
    engine.pages["/version"], engine.answer_question = {"version": "0.36.0"}, check_only_the_model
    pd = await fleet(plain(engine) | TWO)
    assert (await pd.post({"texts": ["a"]}, "/v2/embed", key("a"))).status == 400
    assert engine.requests == []


async def test_a_private_request_goes_to_the_engines_that_keep_the_salt(rig, fleet):
    engines = [await rig.sim("decode", version=version) for version in ("0.26", "0.32")]
    pd = await fleet(plain(*engines) | TWO)
    assert [(await send(pd, "a", path=MESSAGES)).status for _ in range(4)] == [200] * 4
    assert stat(engines, "requests") == [0, 4]


async def test_a_lone_tenant_has_no_one_to_hide_from(rig, fleet):
    pd = await fleet(plain(await rig.sim("decode", version="0.26")) | tenants(a={}))
    assert (await send(pd, "a", path=MESSAGES)).status == 200


async def test_a_store_that_ignores_the_salt_is_refused(rig, fleet):
    prefiller = await rig.sim("prefill", connector="shared-storage")
    decoder = await rig.sim("decode", connector="shared-storage", kv_sources=(prefiller.address,))
    pd = await fleet(
        split(prefiller, decoder, connector="shared-storage") | tenants(a={}, b=SHARING)
    )
    refused = await send(pd, "a")
    assert (refused.status, "private-cache: false" in refused.error) == (400, True)
    assert (await send(pd, "b")).status == 200


@pytest.mark.parametrize(("finds_anything", "status"), [(True, 200), (False, 400)])
async def test_a_store_must_show_that_it_obeys_the_salt(rig, fleet, finds_anything, status):
    prefiller, decoder = await rig.mock(decoded), await rig.mock(decoded)

    def look_up_by_salt(request):
        if not isinstance(salt := request.json.get("cache_salt"), str):
            return request.reply({"error": {"message": "cache_salt must be a string"}}, 400)
        is_found = finds_anything and salt in [
            one.json["cache_salt"] for one in prefiller.questions
        ]
        details = {"cached_tokens": 384 * is_found}
        return request.reply({"usage": {"prompt_tokens": 391, "prompt_tokens_details": details}})

    decoder.answer_question = look_up_by_salt
    pd = await fleet(split(prefiller, decoder, connector="shared-storage") | TWO)
    assert (await send(pd, "a")).status == status


PICTURE = {"type": "image_url", "image_url": None, "uuid": "1"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": [PICTURE]}]}),
        (RESPONSES, {"input": [{"type": "function_call_output", "output": [PICTURE]}]}),
        ("/v1/rerank", {"query": "a", "documents": {"content": [PICTURE]}}),
    ],
)
@pytest.mark.parametrize("spelling", ["uuid", r"uui\u0064"])
async def test_each_tenant_has_its_own_names_for_pictures(rig, fleet, path, body, spelling):
    engine = await rig.mock(decoded)
    pd = await fleet(plain(engine) | tenants(a={}, b={}, c=SHARING))
    for name in "aabc":
        await pd.post(json.dumps(body).replace("uuid", spelling).encode(), path, key(name))
    names = [one.body.partition(b'"uuid":')[2].split(b'"')[1] for one in engine.requests]
    assert names[0] == names[1]
    assert len({*names, b"1"}) == 4


async def test_a_uuid_in_a_tool_call_is_text(rig, fleet):
    engine = await rig.mock(decoded)
    pd = await fleet(plain(engine) | TWO)
    call = {"type": "tool_use", "input": {"uuid": "1", "content": [{"uuid": "2"}]}}
    turns = json.dumps([{"role": "assistant", "content": [call, {"text": '"uuid": "3"'}]}])
    await pd.post(b'{"messages": %b}' % turns.encode(), MESSAGES, key("a"))
    assert turns.encode() in engine.requests[0].body


async def test_an_engine_that_is_down_may_be_the_able_one(rig, fleet):
    engines = [await rig.sim("decode", version=version) for version in ("0.26", "0.32")]
    pd = await fleet(plain(*engines) | TWO | {"outage-grace": 0})
    await engines[1].stop()
    await pd.until_status(lambda status: "down" in [one["state"] for one in status["members"]])
    assert (await send(pd, "a", path=MESSAGES)).status == 503


async def test_a_held_request_does_not_follow_an_alias_to_a_forbidden_model(rig, fleet):
    allowed, secret = [await rig.sim("decode", model=name) for name in ("open", "secret")]
    only_open = tenants(a={"models": ["open"]})
    pd = await fleet(
        {"deployments": {"a": plain(allowed, alias="x=open"), "b": plain(secret)}} | only_open
    )
    await pd.post(b"", "/pause?deployment=a")
    held = send(pd, "a", model="x")
    await until_held(pd, 1)
    await pd.reload(
        {"deployments": {"a": plain(allowed), "b": plain(secret, alias="x=secret")}} | only_open
    )
    await pd.post(b"", "/resume?deployment=a")
    assert ((await held).status, stat([secret], "requests")) == (404, [0])
