"""Every stated limit and guard on a request holds, whichever way the request comes in."""

import gc
import json
import tracemalloc

import pytest

from proxy_core.http.fields import MOST_ITEMS
from tests.support.mock_engine import decoded
from tests.support.waiting import until
from tests.system.server.conftest import BODY, HEALTH

MIB = 2**20


def keys(count):
    return {f"k{number}": 0 for number in range(count)}


async def test_each_refusal_names_its_cause_and_leaves_the_connection_usable(way, caplog):
    client = await way.start("--max-body-size", "20MiB")
    for body, lines, status, cause in [
        (b"", [], 400, "empty"),
        (b"[]", [], 400, "must be a JSON object"),
        (keys(300), [], 400, "fields"),
        ({"vllm_xargs": keys(257)}, [], 400, "256 fields"),
        ({"k" * 257: 0}, [], 400, "256 characters"),
        ({"model": "m" * 5000}, [], 400, "4096 bytes"),
        ({"stop": "s" * MIB}, [], 400, "1048576 bytes"),
        (b"," * 2 * MOST_ITEMS, [], 400, "commas and opening brackets"),
        (b" " * (20 * MIB + 1), [], 413, f"{20 * MIB} bytes"),
        (("{" + " " * 8 * MIB + "}").encode("utf-16"), [], 413, "not in UTF-8"),
        (BODY, ["content-encoding: identity", "content-encoding: br"], 415, "'br'"),
        (BODY, [f"x-{number}: 1" for number in range(280)], 431, "headers"),
    ]:
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        answer = await client.ask(way.request(body, "x-request-id: mine", *lines))
        assert (answer.status, answer.headers["x-request-id"]) == (status, "mine")
        assert cause in answer.error
        assert any(f"id=mine from 127.0.0.1: {status} {answer.error}" in m for m in caplog.messages)
    assert way.engine.requests == []
    assert (await client.ask(way.request())).status == 200
    assert way.through_quart == (0 if way.is_short_cut else 13)
    counted = 'lockstep_requests_total{outcome="client_error",route="/v1/completions"} 12.0'
    assert counted in (await way.proxy.get("/metrics")).body.decode()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
async def test_engines_get_utf8(way, encoding):
    client = await way.start()
    assert (await client.ask(way.request('{"prompt":"語😀"}'.encode(encoding)))).status == 200
    assert way.engine.requests[0].body.startswith('{"prompt":"語😀"'.encode())


async def test_a_head_without_end_is_refused(way):
    client = await way.start()
    assert (await client.ask(way.head()[:-2] + b"a: " + b"b" * 17_000)).status == 431
    assert await client.is_closed()


async def test_a_key_and_a_size_are_checked_before_the_body_has_come(way):
    client = await way.start("--api-key", "key", "--max-body-size", "1KiB")
    assert (await client.ask(way.head("content-length: 9", "x-api-key: wrong"))).status == 401
    client = await way.connect()
    assert (await client.ask(way.head("content-length: 1025", "x-api-key: key"))).status == 413
    client = await way.connect()
    assert (await client.ask(way.request(BODY.ljust(1024), "x-api-key: key"))).status == 200
    assert "x-api-key" not in way.engine.requests[0].headers


async def test_bodies_share_one_budget_and_a_promise_takes_none_of_it(way):
    sizes = "--max-body-size", "4KiB", "--max-buffered-size", "6KiB"
    promising, body = await way.start(*sizes, answer=None), BODY.ljust(4000)
    promising.send(way.head("content-length: 4000") + b"{")
    await way.proxy.until_status(lambda status: status["buffered_bytes"] == 1)
    first, second = await way.connect(), await way.connect()
    first.send(way.request(body))
    request = await way.engine.next_request()
    refused = await second.ask(way.request(body))
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    decoded(request)
    assert (await first.answer()).status == 200


@pytest.mark.parametrize("wish", ["keep-alive", "close"])
async def test_a_draining_proxy_refuses_and_closes(way, wish):
    client = await way.start()
    await way.proxy.drain()
    answer = await client.ask(way.request(BODY, f"connection: {wish}") + HEALTH)
    assert (answer.status, answer.headers["connection"]) == (503, "close")
    assert await client.is_closed()


async def test_web_pages_are_kept_out(way):
    client = await way.start()
    rebound = way.request().replace(b"host: x", b"host: evil.example:%d" % way.proxy.port)
    for request in [
        way.request(BODY, "origin: https://evil.example"),
        way.request(BODY, "sec-fetch-site: cross-site"),
        rebound,
    ]:
        answer = await client.ask(request)
        assert (answer.status, "--api-key" in answer.error) == (403, True)
    assert way.engine.requests == []


@pytest.mark.parametrize("way", ["pd,short cut", "pd,quart"], indirect=True)
async def test_an_allowed_page_may_read_replies_and_refusals(way):
    client = await way.start("--allowed-origins", "https://a.example", "--api-key", "key")
    for key, status in [("key", 200), ("wrong", 401)]:
        for origin, allowed in [("https://a.example",) * 2, ("https://b.example", None)]:
            answer = await client.ask(way.request(BODY, f"x-api-key: {key}", f"origin: {origin}"))
            assert (answer.status, answer.headers["vary"]) == (status, "origin")
            assert answer.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize("way", ["pd,short cut", "pd,quart"], indirect=True)
async def test_a_front_door_takes_no_control_header(way):
    client = await way.start()
    lines = "x-lockstep-request-id: theirs", "x-lockstep-require-rank: 1", "x-request-id: mine"
    assert (await client.ask(way.request(BODY, *lines))).headers["x-request-id"] == "mine"
    assert not {"theirs", "mine", "1"} & set(way.engine.requests[0].headers.values())


async def test_a_refused_body_does_not_wait_for_the_garbage_collector(way, caplog):
    caplog.set_level("WARNING")  # pytest keeps each log record, and so the error that it names
    client, text = await way.start(), b"x" * 4 * MIB
    gc.disable()
    tracemalloc.start()
    try:
        for start, end in [(b'{"prompt":"', b""), (b'["', b'"]'), (b'{"model":"', b'"}')]:
            assert (await client.ask(way.request(start + text + end))).status == 400
            await until(lambda: tracemalloc.get_traced_memory()[0] < len(text) / 2)
    finally:
        tracemalloc.stop()
        gc.enable()
