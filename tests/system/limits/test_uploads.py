"""What no route reads is dropped, and floods of streams, frames and headers are refused."""

import asyncio
import contextlib

import h2.connection
import h2.events
import h2.settings
import pytest

from tests.support.mock_engine import decoded
from tests.support.rig import COMPLETIONS

MIB = 2**20
UNREAD = [
    ("GET", "/live"),
    ("POST", "/nowhere"),
    ("POST", COMPLETIONS),  # with no key
    ("POST", "/reset_prefix_cache"),
]


class Http2:
    """A client that never lets the proxy send a byte of any reply's body."""

    async def open(self, proxy):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        self.h2 = h2.connection.H2Connection()
        self.h2.initiate_connection()
        self.h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: 0})
        return self

    def ask(self, method, path):
        stream = self.h2.get_next_available_stream_id()
        pseudo = {"method": method, "path": path, "scheme": "http", "authority": "x"}
        self.h2.send_headers(stream, [(f":{name}", value) for name, value in pseudo.items()])
        return stream

    async def exchange(self):
        self.writer.write(self.h2.data_to_send())
        data = await asyncio.wait_for(self.reader.read(65536), 10)
        assert data, "the connection was closed"
        return self.h2.receive_data(data)

    async def until(self, kind):
        while not any(isinstance(event, kind) for event in await self.exchange()):
            pass

    async def upload(self, stream, size):
        while size > 0:
            if room := min(self.h2.local_flow_control_window(stream), 16384):
                self.h2.send_data(stream, bytes(room))
                size -= room
            else:
                await self.exchange()


@pytest.mark.parametrize("kind", ["pd", "dp"])
async def test_http2_uploads_behind_a_shut_window_are_dropped(real, kind):
    proxy = await real(kind, "--api-key", "key", spare_memory=16 * MIB)
    client = await Http2().open(proxy)
    await client.upload(client.ask("GET", "/live"), 20 * MIB)
    for stream in [client.ask(*UNREAD[number % 4]) for number in range(90)]:
        await client.upload(stream, MIB // 4)
    assert (await proxy.get("/live")).status == 200
    client.writer.close()


async def test_http1_uploads_and_pipelines_behind_unread_replies_are_not_kept(real):
    proxy = await real("pd", "--api-key", "key", spare_memory=16 * MIB)
    page = b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"
    heads = [
        f"{method} {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {2**40}\r\n\r\n".encode()
        for method, path in UNREAD
    ]

    async def push(start, block):
        _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
        writer.write(start)
        # The proxy may take it all, close the connection, or stop reading.
        with contextlib.suppress(OSError, RuntimeError, TimeoutError):
            for _ in range(32):
                writer.write(block)
                await asyncio.wait_for(writer.drain(), 1)
        return writer

    pushes = [push(head, bytes(MIB)) for head in heads]
    writers = await asyncio.gather(*pushes, push(b"", page * (MIB // len(page))))
    assert (await proxy.get("/live")).status == 200
    for writer in writers:
        writer.transport.abort()


async def test_priorities_for_streams_that_never_open_are_ignored(rig):
    client = await Http2().open(await rig.pd())
    for stream in range(1001, 6001, 2):
        client.h2.prioritize(stream, weight=1)
    client.ask("GET", "/live")
    await client.until(h2.events.ResponseReceived)
    client.writer.close()


async def test_streams_that_are_reset_at_once_do_not_pile_up(rig):
    pd = await rig.pd()
    client = await Http2().open(pd)
    for _ in range(1200):
        client.h2.reset_stream(client.ask("GET", "/live"))
    client.ask("GET", "/live")
    await client.until((h2.events.ResponseReceived, h2.events.ConnectionTerminated))
    assert (await pd.get("/live")).status == 200
    client.writer.close()


async def test_too_many_headers_get_431(path):
    answer = await path.front.post(headers={f"x-{number}": "1" for number in range(300)})
    assert answer.status == 431
    assert "headers" in answer.error


async def test_only_a_dp_proxy_takes_a_front_doors_headers(path):
    path.engine.answer = decoded
    headers = {"X-Request-Id": "mine", "X-Lockstep-Request-Id": "theirs"}
    answer = await path.front.post(headers=headers)
    is_front_door = (await path.front.status())["proxy"] == "pd"
    assert answer.headers["x-request-id"] == ("mine" if is_front_door else "theirs")


@pytest.mark.parametrize("method", ["GET", "HEAD", "OPTIONS"])
async def test_health_is_the_same_by_any_method(path, method):
    assert (await path.front.ask(method, "/health")).status == 200
    path.engine.health = 500
    await path.front.until_serving(False)
    assert (await path.front.ask(method, "/health")).status == 503
