"""Where one request ends and the next begins, whichever way each comes in."""

import asyncio
import json

import pytest

from tests.support.replies import END, event
from tests.support.waiting import settled
from tests.system.server.conftest import BODY, HEALTH

CHUNKS = b'7;a=b\r\n{"promp\r\n8\r\nt":"hi"}\r\n0\r\ntrailer: 1\r\n\r\n'


def echo(request):
    request.reply({"choices": [{"text": request.json["prompt"], "index": 0}]})


def streamed(request):
    request.start_stream()
    request.chunk(event(0) + event(1))
    request.end_stream(END)


def prompt(text):
    return json.dumps({"prompt": text}).encode()


async def test_the_way_is_the_one_that_the_test_means_also_after_other_requests(way):
    client = await way.start()
    others = [HEALTH, b"POST /nowhere HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}"]
    for other, status in zip(others, (200, 404), strict=True):
        assert (await client.ask(way.request())).texts == ["decoded"]
        assert (await client.ask(other)).status == status
    client.send(HEALTH + way.request())
    assert [(await client.answer()).status for _ in range(2)] == [200, 200]
    assert way.through_quart == (0 if way.is_short_cut else 3)


async def test_replies_have_the_same_headers(way):
    client = await way.start()
    whole = await client.ask(way.request())
    assert set(whole.headers) == {
        "content-type",
        "content-length",
        "date",
        "x-request-id",
        "request-id",
    }
    way.engine.answer = streamed
    stream = await client.ask(way.request(BODY, "X-Request-Id: café"))
    assert stream.body == event(0) + event(1) + END
    assert stream.headers.pop("date").endswith(" GMT")
    assert stream.headers == {
        "content-type": "text/event-stream; charset=utf-8",
        "transfer-encoding": "chunked",
        "x-accel-buffering": "no",
        "x-request-id": "café",
        "request-id": "café",
    }


@pytest.mark.parametrize("piece", [1, 7, 10**6])
async def test_a_pipeline_is_answered_in_order_however_it_is_cut(way, piece):
    client = await way.start(answer=echo)
    chunked = way.head("transfer-encoding: chunked") + CHUNKS
    # A body that looks like a request is still a body.
    requests = [way.request(prompt("a")), HEALTH, chunked, way.request(HEALTH), HEALTH]
    sent = b"".join([*requests, way.request(prompt("b"), "Connection: Close")])
    for start in range(0, len(sent), piece):
        client.send(sent[start : start + piece])
        await asyncio.sleep(0)
    answers = [await client.answer() for _ in range(6)]
    assert [answer.status for answer in answers] == [200, 200, 200, 400, 200, 200]
    assert [answers[at].texts for at in (0, 2, 5)] == [["a"], ["hi"], ["b"]]
    assert answers[5].headers["connection"] == "close"
    assert await client.is_closed()


async def test_large_bodies_in_a_pipeline_arrive_whole(way):
    client = await way.start(answer=echo)
    texts = ["".join(map(str, range(count))) for count in (200_000, 10, 50_000, 3_500)]
    client.send(b"".join(way.request(prompt(text)) + HEALTH for text in texts))
    for text in texts:
        assert (await client.answer()).texts == [text]
        assert (await client.answer()).status == 200


async def test_nothing_is_served_after_a_request_that_closes(way):
    client = await way.start()
    answer = await client.ask(way.request(BODY, "connection: close") + way.request())
    assert answer.status == 200
    assert await client.is_closed()
    assert len(way.engine.requests) == 1


