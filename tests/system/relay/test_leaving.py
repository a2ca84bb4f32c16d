import asyncio

import pytest

from tests.support.replies import event
from tests.support.waiting import settled


@pytest.mark.parametrize("after", [b"", b"\r\n"], ids=["exact", "stray bytes"])
@pytest.mark.parametrize("phase", ["no reply yet", "head only", "streaming"])
async def test_a_client_that_leaves_closes_the_leg(path, rig, phase, after):
    reader, writer = await path.front.connect(after=after)
    request = await path.engine.next_request()
    if phase != "no reply yet":
        request.start_stream()
    if phase == "streaming":
        request.chunk(event(1))
        await reader.readuntil(event(1))
    assert (await path.front.status())["in_flight"] == 1
    writer.close()
    await asyncio.wait_for(request.closed.wait(), 5)
    await rig.books_at_zero()


async def test_a_client_that_leaves_while_its_engine_is_paused(path, rig):
    _, writer = await path.front.connect()
    request = await path.engine.next_request()
    request.start_stream()
    request.chunk(event("x" * 1000) * 50_000)
    assert await settled(request.writer.transport.get_write_buffer_size) > 0
    writer.transport.abort()
    await asyncio.wait_for(request.closed.wait(), 5)
    await rig.books_at_zero()


async def test_a_client_that_leaves_during_its_upload_costs_no_engine_anything(path):
    _, writer = await asyncio.open_connection("127.0.0.1", path.front.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99\r\n\r\n{}")
    writer.close()
    assert await settled(lambda: len(path.engine.requests)) == 0


async def test_stopping_the_proxy_tells_its_clients_why(path):
    waiting = path.front.posting()
    await path.engine.next_request()
    reader, writer = await path.front.connect()
    request = await path.engine.next_request()
    request.start_stream()
    request.chunk(event(1))
    await reader.readuntil(event(1))
    await path.front.stop()
    assert ((await waiting).status, (await waiting).error) == (503, "the proxy is shutting down")
    rest = await reader.read()
    assert b"the proxy is shutting down" in rest
    assert rest.endswith(b"\r\n0\r\n\r\n")
    await request.closed.wait()
    writer.close()


@pytest.mark.parametrize("asks", [True, False], ids=["after a reply", "without a request"])
async def test_a_connection_that_its_client_has_closed_is_let_go_at_once(rig, asks):
    pd = await rig.pd()
    reader, writer = await asyncio.open_connection("127.0.0.1", pd.port)
    if asks:
        writer.write(b"GET /live HTTP/1.1\r\nhost: x\r\n\r\n")
        await reader.readuntil(b"}\n")
    writer.write_eof()
    assert await asyncio.wait_for(reader.read(), 5) == b""
    writer.close()
