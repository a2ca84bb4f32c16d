"""HTTP/1.1 clients that do as little as they can for each token."""

import asyncio
import re
import ssl
import time
from dataclasses import dataclass, field
from typing import cast

import httptools

from benchmarks.relay.requests import Request
from benchmarks.relay.requests import request_bytes as request_bytes
from benchmarks.relay.shapes import CHAT, TIMED, Shape

_STAMP = re.compile(rb'"text":"(\d{19})"')
# These bytes are in each event that has a token, and in no other event.
_TEXT, _CONTENT = b'"text":"', b'"delta":{"content"'


@dataclass
class Timings:
    """Samples of token latency, in milliseconds."""

    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)
    engine_to_client: list[float] = field(default_factory=list)

    def note(self, position: int, gap_ns: int, age_ns: int) -> None:
        if position == 0:
            self.first_token.append(gap_ns / 1e6)
            return
        self.engine_to_client.append(age_ns / 1e6)
        # Skip the gap before the second token, which lasts only until the engine's next step.
        if position > 1:
            self.between_tokens.append(gap_ns / 1e6)


class Client(asyncio.Protocol):
    """One keep-alive connection, which streams one request at a time and counts its tokens."""

    def __init__(self) -> None:
        self.tokens = 0
        self.started = asyncio.Event()
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[None] | None = None
        self._timings: Timings | None = None
        self._in_token = _TEXT
        self._last = self._unfinished = b""

    @staticmethod
    async def connect(port: int) -> "Client":
        return (await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", port))[1]

    async def stream(
        self, request: bytes, tokens: int, timings: Timings | None = None, shape: Shape = TIMED
    ) -> None:
        """Send the request and read the reply. Raises unless every token arrives."""
        self.tokens, self._timings = 0, timings
        self._in_token = _CONTENT if shape.path == CHAT else _TEXT
        self._done = asyncio.get_running_loop().create_future()
        self._previous = time.monotonic_ns()
        self._transport.write(request)
        await self._done
        if self.tokens != tokens:
            raise RuntimeError(f"{self.tokens} of {tokens} tokens, ending in {self._last!r}")

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.on_message_complete()

    def on_body(self, data: bytes) -> None:
        before, self._last = self.tokens, data
        # A read can end inside an event.
        data, _, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        self.tokens += data.count(self._in_token)
        if not before:
            self.started.set()
        if self._timings:
            now = time.monotonic_ns()
            for stamp in _STAMP.findall(data):
                self._timings.note(before, now - self._previous, now - int(stamp))
                self._previous, before = now, before + 1

    def on_message_complete(self) -> None:
        self.started.set()
        if self._done and not self._done.done():
            self._done.set_result(None)


class Fetcher(asyncio.Protocol):
    """One keep-alive connection, which sends one request at a time and keeps all of its reply."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._pieces: list[bytes] = []
        self._done = asyncio.Event()

    @staticmethod
    async def connect(port: int, tls: ssl.SSLContext | None) -> "Fetcher":
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(Fetcher, "127.0.0.1", port, ssl=tls))[1]

    async def fetch(self, request: Request) -> bytes:
        self._pieces.clear()
        self._done.clear()
        self._transport.write(request.http1)
        await self._done.wait()
        return b"".join(self._pieces)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._done.set()

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        self._done.set()
