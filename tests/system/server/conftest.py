"""Both ways into a proxy: the short cut, and Hypercorn with Quart."""

import asyncio
import ssl

import h11
import pytest
import quart

from tests.support.mock_engine import decoded
from tests.support.replies import Answer
from tests.support.rig import COMPLETIONS
from tests.system.relay.test_tls_and_http2 import authority  # noqa: F401

BODY = b'{"prompt":"hi"}'
HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"


class Connection:
    """Sends any bytes, and has h11 judge the replies."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write
        self.continues = 0
        self._unread = b""

    async def answer(self):
        parser, body = h11.Connection(h11.CLIENT), bytearray()
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "x")]))
        parser.receive_data(self._unread or await self._read())
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await self._read())
            elif isinstance(event, h11.Data):
                body += event.data
            elif isinstance(event, h11.Response):
                head = event
            else:
                self.continues += 1
        self._unread = parser.trailing_data[0]
        headers = {name.decode(): value.decode() for name, value in head.headers}
        assert len(headers) == len(head.headers)
        return Answer(head.status_code, headers, bytes(body))

    async def ask(self, request):
        self.send(request)
        return await self.answer()

    async def is_closed(self, seconds=10):
        """Whether the proxy closes the connection, and says nothing more."""
        try:
            return not (self._unread or await self._read(seconds))
        except ConnectionError:
            return True

    async def _read(self, seconds=10):
        return await asyncio.wait_for(self.reader.read(2**20), seconds)


class Way:
    """Starts a proxy, and writes requests that reach its intake in one way."""

    def __init__(self, rig, kind, is_short_cut, certificate):
        self.is_short_cut = is_short_cut
        self.through_quart = 0  # requests to the API routes
        # Only the exact path of a route takes the short cut.
        self.path = COMPLETIONS if is_short_cut else f"{COMPLETIONS}/"
        self.connections = []
        self._rig, self._kind, self._certificate = rig, kind, certificate

    async def start(self, *flags, answer=decoded):
        self.engine = await self._rig.mock(answer)
        if self._certificate:
            flags += ("--ssl-certfile", self._certificate)
        if self._kind == "pd":
            flags += ("--connector", "none", "--decode", self.engine.address, "--max-attempts", 1)
            self.proxy = await self._rig.pd(*flags)
        else:
            self.proxy = await self._rig.dp("--rank", self.engine.address, *flags)
        if self._certificate:
            self.proxy.url = f"https://{self.proxy.address}"
            self.proxy.tls = ssl.create_default_context()
        await self.proxy.until_serving()
        return await self.connect()

    async def connect(self):
        tls = self.proxy.tls if self._certificate else None
        streams = await asyncio.open_connection("127.0.0.1", self.proxy.port, ssl=tls)
        self.connections.append(Connection(*streams))
        return self.connections[-1]

    def head(self, *lines):
        return "\r\n".join([f"POST {self.path} HTTP/1.1", "host: x", *lines, "", ""]).encode()

    def request(self, body=BODY, *lines):
        return self.head(f"content-length: {len(body)}", *lines) + body

    async def count(self, app):
        self.through_quart += quart.request.path.startswith(COMPLETIONS)


@pytest.fixture(
    params=[
        f"{kind},{name}{tls}"
        for kind, tls in [("pd", ""), ("dp", ",tls")]
        for name in ("short cut", "quart")
    ]
)
async def way(request, rig, authority):  # noqa: F811
    kind, name, *tls = request.param.split(",")
    way = Way(rig, kind, name == "short cut", authority.pem if tls else None)
    with quart.request_started.connected_to(way.count):
        yield way
    for connection in way.connections:
        connection.writer.transport.abort()
