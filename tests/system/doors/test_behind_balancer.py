"""What a front door behind a balancer does with its port and its connections."""

import asyncio
import socket

import httpx
import pytest
from h2.connection import H2Connection

from engine_sim.faults import Fault
from proxy_core.server.backlog import until_last_connection
from proxy_core.server.http_server import listen
from tests.support.cluster import start_cluster
from tests.support.replies import parse_response, right_text
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled, until

FORWARDED = {"X-Forwarded-For": "192.0.2.1"}
BODY = {"prompt": "a", "max_tokens": 3}
STREAM = BODY | {"stream": True}
RIGHT = [right_text("a", 3)]
GO_AWAY = bytes.fromhex("000008070000000000")
HEAD = f"POST {COMPLETIONS} HTTP/1.1\r\nhost: x\r\n".encode()
TEXT = b'{"prompt":"a","max_tokens":3}'
REQUESTS = {
    "short cut": HEAD + b"content-length: %d\r\n\r\n%b" % (len(TEXT), TEXT),
    "Hypercorn": HEAD
    + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(TEXT), TEXT),
}


async def start(rig, *flags, connector="nixl"):
    cluster = await start_cluster(rig, connector, *flags)
    assert (await cluster.pd.post(BODY, headers=FORWARDED)).texts == RIGHT
    return cluster


def is_closed(port):
    with socket.socket() as probe:
        probe.settimeout(0.01)
        try:
            probe.connect(("127.0.0.1", port))
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
    return False


async def stall_stream(cluster, send):
    """Return a task for a request that goes on once the engine's faults have been cleared."""
    faults = cluster.decoders[0].routes.faults
    faults.add(Fault("stuck"))
    task = asyncio.ensure_future(send)
    await cluster.pd.until_status(lambda status: status["in_flight"])
    return task, faults.clear


@pytest.mark.parametrize("way", REQUESTS)
async def test_an_idle_connection_is_served_once_more_after_the_port_has_closed(rig, way):
    cluster = await start(rig)
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.pd.port)
    stream, go_on = await stall_stream(cluster, cluster.pd.post(STREAM))
    draining = asyncio.create_task(cluster.pd.drain())
    await until(lambda: is_closed(cluster.pd.port))
    writer.write(REQUESTS[way])
    go_on()
    answer = parse_response(await reader.read())
    assert (answer.texts, answer.headers["connection"]) == (RIGHT, "close")
    assert (await stream).texts == RIGHT
    writer.close()
    assert await settled(draining.done, seconds=5)
    await cluster.pd.stop()


async def test_the_first_forwarded_request_may_come_during_the_drain(rig):
    cluster = await start_cluster(rig, "nixl")
    stream, go_on = await stall_stream(cluster, cluster.pd.post(STREAM))
    draining = asyncio.create_task(cluster.pd.drain())
    await cluster.pd.until_serving(False)
    assert (await cluster.pd.post(BODY)).status == 503
    forwarded = cluster.pd.posting(BODY, headers=FORWARDED)
    await until(lambda: is_closed(cluster.pd.port))
    go_on()
    assert (await forwarded).texts == (await stream).texts == RIGHT
    draining.cancel()
    await cluster.pd.stop()


async def test_a_door_serves_for_its_delay_while_it_says_that_it_is_unhealthy(rig):
    pd = (await start_cluster(rig, "nixl", "--drain-delay", 60)).pd
    draining = asyncio.create_task(pd.drain())
    assert not await settled(draining.done, seconds=5)
    assert (await pd.get("/health")).status == 503
    answer = await pd.post(BODY)
    assert (answer.texts, answer.headers["connection"]) == (RIGHT, "close")
    draining.cancel()


async def test_the_port_stays_open_for_a_decoder_s_callback(rig):
    cluster = await start(rig, connector="ascend-layerwise")
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.pd.port)
    writer.write(REQUESTS["short cut"][:-1])
    await cluster.pd.until_status(lambda status: status["buffered_bytes"])
    draining = asyncio.create_task(cluster.pd.drain())
    assert not await settled(draining.done)
    writer.write(b"}")
    assert parse_response(await reader.read()).texts == RIGHT
    writer.close()
    assert await settled(draining.done, seconds=5)
    await cluster.pd.stop()


async def test_an_http2_client_finishes_its_stream_and_then_dials_again(rig):
    cluster = await start(rig)
    options = {"http1": False, "http2": True, "trust_env": False, "timeout": 30}
    async with httpx.AsyncClient(base_url=cluster.pd.url, **options) as client:
        stream, go_on = await stall_stream(cluster, client.post(COMPLETIONS, json=STREAM))
        draining = asyncio.create_task(cluster.pd.drain())
        await until(lambda: is_closed(cluster.pd.port))
        go_on()
        assert (await stream).text.endswith("data: [DONE]\n\n")
        # A new connection is what a Service or a balancer takes to another door.
        with pytest.raises(httpx.ConnectError):
            await client.post(COMPLETIONS, json=BODY)
    assert cluster.decoded("requests") == 2
    draining.cancel()
    await cluster.pd.stop()


async def test_an_http2_connection_that_is_never_idle_is_sent_away_at_half_time(rig):
    cluster = await start(rig, "--drain-timeout", 20)
    reader, writer = await asyncio.open_connection("127.0.0.1", cluster.pd.port)
    connection = H2Connection()
    connection.initiate_connection()
    head = {":method": "POST", ":scheme": "http", ":authority": "x", ":path": COMPLETIONS}
    connection.send_headers(1, list(head.items()))
    connection.send_data(1, TEXT[:-1])
    writer.write(connection.data_to_send())
    await cluster.pd.until_status(lambda status: status["buffered_bytes"])
    draining = asyncio.create_task(cluster.pd.drain())
    told = asyncio.create_task(reader.readuntil(GO_AWAY))
    assert not await settled(told.done, seconds=5)
    assert await settled(told.done, seconds=6)
    connection.send_data(1, b"}", end_stream=True)
    writer.write(connection.data_to_send())
    await reader.readuntil(RIGHT[0].encode())
    writer.close()
    await draining
    await cluster.pd.stop()


async def test_the_backlog_is_emptied_and_takes_no_one_else():
    with listen("127.0.0.1", 0) as listener, socket.socket() as early, socket.socket() as late:
        early.connect(listener.getsockname())
        closable = asyncio.create_task(until_last_connection(listener))
        assert not await settled(closable.done)
        late.setblocking(False)
        late.connect_ex(listener.getsockname())
        with listener.accept()[0] as accepted:
            await asyncio.wait_for(closable, 10)
            early.send(b"x")
            assert accepted.recv(1) == b"x"


@pytest.mark.parametrize("named", [{"model": "simulated"}, {}], ids=["named", "unnamed"])
async def test_a_door_that_has_just_started_waits_for_its_members(rig, named):
    pd = await rig.pd("--connector", "none")
    assert (await pd.post(BODY | named)).status == 503
    posting = pd.posting(BODY | named, headers=FORWARDED)
    listing = asyncio.create_task(pd.get("/v1/models"))
    await pd.until_status(lambda status: status["in_flight"])
    await rig.sim("decode", connector="none", pd_proxy=pd.register)
    assert (await posting).texts == RIGHT
    assert [card["id"] for card in (await listing).json["data"]] == ["simulated"]


async def test_it_does_not_wait_for_long(rig, skipping_clock):
    pd = await rig.pd()
    assert (await pd.post(BODY, headers=FORWARDED)).status == 503
