import asyncio
import re

import pytest

from engine_sim.faults import Fault
from tests.support.mock_engine import decoded, prefilled
from tests.support.replies import question, words
from tests.support.rig import CHAT, COMPLETIONS, MESSAGES
from tests.system.fleet.parts import plain, split, until_requests
from tests.system.tenants.parts import HIGH, LOW, key, send, tenants


async def test_a_key_names_a_tenant_and_is_rotated_by_a_reload(rig, fleet, tmp_path, caplog):
    (tmp_path / "keys").write_bytes("\ufefffirst-s3cret\r\n\r\n second-s3cret \r\n".encode())
    config = plain(await rig.sim("decode"), tenants={"team": {"key-files": "keys"}})
    pd = await fleet(
        config, "--api-key", "a,s3cret", "--api-key", "b-s3cret", "--log-level", "debug"
    )

    async def statuses(*names):
        return [(await send(pd, name)).status for name in names]

    assert await statuses("first-s3cret", "second-s3cret", "a,s3cret", "b-s3cret") == [200] * 4
    assert await statuses("", "team", "a") == [401] * 3
    assert (
        await pd.post(question(MESSAGES, "a"), MESSAGES, {"x-api-key": "b-s3cret"})
    ).status == 200
    assert (await pd.get("/v1/models")).status == 401
    (tmp_path / "keys").write_text("second-s3cret\nthird-s3cret")
    await pd.reload(config)
    assert await statuses("first-s3cret", "third-s3cret") == [401, 200]
    status = await pd.status()
    requests = {one["name"]: one["usage"][0]["requests"] for one in status["tenants"]}
    assert requests == {"default": 3, "team": 3}
    assert "s3cret" not in f"{caplog.text} {status} {(await pd.get('/metrics')).body}"


