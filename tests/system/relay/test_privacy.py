"""Clients learn nothing of the engines' addresses, and engines nothing of clients' credentials."""

import pytest

from tests.support.mock_engine import decoded
from tests.support.rig import ROUTES, bearer


async def test_a_clients_credentials_reach_no_engine(path):
    names = ("Cookie", "Authorization", "Proxy-Authorization", "X-Api-Key", "X-Goog-Api-Key")
    names += ("X-Auth-Request-Access-Token", "X-Forwarded-Access-Token", "Cf-Access-Jwt-Assertion")
    path.engine.answer = decoded
    await path.front.post(headers=dict.fromkeys(names, "s3cret") | {"X-Team": "a"})
    [request] = path.engine.requests
    assert ("s3cret" in str(request.headers), request.headers["x-team"]) == (False, "a")


@pytest.mark.parametrize("route", ROUTES)
async def test_only_the_log_says_which_engine_failed(path, route, caplog):
    path.engine.answer = lambda request: request.cut()
    answer = await path.front.post({"prompt": "a", "input": "a", "max_tokens": 1}, route)
    assert (answer.status, b"127.0.0.1" in answer.body) == (502, False)
    assert f"{path.engine.address} closed the connection" in caplog.text


@pytest.mark.parametrize("is_json", [True, False])
async def test_an_engines_own_error_names_no_peer(path, is_json):
    said = "no KV from\n192.0.2.7:5600"
    body = {"error": {"message": said}} if is_json else said.encode()
    path.engine.answer = lambda request: request.reply(body, 500)
    answer = await path.front.post()
    assert (answer.status, b"192.0.2.7" in answer.body) == (500, False)
    assert b"no KV from" in answer.body
    assert not is_json or answer.json["error"]["message"]


@pytest.mark.parametrize("kind", ["pd", "dp"])
async def test_only_an_operators_key_shows_which_engine_is_down(rig, kind):
    engine = await rig.mock()
    engine.health = 500
    member = ("--connector", "none", "--decode") if kind == "pd" else ("--rank",)
    keys = ("--api-key", "client", "--admin-key", "admin")
    proxy = await getattr(rig, kind)(*member, engine.address, *keys)
    await proxy.until_status(lambda status: "answered 500" in status["reason"])
    client = bearer("client")
    answers = [await proxy.ask("GET", path, client) for path in ("/health", "/v1/models")]
    for answer in (*answers, await proxy.post(headers=client)):
        assert (answer.status, "127.0.0.1" in answer.error) == (503, False)
        assert "answered 500" in answer.error
    assert engine.address in (await proxy.ask("GET", "/health", bearer("admin"))).error