async def test_a_client_that_expects_continue_gets_it_before_it_sends_the_body(way):
    client = await way.start()
    client.send(way.head(f"content-length: {len(BODY)}", "Expect: 100-Continue"))
    assert (await client.reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
    assert (await client.ask(BODY)).status == 200
    assert "expect" not in way.engine.requests[0].headers
    assert ((await client.ask(way.request())).status, client.continues) == (200, 0)


async def test_a_request_of_doubtful_length_is_refused_and_ends_the_connection(way):
    await way.start()
    for lines, status in [
        (["content-length: 15", "content-length: 0"], 400),
        (["content-length: 15, 0"], 400),
        (["content-length: +15"], 400),
        (["content-length: 0xf"], 400),
        (["content-length: -1"], 400),
        (["content-length:"], 400),
        (["content-length : 15"], 400),
        (["content-length: " + "9" * 5000], 400),
        (["content-length: 3", "transfer-encoding: chunked"], 400),
        (["transfer-encoding: chunked", "content-length: 3"], 400),
        (["transfer-encoding: identity", "content-length: 15"], 501),
        (["transfer-encoding: gzip, chunked"], 501),
        (["transfer-encoding: chunked", "transfer-encoding: chunked"], 501),
        (["a: 1\rcontent-length: 15"], 400),
        (["a: \0", "content-length: 15"], 400),
        (["host: y", "content-length: 15"], 400),
    ]:
        client = await way.connect()
        assert (await client.ask(way.head(*lines) + CHUNKS + way.request())).status == status, lines
        assert await client.is_closed(), lines
    assert way.engine.requests == []


async def test_a_bad_chunk_ends_the_connection(way):
    client = await way.start()
    chunked = way.head("transfer-encoding: chunked")
    assert (await client.ask(chunked + b"2\r\n{}XX0\r\n\r\n" + way.request())).status == 400
    assert await client.is_closed()
    assert way.engine.requests == []


async def test_odd_but_valid_requests_are_served(way):
    client = await way.start()
    for request in [
        way.head("content-length: 15").replace(b"\r\n", b"\n") + BODY,
        way.request(BODY, "content-length: 15"),
        way.request(BODY, "a: folded", " line"),
        way.request(BODY, "a: 1", "a: 2", "empty:"),
        way.request(BODY, "connection: Upgrade, HTTP2-Settings", "upgrade: h2c"),
        way.request(BODY, "proxy-connection: close"),
        way.head("Content-Length: \t0015 ") + BODY,
        way.request().replace(b"POST /", b"POST http://x/"),
    ]:
        assert (await client.ask(request)).texts == ["decoded"], request


async def test_the_body_of_a_refused_request_is_skipped_and_not_served(way):
    client = await way.start("--api-key", "key")
    hidden = way.request(BODY, "authorization: Bearer key")
    assert (await client.ask(way.head(f"content-length: {len(hidden)}"))).status == 401
    client.send(hidden)
    assert (await client.ask(HEALTH)).json == {"status": "ok"}
    assert await settled(lambda: way.engine.requests) == []


async def test_a_target_that_is_no_path_gets_404_and_its_upload_is_skipped(way):
    client = await way.start()
    head = way.head("transfer-encoding: chunked").replace(way.path.encode(), b"x:/%09/[")
    assert (await client.ask(head + b"1\r\nx\r\n" * 30 + b"0\r\n\r\n")).status == 404
    assert (await client.ask(HEALTH)).status == 200


async def test_a_bad_websocket_handshake_ends_the_connection(way):
    client = await way.start()
    upgrade = b"GET /v1/responses HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: websocket"
    assert (await client.ask(upgrade + b"\r\n\r\n")).status == 400
    assert await client.is_closed()


async def stream_in(way, version):
    """Ask in this version of HTTP. Return the client, and the request whose stream has begun."""
    client = await way.start(answer=None)
    client.send(way.request().replace(b"HTTP/1.1", version))
    request = await way.engine.next_request()
    request.start_stream()
    return client, request


async def test_a_stream_in_http_1_0_ends_with_the_connection(way):
    client, request = await stream_in(way, b"HTTP/1.0")
    for number in range(3):
        request.chunk(event(number))
        received = await client.reader.readuntil(event(number))
        assert received == event(number) or not number
    request.end_stream(END)
    assert await client.reader.read() == END


async def test_a_stream_in_a_later_http_1_is_chunked(way):
    client, request = await stream_in(way, b"HTTP/1.2")
    for number in range(3):
        request.chunk(event(number))
        received = await client.reader.readuntil(event(number))
        assert received.endswith(b"\r\n%x\r\n%b" % (len(event(number)), event(number)))
    request.end_stream(END)


async def half_closed(port, requests):
    """All that a client gets if it closes its side as soon as it has sent these."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(requests)
    writer.write_eof()
    received = await reader.read()
    writer.close()
    return received


async def test_a_probe_that_closes_its_side_at_once_is_answered(rig):
    port = (await rig.pd()).port
    assert (await half_closed(port, b"GET /live HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")
    twice = b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n" * 2
    assert (await half_closed(port, twice)).count(b"HTTP/1.1 200") == 2


@pytest.mark.parametrize("way", ["pd,short cut", "pd,quart"], indirect=True)
async def test_a_client_that_closes_its_side_after_asking_a_model_has_left(way, rig):
    await way.start(answer=streamed)
    assert await half_closed(way.proxy.port, way.request()) == b""
    await rig.books_at_zero()