async def test_the_variable_holds_one_key_commas_and_all(rig, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PD_API_KEY", "a,b")
    pd = await rig.pd()
    assert [(await send(pd, name)).status for name in ("a", "a,b")] == [401, 503]


async def test_a_tenant_sees_and_uses_only_its_models(rig, fleet):
    a, b = [await rig.sim("decode", model=name) for name in ("secret", "open")]
    deployments = {"a": plain(a, alias="hidden=secret"), "b": plain(b, alias="other=open")}
    pd = await fleet({"deployments": deployments} | tenants(all={}, some={"models": ["open"]}))

    async def listed(tenant):
        cards = (await pd.ask("GET", "/v1/models", headers=key(tenant))).json["data"]
        return [card["id"] for card in cards]

    assert await listed("all") == ["secret", "hidden", "open", "other"]
    assert await listed("some") == ["open", "other"]
    assert (await pd.ask("GET", "/v1/models/secret", headers=key("some"))).status == 404
    for name in ("secret", "hidden", "nonsense"):
        for path in (COMPLETIONS, "/tokenize"):
            answer = await pd.post({"model": name, "prompt": "a"}, path, key("some"))
            assert (answer.status, answer.error.partition("exist.")[2]) == (
                404,
                " This cluster has: open.",
            )
    for name in ("other", "", None, 5):
        assert (await send(pd, "some", model=name)).json["model"] == "open"
    twice = b'{"prompt": "a", "model": "open", "m\\u006fdel": "secret"}'
    assert (await pd.post(twice, headers=key("some"))).status == 404


async def test_a_private_cache_cannot_be_probed(rig, fleet):
    shared = {"private-cache": False}
    engines = [await rig.sim(role) for role in ("prefill", "decode")]
    pd = await fleet(split(*engines) | tenants(a={}, b=shared, c=shared))

    async def is_cached(tenant, **fields):
        return (await send(pd, tenant, words(64), **fields)).cached_tokens > 0

    assert [await is_cached(name) for name in "aabcb"] == [False, True, False, True, True]
    assert not await is_cached("a", cache_salt="mine")


async def test_no_one_can_send_another_tenants_salt(rig, fleet):
    engine = await rig.mock(decoded)
    pd = await fleet(plain(engine) | tenants(a={}, b={"private-cache": False}))
    await send(pd, "a")
    await send(pd, "b", cache_salt=(salt := engine.requests[0].json["cache_salt"]))
    assert engine.requests[1].json["cache_salt"] != salt


@pytest.mark.parametrize(
    ("tenant", "in_body", "in_header", "sent"),
    [
        ("high", None, None, 0),
        ("normal", None, None, 1),
        ("low", -5, None, 2),
        ("low", None, "-5", 2),
        ("normal", 0, "junk", 1),
        ("high", 7, None, 7),
        ("high", 7, "1", 1),
        ("high", 10**12, None, 2**31 - 1),
    ],
)
async def test_both_legs_get_a_priority_that_a_client_can_only_lower(
    rig, fleet, tenant, in_body, in_header, sent
):
    prefiller, rank = await rig.mock(prefilled), await rig.mock(decoded)
    pd = await fleet({"prefill": prefiller.address} | tenants(high=HIGH, normal={}, low=LOW))
    await rig.dp("--rank", rank.address, pd=pd)
    await pd.until_serving()
    fields = {} if in_body is None else {"priority": in_body}
    await send(pd, tenant, headers=in_header and {"x-vllm-priority": in_header}, **fields)
    for [request] in (prefiller.requests, rank.requests):
        assert int(request.headers["x-vllm-priority"]) == request.json.get("priority", sent) == sent


async def test_without_tenants_the_priority_is_left_alone(rig, fleet, tmp_path):
    engine = await rig.mock(decoded)
    pd = await fleet(plain(engine), "--api-key", "k", "--usage-log", tmp_path / "log")
    await send(pd, "k", priority=-5)
    [request] = engine.requests
    assert (request.json["priority"], "x-vllm-priority" in request.headers) == (-5, False)


async def test_the_limit_on_open_requests(rig, fleet):
    engine = await rig.sim("decode")
    pd = await fleet(plain(engine) | tenants(a={"max-concurrent": 1}, b={}))
    engine.routes.faults.add(Fault("hang"))
    hung = send(pd, "a")
    await until_requests(engine)
    refused, other = await send(pd, "a"), await send(pd, "b")
    assert (refused.status, refused.headers["retry-after"], other.status) == (429, "1", 200)
    assert re.search(rb'outcome="client_error"\S* 1.0', (await pd.get("/metrics")).body)
    hung.cancel()
    await pd.until_status(lambda status: not status["in_flight"])
    assert (await send(pd, "a")).status == 200


async def test_requests_a_minute_outlast_a_reload(rig, fleet):
    config = plain(await rig.sim("decode")) | tenants(a={"requests-per-minute": 2})
    pd = await fleet(config)
    answers = [await send(pd, "a", stream=stream, path=CHAT) for stream in (False, True)]
    await pd.reload(config | {"max-per-rank": 9})
    answers.append(await send(pd, "a", path=MESSAGES))
    left = [(one.status, one.headers["x-ratelimit-remaining-requests"]) for one in answers]
    assert left == [(200, "1"), (200, "0"), (429, "0")]
    [wait] = answers[2].headers.getall("retry-after")
    assert 15 < int(wait) <= 30
    assert answers[2].headers["x-ratelimit-limit-requests"] == "2"
    assert answers[2].json["error"]["type"] == "rate_limit_error"
    assert (await pd.status())["tenants"][0]["limited"]["requests"] == 1


async def test_tokens_a_minute_count_prompts_at_once_and_replies_at_their_end(rig, fleet):
    pd = await fleet(
        plain(await rig.sim("decode")) | tenants(**{n: {"tokens-per-minute": 100} for n in "ab"})
    )
    burst = await asyncio.gather(*(send(pd, "a", words(70)) for _ in range(3)))
    assert sorted(answer.status for answer in burst) == [200, 429, 429]
    assert (await send(pd, "b", limit=200)).status == 200
    refused = await send(pd, "b")
    assert (refused.status, refused.headers["x-ratelimit-remaining-tokens"]) == (429, "0")
    assert 50 < int(refused.headers["retry-after"]) <= 63
