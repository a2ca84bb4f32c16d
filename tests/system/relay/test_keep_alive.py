import asyncio

from tests.support.mock_engine import decoded
from tests.support.waiting import settled

LIVE = b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n"


async def test_a_connection_is_closed_when_it_is_idle_but_not_while_it_waits(rig, skipping_clock):
    engine = await rig.mock()
    proxy = await rig.dp("--rank", engine.address, "--probe-interval", 10)
    await proxy.until_serving()
    reader, writer = await proxy.connect()
    request = await engine.next_request()
    idle_reader, idle_writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    idle_writer.write(LIVE)
    assert (await asyncio.wait_for(idle_reader.read(), 80)).startswith(b"HTTP/1.1 200")
    assert not await settled(request.closed.is_set)
    decoded(request)
    assert (await asyncio.wait_for(reader.read(), 80)).startswith(b"HTTP/1.1 200")
    writer.close()
    idle_writer.close()


async def test_pipelined_requests_are_all_answered_before_the_close(rig):
    reader, writer = await asyncio.open_connection("127.0.0.1", (await rig.pd()).port)
    writer.write(LIVE * 3 + b"GET /nothing HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n")
    replies = (await asyncio.wait_for(reader.read(), 10)).split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"200", b"200", b"200", b"404"]
    writer.close()
