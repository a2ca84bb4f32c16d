import asyncio
import gzip

import pytest

from tests.support.mock_engine import decoded
from tests.support.replies import parse_response


async def test_what_the_proxy_has_no_reason_to_change_reaches_the_engine(path):
    path.engine.answer = decoded
    fields = rb'"prompt":"caf\u00e9","temperature":1.10,"seed":123456789012345678901234567890,'
    fields += b'"max_tokens":null,"new_field":{"b": 1,  "a": 2}'
    headers = {"traceparent": "00-ab-cd-01", "X-Vllm-Priority": "3"}
    await path.front.post(b"{" + fields + b"}", "/v1/completions?api-version=1", headers)
    [request] = path.engine.requests
    assert fields in request.body
    assert request.target == "/v1/completions?api-version=1"
    assert request.headers["traceparent"] == "00-ab-cd-01"
    assert request.headers["x-vllm-priority"] == "3"


async def test_credentials_and_steering_headers_do_not(path):
    path.engine.answer = decoded
    names = ["authorization", "x-api-key", "x-data-parallel-rank", "x-prefiller-host-port", "hop"]
    await path.front.post(headers={**dict.fromkeys(names, "1"), "Connection": "keep-alive, Hop"})
    assert set(path.engine.requests[0].headers).isdisjoint([*names, "accept-encoding"])


async def test_the_clients_id_is_echoed_and_logged(path, caplog):
    path.engine.answer = decoded
    answer = await path.front.post(headers={"X-Request-Id": "mine-1"})
    assert answer.headers["x-request-id"] == "mine-1"
    lines = [message for message in caplog.messages if " via [" in message]
    assert {line.split()[1] for line in lines} == {"id=mine-1"}


async def test_without_one_the_client_learns_the_engines_id(path):
    path.engine.answer = decoded
    ids = [(await path.front.post()).headers["x-request-id"] for _ in range(2)]
    assert ids == [request.headers["x-request-id"] for request in path.engine.requests]
    assert ids[0] != ids[1]


async def in_pieces():
    for piece in (b'{"prom', b'pt": "h', b'i"}'):
        yield piece


async def test_bodies_as_people_send_them(path):
    path.engine.answer = decoded
    plain = b'{"prompt": "hi"}'
    for options in [
        {"data": plain, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"data": plain, "skip_auto_headers": ["Content-Type"]},
        {"data": b"\xef\xbb\xbf" + plain},
        {"data": b'\r\n{\r\n\t"prompt": "hi"\r\n}\r\n'},
        {"data": plain.decode().encode("utf-16")},
        {"data": in_pieces()},
        {"data": plain, "expect100": True},
    ]:
        assert (await path.front.ask("POST", "/v1/completions", **options)).status == 200
        request = await path.engine.next_request()
        assert request.json["prompt"] == "hi"
        assert request.body.lstrip().startswith(b"{")
        assert request.headers["content-type"] == "application/json"


async def test_bad_bodies_get_a_400_that_says_why(path):
    for body, cause in [
        (b"", "empty"),
        (b" \r\n", "empty"),
        (b'{"prompt":', "truncated"),
        (b"{'prompt': 'hi'}", "not valid JSON"),
        (b"prompt=hi", "not valid JSON"),
        (b'{"a": 1} {"a": 2}', "trailing"),
        (b'{"\xff": 1}', "not valid JSON"),
        (rb'{"prompt": "a \ud83d b"}', "half of a surrogate pair"),
        (b"\xff\xfe{", "not valid JSON"),
        (b'["hi"]', "must be a JSON object"),
        (b"null", "must be a JSON object"),
        (b'{"a":' + b"[" * 200_000 + b"]" * 200_000 + b"}", "nested too deeply"),
    ]:
        answer = await path.front.post(body, headers={"X-Request-Id": "bad"})
        assert (answer.status, answer.headers["x-request-id"]) == (400, "bad")
        assert cause in answer.error
    assert path.engine.requests == []


async def test_a_compressed_body_is_refused_by_name(path):
    answer = await path.front.post(gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    assert answer.status == 415
    assert "gzip" in answer.error


async def test_a_prompt_beyond_quarts_own_limit_goes_through(path):
    path.engine.answer = decoded
    reader, writer = await path.front.connect(b'{"prompt":"%b"}' % (b"word " * 4_000_000), "1.0")
    assert parse_response(await reader.read()).status == 200
    assert path.engine.requests[0].json["prompt"] == "word " * 4_000_000
    writer.close()


@pytest.mark.parametrize("chunked", [False, True])
async def test_a_body_over_the_limit_gets_413_even_from_a_client_that_sends_it_all(path, chunked):
    size = 30 * 2**20
    framing = (
        b"transfer-encoding: chunked\r\n\r\n%x\r\n" if chunked else b"content-length: %d\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", path.front.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n")
    writer.write(framing % size + b" " * size + b"\r\n0\r\n\r\n" * chunked)
    await writer.drain()
    answer = parse_response(await reader.read())
    assert answer.status == 413
    assert str(24 * 2**20) in answer.error
    writer.close()


async def test_unknown_routes_and_methods_answer_in_json(path):
    missing, wrong = await path.front.get("/v2/nope"), await path.front.get("/v1/completions")
    assert (missing.status, wrong.status) == (404, 405)
    assert "/v2/nope" in missing.error
    assert "POST" in wrong.headers["allow"]
