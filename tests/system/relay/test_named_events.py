"""Responses and messages, whose streams name their events and have no [DONE]."""

import asyncio
import json

import pytest
from openai.types.responses import ResponseFailedEvent

from proxy_core.http.events import payloads
from tests.support.replies import capture, parse_response
from tests.support.rig import MESSAGES, RESPONSES


@pytest.mark.parametrize("name", ["messages_stream", "responses_stream"])
async def test_a_real_stream_passes_unchanged(path, name):
    route, body, raw = capture(name)
    path.engine.answer = lambda request: request.writer.write(raw)
    assert (await path.front.post(body, route)).body == parse_response(raw).body


@pytest.mark.parametrize("name", ["messages_stream", "responses_stream"])
async def test_a_cut_stream_ends_in_the_routes_own_error(path, name):
    route, body, raw = capture(name)
    all_but_the_last = parse_response(raw).body.rpartition(b"event:")[0]
    posting = path.front.posting(body, route)
    request = await path.engine.next_request()
    request.start_stream()
    request.end_stream(all_but_the_last)
    answer = await posting
    assert answer.body.startswith(all_but_the_last + b"event: error\ndata: ")
    assert answer.body.count(b"event: error") == 1
    failure = answer.events[-1 if route == MESSAGES else -2]
    assert failure["type"] == "error"
    assert "before the reply was complete" in failure["error"]["message"]
    assert failure["error"]["type"] == (
        "overloaded_error" if route == MESSAGES else "BadGatewayError"
    )


async def test_a_cut_response_fails_under_its_own_id_and_numbers_every_event(path):
    route, body, raw = capture("responses_stream")
    events = parse_response(raw).body.split(b"\n\n")[:7]
    # Line breaks in the request must not get into the event that echoes it.
    tools = [{"type": "function", "name": "f"}]
    body = json.dumps(json.loads(body) | {"tools": tools}, indent=1).encode()
    posting = path.front.posting(body, route)
    request = await path.engine.next_request()
    request.start_stream()
    for one in events:
        request.chunk(one + b"\n\n: keep-alive\n\n")
    request.end_stream()
    answer = await posting
    sent = [json.loads(payload) for payload in payloads(answer.body)]
    assert [one["sequence_number"] for one in sent] == list(range(9))
    assert [one["type"] for one in sent[-2:]] == ["error", "response.failed"]
    failed = ResponseFailedEvent.model_construct(**sent[-1]).response
    assert (failed.id, failed.status) == (sent[0]["response"]["id"], "failed")
    assert (failed.error.code, failed.error.message) == ("server_error", sent[-2]["message"])
    assert sent[-1]["response"]["tools"] == tools


async def test_a_response_that_dies_before_any_output_is_a_502(path):
    posting = path.front.posting(path=RESPONSES)
    request = await path.engine.next_request()
    request.start_stream()
    request.end_stream(b"event: response.created\ndata: {}\n\n")
    assert (await posting).status == 502


async def test_our_refusals_have_the_routes_shape(path):
    answer = await path.front.post(b"{", MESSAGES)
    assert (answer.status, answer.json["type"]) == (400, "error")
    assert answer.json["error"]["type"] == "invalid_request_error"
    assert "not valid JSON" in (await path.front.post(b"{", RESPONSES)).error


@pytest.mark.parametrize("route", [RESPONSES, MESSAGES, "/elsewhere"])
async def test_a_websocket_is_told_to_use_http(path, route):
    reader, writer = await asyncio.open_connection("127.0.0.1", path.front.port)
    upgrade = "connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
    key = "sec-websocket-key: YQ==\r\n"
    writer.write(f"GET {route} HTTP/1.1\r\nhost: x\r\n{upgrade}{key}\r\n".encode())
    answer = parse_response(await asyncio.wait_for(reader.read(), 10))
    writer.close()
    assert answer.status == 426
    assert "plain HTTP" in answer.json["error"]["message"]
    assert ("type" in answer.json) == (route == MESSAGES)
