"""A stream's events are written past Hypercorn, and must still obey HTTP/2's rules."""

import asyncio
from collections import defaultdict

import h2.connection
import h2.errors
import h2.events
import h2.settings
import pytest

from tests.support.replies import END, event
from tests.support.rig import COMPLETIONS
from tests.support.waiting import settled


class Client:
    """h2 raises if the proxy oversteps a window, or writes to a stream that has ended."""

    def __init__(self, reader, writer, window):
        self.reader, self.writer = reader, writer
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: window})
        self.bodies, self.ended = defaultdict(bytes), set()

    def post(self, stream, path=COMPLETIONS):
        pseudo = {"method": "POST", "path": path, "scheme": "http", "authority": "x"}
        self.h2.send_headers(stream, [(f":{name}", value) for name, value in pseudo.items()])
        self.h2.send_data(stream, b"{}", end_stream=True)
        self.flush()

    def flush(self):
        self.writer.write(self.h2.data_to_send())

    async def read_until(self, condition):
        while not condition():
            data = await asyncio.wait_for(self.reader.read(65536), 10)
            assert data, "the connection was closed"
            for one in self.h2.receive_data(data):
                if isinstance(one, h2.events.DataReceived):
                    self.bodies[one.stream_id] += one.data
                    self.h2.acknowledge_received_data(len(one.data), one.stream_id)
                elif isinstance(one, h2.events.StreamEnded):
                    self.ended.add(one.stream_id)
            self.flush()


@pytest.fixture
async def connect(rig):
    engine, clients = await rig.mock(), []
    pd = await rig.pd("--connector", "none", "--decode", engine.address, "--probe-interval", 20)
    await pd.until_serving()

    async def connect(window=65535):
        clients.append(Client(*await asyncio.open_connection("127.0.0.1", pd.port), window))
        return clients[-1], engine

    yield connect
    for client in clients:
        client.writer.close()


@pytest.mark.parametrize("window", [300, 65535, 2**20])
async def test_streams_that_share_a_connection_keep_their_order_and_their_windows(connect, window):
    client, engine = await connect(window)
    requests, sent = {}, defaultdict(bytes)
    for stream in (1, 3, 5):
        client.post(stream)
        requests[stream] = await engine.next_request()
        requests[stream].start_stream()
    for number in range(150):
        for stream, request in requests.items():
            token = event(f"{stream} {number} ".ljust(20_000 if number % 50 == 9 else 200))
            request.chunk(token)
            sent[stream] += token
        if number % 3:
            await client.read_until(lambda: client.bodies == sent)
    for request in requests.values():
        request.end_stream(END)
    await client.read_until(lambda: len(client.ended) == 3)
    assert client.bodies == {stream: body + END for stream, body in sent.items()}


async def test_a_reset_ends_one_stream_and_the_last_leaves_the_connection_idle(
    connect, skipping_clock
):
    client, engine = await connect()
    requests = {}
    for stream in (1, 3):
        client.post(stream)
        requests[stream] = await engine.next_request()
        requests[stream].start_stream()
        requests[stream].chunk(event(0))
    await client.read_until(lambda: len(client.bodies) == 2)
    for stream, other in [(1, requests[3]), (3, None)]:
        client.h2.reset_stream(stream)
        client.flush()
        await asyncio.wait_for(requests[stream].closed.wait(), 5)
        assert not (other and await settled(other.closed.is_set))
    assert await asyncio.wait_for(client.reader.read(), 80) == b""


async def test_a_path_that_is_not_ascii_ends_its_own_stream_alone(connect):
    client, engine = await connect()
    client.post(1)
    request = await engine.next_request()
    request.start_stream()
    client.post(3, "/café")
    await client.read_until(lambda: 3 in client.ended)
    assert b"Not Found" in client.bodies[3]
    request.end_stream(event(0) + END)
    await client.read_until(lambda: 1 in client.ended)
    assert client.bodies[1] == event(0) + END


async def test_many_cancelled_requests_leave_the_other_streams_open(connect):
    client, engine = await connect(2**24)
    client.h2.increment_flow_control_window(2**24)
    client.post(1)
    request = await engine.next_request()
    request.start_stream()
    engine.answer = lambda request: (request.start_stream(), request.chunk(event(0)))
    # Hypercorn can keep 1,000 streams at most. Large bursts would have the proxy shed load.
    for first in range(3, 2203, 8):
        for stream in (streams := range(first, first + 8, 2)):
            client.post(stream)
        await client.read_until(lambda streams=streams: client.bodies.keys() >= set(streams))
        for stream in streams:
            client.h2.reset_stream(stream)
    request.end_stream(event(0) + END)
    client.flush()
    await client.read_until(lambda: 1 in client.ended)
    assert client.bodies[1] == event(0) + END


async def test_a_flood_of_resets_ends_the_connection(connect, skipping_clock):
    client, _ = await connect()
    pseudo = [(":method", "GET"), (":path", "/live"), (":scheme", "http"), (":authority", "x")]
    for stream in range(1, 1400, 2):
        client.h2.send_headers(stream, pseudo, end_stream=True)
        client.h2.reset_stream(stream)
    client.flush()
    *_, last = client.h2.receive_data(await asyncio.wait_for(client.reader.read(), 10))
    assert last.error_code == h2.errors.ErrorCodes.ENHANCE_YOUR_CALM
