"""A tenant that retries at once. It is written to take far less CPU than the proxy needs for it."""

import asyncio
import contextlib
import time
from typing import cast

import httptools
import msgspec

from benchmarks.tenants.crowd import mix
from benchmarks.tenants.crowd.tries import Outcome, Try, headers
from lockstep_cli.local_cluster import LOOPBACK


class Storm:
    """Sends one request over and over, and keeps the replies that are not a 429."""

    def __init__(self, port: int) -> None:
        self.replies: list[tuple[Try, list[bytes]]] = []
        self.refusals = 0
        self._port, self._sent = port, 0
        self._ask = mix.ask(mix.STORM, 0)
        body = msgspec.json.encode(self._ask.body)
        fields = headers(Try("{0}", mix.STORM, 0, "", 0))
        fields |= {"host": LOOPBACK, "content-length": str(len(body))}
        lines = (f"POST {self._ask.path} HTTP/1.1", *(": ".join(one) for one in fields.items()))
        self._head, self._body = "\r\n".join(lines) + "\r\n\r\n", body

    async def keep_asking(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(OSError):
                transport, connection = await loop.create_connection(
                    lambda: _Connection(self), LOOPBACK, self._port
                )
                with contextlib.closing(transport):
                    await connection.lost.wait()

    def send(self, transport: asyncio.Transport) -> Try:
        self._sent += 1
        one = Try(f"{mix.STORM}-{self._sent}", mix.STORM, 0, self._ask.kind, time.time())
        transport.write(self._head.format(one.id).encode() + self._body)
        return one

    def note(self, one: Try, status: int, pieces: list[bytes]) -> None:
        if status == 429:
            self.refusals += 1
            return
        one.status, one.ended = status, time.time()
        one.outcome = Outcome.WHOLE if status == 200 else Outcome.REFUSED
        self.replies.append((one, pieces))


class _Connection(asyncio.Protocol):
    def __init__(self, storm: Storm) -> None:
        self.lost = asyncio.Event()
        self._storm = storm
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._send()

    def connection_lost(self, error: Exception | None) -> None:
        self.lost.set()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._pieces.append(body)

    def on_message_complete(self) -> None:
        self._storm.note(self._try, self._parser.get_status_code(), self._pieces)
        if self._parser.should_keep_alive():
            self._send()
        else:
            self._transport.close()

    def _send(self) -> None:
        self._pieces = list[bytes]()
        self._try = self._storm.send(self._transport)
