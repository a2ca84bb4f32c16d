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


@pytest.mark.parametrize(("hog", "stream"), [(LOW, False), (LOW, True), (HIGH, False)])
async def test_open_requests_give_way_and_streams_leave_headroom(start, hog, stream):
    pd, running = await start(chat=HIGH, hog=hog), []

    def begin(request):
        if request.json["prompt"] != "hog":
            return decoded(request)
        if stream:
            request.start_stream()
            request.chunk(event(0))
        return running.append(request)

    def end_all():
        while running:
            if not (request := running.pop()).writer.is_closing():
                request.end_stream(END) if stream else decoded(request)
        return all(one.done() for one in hogs)

    pd.decoder.answer = begin
    hogs = [pd.posting({"prompt": "hog", "stream": stream}, headers=key("hog")) for _ in range(150)]
    await until(lambda: len(running) >= 30 and sum(one.done() for one in hogs) >= 90, 30)
    chats = await asyncio.gather(*(pd.post(headers=key("chat")) for _ in range(10)))
    assert {answer.status for answer in chats} == {200}
    await until(end_all)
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
