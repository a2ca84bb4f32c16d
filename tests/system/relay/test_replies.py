import asyncio

import pytest

from tests.support.mock_engine import Flood
from tests.support.replies import DONE, END, capture, event, parse_response
from tests.support.waiting import settled

STREAM = {"prompt": "hi", "stream": True}
TOKEN = event({"choices": [{"text": "同步 🙂"}]})


@pytest.mark.parametrize(
    "name", ["completions", "chat", "completions_stream", "chat_stream", "completions_400_too_long"]
)
async def test_real_replies_arrive_unchanged(path, name):
    route, body, raw = capture(name)
    path.engine.answer = lambda request: request.writer.write(raw)
    answer, expected = await path.front.post(body, route), parse_response(raw)
    assert (answer.status, answer.body) == (expected.status, expected.body)
    for header in ("content-type", "vary"):
        assert answer.headers[header] == expected.headers[header]
    assert path.engine.requests[0].target == route


async def test_a_reply_sent_a_byte_at_a_time(path):
    posting = path.front.posting(STREAM)
    request = await path.engine.next_request()
    request.start_stream()
    stream = b": keep-alive\n\n" + TOKEN * 2 + END
    for byte in stream:
        for framed in b"1\r\n%c\r\n" % byte:
            request.writer.write(bytes([framed]))
            await asyncio.sleep(0)
    request.end_stream()
    assert (await posting).body == stream


@pytest.mark.parametrize("version", ["1.1", "1.0"])
async def test_each_event_arrives_before_the_next_is_made(path, version):
    reader, writer = await path.front.connect(version=version)
    request = await path.engine.next_request()
    request.start_stream()
    received = b""
    for _ in range(5):
        request.chunk(TOKEN)
        received += await reader.readuntil(TOKEN)
    request.end_stream(END)
    received += await (reader.readuntil(b"\r\n0\r\n\r\n") if version == "1.1" else reader.read())
    assert parse_response(received).body == TOKEN * 5 + END
    writer.close()


async def test_the_head_waits_for_the_first_event(path):
    posting = path.front.posting(STREAM)
    request = await path.engine.next_request()
    request.start_stream()
    request.chunk(b": keep-alive\n\n" + TOKEN[:9])
    request.cut()
    answer = await posting
    assert answer.status == 502
    assert "closed the connection" in answer.error
    assert path.engine.address not in answer.error


@pytest.mark.parametrize("status", [400, 403, 429, 500, 503])
async def test_an_engines_refusal_is_the_clients_answer(path, status):
    path.engine.answer = lambda r: r.reply(b"no\n", status, "text/plain", "retry-after: 7\r\n")
    answer = await path.front.post(STREAM)
    assert (answer.status, answer.body) == (status, b"no\n")
    assert (answer.headers["content-type"], answer.headers["retry-after"]) == ("text/plain", "7")
    assert len(path.engine.requests) == 1


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"", "without replying"),
        (b"SSH-2.0\r\n", "did not answer in valid HTTP"),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{", "in the middle of its reply"),
        # How the original DP proxy script reports a refusal.
        (b'HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n{"too long"}', "too long"),
    ],
)
async def test_a_broken_reply_is_a_502_that_names_the_cause(path, raw, cause):
    path.engine.answer = lambda request: (request.writer.write(raw), request.cut())
    answer = await path.front.post()
    assert answer.status == 502
    assert cause in answer.error


@pytest.mark.parametrize("ending", ["cut", "end_stream"])
@pytest.mark.parametrize("rest", [b"", TOKEN[:-7]], ids=["between events", "inside a character"])
async def test_a_broken_stream_ends_with_one_error_event(path, caplog, ending, rest):
    def answer(request):
        request.start_stream()
        request.chunk(TOKEN + rest)
        getattr(request, ending)()

    path.engine.answer = answer
    answer = await path.front.post(STREAM)
    token, last = answer.events
    assert token == {"choices": [{"text": "同步 🙂"}]}
    assert last["error"]["code"] == 502
    assert "127.0.0.1" not in last["error"]["message"]
    assert last["error"]["message"].endswith(f"(request id {answer.headers['x-request-id']})")
    assert any(f"{path.engine.address} " in line and ": 502 " in line for line in caplog.messages)
    assert not any(line.endswith("200 stream") for line in caplog.messages)


@pytest.mark.parametrize("stream", [TOKEN + END, TOKEN + event({"error": {"code": 500}}) + DONE])
async def test_nothing_is_added_after_the_engines_last_word(path, stream):
    path.engine.answer = lambda r: (r.start_stream(), r.chunk(stream), r.cut())
    assert (await path.front.post(STREAM)).body == stream


async def test_a_large_reply(path):
    body = b'{"choices": [{"text": "%b"}]}' % (bytes(range(97, 123)) * 200_000)
    path.engine.answer = lambda request: request.reply(body)
    assert (await path.front.post()).body == body


async def test_a_connection_serves_one_request_after_another(path):
    path.engine.answer = lambda r: (r.start_stream(), r.chunk(TOKEN), r.end_stream(END))
    reader, writer = await path.front.connect()
    for _ in range(3):
        assert parse_response(await reader.readuntil(b"\r\n0\r\n\r\n")).body == TOKEN + END
        writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}")
    writer.close()
    assert len({request.connection for request in path.engine.requests[:3]}) == 1


@pytest.mark.parametrize("version", ["1.1", "1.0"])
async def test_a_slow_client_pauses_its_engine_and_no_one_else(path, version):
    reader, writer = await path.front.connect(version=version)
    request = await path.engine.next_request()
    request.start_stream()
    block, total = event("x" * 1000) * 64, 1500  # about 100 MB
    flood = Flood(request, block, total)
    # Only the kernel's socket buffers have filled.
    assert await settled(lambda: flood.written) < total / 2
    path.engine.answer = lambda r: (r.start_stream(), r.end_stream(TOKEN + END))
    assert (await path.front.post(STREAM)).body == TOKEN + END

    received, tail = 0, b""
    while DONE not in tail:
        data = await reader.read(2**20)
        assert data
        received, tail = received + data.count(b"x"), (tail + data)[-40:]
    await flood.task
    assert 0 <= received - total * 64_000 < 12  # the head and the end have a few as well
    writer.close()
