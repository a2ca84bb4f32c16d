"""With 256 descriptors, one tenant's requests and connections keep no other tenant out."""

import asyncio
import json

import pytest

from tests.support.mock_engine import decoded
from tests.support.replies import END, event
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until
from tests.system.limits.test_descriptors import names_us
from tests.system.tenants.parts import HIGH, LOW, key, tenants


@pytest.fixture
def start(real, tmp_path):
    async def start(**settings):
        path = tmp_path / "lockstep.yaml"
        path.write_text(json.dumps(tenants(**settings) | {"max-per-rank": 1000}))
        return await real("pd", "--config", path, descriptors=256)

    return start


def begin_stream(request):
    request.start_stream()
    request.chunk(event(0))


@pytest.mark.parametrize(("hog", "stream"), [(LOW, False), (LOW, True), (HIGH, False)])
async def test_open_requests_give_way_and_streams_leave_headroom(start, hog, stream):
    pd = await start(chat=HIGH, hog=hog)
    engine = pd.decoder
    engine.answer = begin_stream if stream else None
    body = {"prompt": "hi", "stream": stream}
    hogs = [pd.posting(body, headers=key("hog")) for _ in range(150)]

    def taken():
        return [request for request in engine.requests if not request.closed.is_set()]

    await until(lambda: len(taken()) + sum(one.done() for one in hogs) == 150, 30)
    running = taken()
    assert len(running) >= 40
    engine.answer = decoded
    chats = await asyncio.gather(*(pd.post(headers=key("chat")) for _ in range(10)))
    assert {answer.status for answer in chats} == {200}
    for request in running:
        request.end_stream(END) if stream else decoded(request)
    for answer in await asyncio.gather(*hogs):
        assert names_us(answer) or answer.status == 200
        assert answer.status == 429 or not stream or answer.body == event(0) + END


@pytest.mark.parametrize("asks", [True, False], ids=["idle", "silent"])
async def test_unused_connections_make_way_and_a_higher_priority_keeps_its_own(start, asks):
    pd = await start(chat=HIGH, hog=LOW)

    async def connect(tenant, asks):
        reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
        if asks:
            writer.write(request_of(tenant))
            await reader.readuntil(b"]}")
        return reader, writer

    def request_of(tenant):
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {tenant}\r\n"
        return f'{head}content-length: 15\r\n\r\n{{"prompt":"hi"}}'.encode()

    reader, kept = await connect("chat", True)
    unused = [await connect("hog", asks) for _ in range(300)]
    chats = await asyncio.gather(*(pd.post(headers=key("chat")) for _ in range(20)))
    assert {answer.status for answer in chats} == {200}
    kept.write(request_of("chat"))
    assert b" 200 " in await reader.readline()
    for _, writer in [*unused, (reader, kept)]:
        writer.close()
