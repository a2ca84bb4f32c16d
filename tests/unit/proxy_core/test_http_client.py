import asyncio
import socket

import pytest

from proxy_core.errors import ProxyError
from proxy_core.http.messages import Call
from proxy_core.relay import http_client
from proxy_core.relay.http_client import HttpClient
from registry.address import Address
from tests.support.mock_engine import decoded


@pytest.fixture
async def client():
    client = HttpClient()
    yield client
    client.close()


async def call(client, address):
    with await client.open(Address.parse(address), Call(b"/", [], [b"{}"]), "the engine") as leg:
        return await leg.reply()


async def test_a_connection_is_reused_then_dropped_before_vllm_would(rig):
    assert http_client.IDLE_LIMIT < 5
    engine, client = await rig.mock(decoded), HttpClient(idle_limit=0.5)
    for _ in range(3):
        await call(client, engine.address)
    assert {request.connection for request in engine.requests} == {1}
    await engine.requests[-1].closed.wait()


async def test_a_connection_that_the_engine_closed_is_not_used(rig, client):
    engine = await rig.mock(decoded)
    await call(client, engine.address)
    engine.requests[0].writer.write_eof()
    await engine.requests[0].closed.wait()
    assert (await call(client, engine.address)).head.status == 200


@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok",
        b"HTTP/1.0 200 OK\r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;x=y\r\nok\r\n0\r\na: b\r\n\r\n",
        b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nokHTTP/1.1 500 X\r\n\r\nmore",
    ],
)
async def test_the_framings_of_http(rig, client, raw):
    engine = await rig.mock(lambda request: (request.writer.write(raw), request.cut()))
    reply = await call(client, engine.address)
    assert (reply.head.status, reply.head.headers, reply.body) == (200, [], b"ok")


async def test_a_connect_that_hangs_is_a_504(client, skipping_clock):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full:
        address = Address(*full.getsockname())
        attempts = [client.open(address, Call(b"/", [], []), "the engine") for _ in range(4)]
        results = await asyncio.gather(*attempts, return_exceptions=True)
    errors = [result for result in results if isinstance(result, ProxyError)]
    assert errors[0].status == 504
    assert "did not accept a connection" in str(errors[0])
