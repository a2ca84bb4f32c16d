import asyncio
import socket
import ssl

import httpx
import pytest
import trustme
import zmq

from lockstep_cli.local_cluster import free_port
from proxy_core.errors import StartupError
from proxy_core.relay import http_client
from proxy_core.server.http_server import listen
from tests.support.mock_engine import Flood, prefilled
from tests.support.replies import END, event
from tests.support.waiting import settled


@pytest.fixture
def authority(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.pem = str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(authority.pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    http_client.tls_client_context.cache_clear()
    return authority


@pytest.fixture(params=["HTTP/1.1", "HTTP/2"])
async def secure(request, rig, authority):
    """A client, a front door and an engine, with TLS on both sides."""
    server_side = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server_side.load_cert_chain(authority.pem)
    engine, prefiller = await rig.mock(ssl=server_side), await rig.mock(prefilled)
    pd = await rig.pd(
        *("--prefill", prefiller.address, "--decode", f"https://{engine.address}"),
        *("--ssl-certfile", authority.pem),
    )
    pd.url, pd.tls = f"https://{pd.address}", ssl.create_default_context()
    await pd.until_serving()
    options = {"verify": ssl.create_default_context(), "http2": request.param == "HTTP/2"}
    async with httpx.AsyncClient(base_url=pd.url, trust_env=False, timeout=30, **options) as client:
        assert (await client.get("/live")).http_version == request.param
        yield client, engine


async def open_stream(client, engine):
    sending = client.send(client.build_request("POST", "/v1/completions", json={}), stream=True)
    sending = asyncio.create_task(sending)
    request = await engine.next_request()
    request.start_stream()
    request.chunk(event(0))
    return await sending, request


async def test_events_arrive_as_they_are_made_and_a_cut_is_an_error_event(secure):
    for _ in range(2):
        response, request = await open_stream(*secure)
        pieces = response.aiter_raw()
        assert await anext(pieces) == event(0)
        request.chunk(event(1))
        assert await anext(pieces) == event(1)
        request.writer.transport.abort()
        assert b"".join([piece async for piece in pieces]).startswith(b'data: {"error"')


async def test_a_client_that_leaves_closes_the_leg(secure):
    _, request = await open_stream(*secure)
    await secure[0].aclose()
    await asyncio.wait_for(request.closed.wait(), 5)


async def test_a_slow_client_pauses_the_engine(secure):
    response, request = await open_stream(*secure)
    block, total = event("x" * 1000) * 64, 1000
    flood = Flood(request, block, total)
    assert await settled(lambda: flood.written) < total * 0.75
    assert await response.aread() == event(0) + block * total + END
    await flood.task


async def test_a_tls_terminator_is_not_bypassed_by_the_link(rig):
    pd, link = await rig.pd(), rig.peer(zmq.ROUTER, bind=f"127.0.0.1:{(port := free_port())}")
    offer = {
        "http_address": f"https://127.0.0.1:{free_port()}",
        "link": {"port": port, "version": 1},
    }
    await rig.peer(zmq.DEALER, pd.register).send(type="D", **offer)
    await pd.until_members({offer["http_address"]: "starting"})
    assert await settled(lambda: link.socket.get(zmq.EVENTS) & zmq.POLLIN) == 0


async def test_a_dp_proxy_with_https_is_reached_by_it(rig, authority):
    pd, rank = await rig.pd(), await rig.mock()
    dp = await rig.dp("--rank", rank.address, "--ssl-certfile", authority.pem, pd=pd)
    dp.url, dp.tls = f"https://{dp.address}", ssl.create_default_context()
    status = await pd.until_members({dp.url: "up"})
    assert status["members"][0]["transport"] == "http"


async def test_a_missing_certificate_stops_start_up(rig):
    pd = await rig.pd("--ssl-certfile", "nowhere.pem", start=False)
    with pytest.raises(StartupError, match=r"nowhere\.pem.*no such file"):
        await pd.start()
    pd.task = None


async def test_a_drain_waits_for_bytes_that_tls_has_passed_down(rig, authority, monkeypatch):
    def listen_with_small_buffers(host, port):
        listening = listen(host, port)
        listening.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listening

    monkeypatch.setattr("dp_proxy.service.listen", listen_with_small_buffers)
    engine = await rig.mock(lambda request: request.reply(b"x" * 50_000 + b"end"))
    node = await rig.dp("--rank", engine.address, "--ssl-certfile", authority.pem)
    node.url, node.tls = f"https://{node.address}", ssl.create_default_context()
    await node.until_serving()
    plain = socket.socket()
    plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    plain.connect(("127.0.0.1", node.port))
    with await asyncio.to_thread(
        node.tls.wrap_socket, plain, server_hostname="127.0.0.1"
    ) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\n{}")
        await engine.next_request()
        draining = asyncio.create_task(node.drain())
        assert not await settled(draining.done)
        received = b""
        while not received.endswith(b"end"):
            received += await asyncio.to_thread(client.recv, 65536)
        await draining
