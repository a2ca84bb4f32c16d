"""The short cut must change nothing: any bytes get the same replies as from Hypercorn alone."""

import asyncio
import functools
import logging
import re
import types
from unittest import mock

import h11

from proxy_core.exchange.admission import Admission
from proxy_core.exchange.exchanges import Exchanges
from proxy_core.http.messages import Head, Reply
from proxy_core.observe.observer import Observer
from proxy_core.relay.write_batch import WriteBatch
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.connection import ClientConnection
from proxy_core.server.http_server import listen
from proxy_core.server.hypercorn_bridge import Hypercorn
from proxy_core.server.operators import OperatorKeys, Operators
from proxy_core.server.routes import create_app
from proxy_core.server.short_cut import parse_plain, take_short_cut
from proxy_core.server.web_pages import WebPages


def request_heads(data):
    """h11 reads a plain head as we do, and takes a body of the same length."""
    end = re.search(rb"\n\r?\n", data)
    if not (end and (head := parse_plain(data[: end.end()], "", None))):
        return
    parser = h11.Connection(h11.SERVER)
    parser.receive_data(data[: end.end()])
    request = parser.next_event()
    path, _, query = request.target.partition(b"?")
    assert (request.method, request.http_version) == (b"POST", b"1.1")
    assert (path.decode(), query, list(request.headers)) == (head.path, head.query, head.headers)
    assert parser.they_are_waiting_for_100_continue == (b"expect" in head.by_name)
    assert parser.trailing_data[0] == b""
    if (size := int(head.by_name.get(b"content-length", 0))) < 2**16:
        if size:
            parser.receive_data(bytes(size))
            assert len(parser.next_event().data) == size
        assert isinstance(parser.next_event(), h11.EndOfMessage)
        closes = head.by_name.get(b"connection", b"").lower() == b"close"
        assert (parser.their_state is h11.MUST_CLOSE) == closes


def connections(data):
    """However the bytes are split, the same requests get the same statuses, and log no error."""
    size, stream = 1 + sum(data[:1]) * 8, data[1:]
    server = _server()
    with mock.patch.object(logging.Logger, "error") as log_error:
        ours, theirs = (
            server.loop.run_until_complete(server.play(stream, size, with_short_cut))
            for with_short_cut in (True, False)
        )
    log_error.assert_not_called()
    assert ours == theirs, (ours, theirs)


class _Transport(asyncio.Transport):
    def __init__(self, protocol):
        super().__init__({"peername": ("127.0.0.1", 1), "sockname": ("127.0.0.1", 2)})
        self.written, self._protocol, self._is_closing = b"", protocol, False

    def write(self, data):
        if not self._is_closing:
            self.written += data

    def is_closing(self):
        return self._is_closing

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            asyncio.get_running_loop().call_soon(self._protocol.connection_lost, None)


class _Server:
    """The real intake and app, before a handler that only notes what it is given."""

    def __init__(self):
        self.loop = asyncio.new_event_loop()
        self.loop.run_until_complete(self._start())

    async def _start(self):
        observer = Observer(int, False, None)
        self._exchanges = Exchanges(self._handle, Admission(100, 1000, 60), observer)
        keys = OperatorKeys(
            admin="a", admin_file=None, metrics="", guard_status=True, pass_secrets=()
        )
        proxy = types.SimpleNamespace(
            exchanges=self._exchanges,
            operators=Operators(keys),
            web_pages=WebPages("127.0.0.1", None, behind_front_door=False),
            models=lambda tenant: asyncio.sleep(0, []),
            endpoints=list,
            why_not_serving=str,
            health_headers=dict,
        )
        app = create_app(proxy)
        self._intake, self._hypercorn = app.extensions["intake"], Hypercorn(app)
        self._acceptor = Acceptor(listen("127.0.0.1", 0), None, None)
        self._acceptor.close()

    async def _handle(self, exchange, sink):
        self._seen.append((exchange.target, exchange.headers, bytes(exchange.body.data)))
        return Reply(Head(200, []), b"ok")

    async def play(self, stream, size, with_short_cut):
        async def serve(client):
            if not (with_short_cut and await take_short_cut(client, self._intake, self._acceptor)):
                await self._hypercorn.serve(client, self._acceptor)

        self._seen = []
        client = ClientConnection(serve, WriteBatch(), 60, lambda client: None)
        client.connection_made(transport := _Transport(client))
        for start in range(0, len(stream), size):
            if not transport.is_closing():
                client.data_received(stream[start : start + size])
                await self._until_quiet()
        statuses = re.findall(rb"HTTP/1\.1 (\d+) \r\n", transport.written)
        outcome = self._seen, statuses, transport.is_closing()
        transport.close()
        await self._until_quiet()
        assert (self._exchanges.unanswered, self._exchanges.admission.buffered) == (0, 0)
        assert len(asyncio.all_tasks()) == 1
        return outcome

    async def _until_quiet(self):
        while self.loop._ready:
            await asyncio.sleep(0)


_server = functools.cache(_Server)
