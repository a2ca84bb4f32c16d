"""The engine's side of an HTTP connection, which writes a reply step by step."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import cast

import httptools

from benchmarks.relay import shapes
from benchmarks.relay.events import Steps, new_id

_HEAD = b"HTTP/1.1 %b\r\ndate: Fri, 25 Dec 2026 04:31:49 GMT\r\nserver: uvicorn\r\n%b\r\n"
STREAM_HEAD = _HEAD % (
    b"200 OK",
    b"content-type: text/event-stream; charset=utf-8\r\nvary: Origin\r\n"
    b"transfer-encoding: chunked\r\n",
)

# What each open request has yet to write, step by step.
running: dict["Connection", Iterator[bytes]] = {}
_tokens_by_port = Counter[int]()


def whole(body: bytes, kind: bytes = b"application/json", status: bytes = b"200 OK") -> bytes:
    headers = b"content-length: %d\r\ncontent-type: %b\r\nvary: Origin\r\n" % (len(body), kind)
    return _HEAD % (status, headers) + body


def chunked(steps: Steps) -> Iterator[bytes]:
    for step in steps:
        data = b"".join([b"%x\r\n%b\r\n" % (len(event), event) for event in step])
        is_last = bool(step) and step[-1].startswith(shapes.LAST_EVENTS)
        yield data + b"0\r\n\r\n" if is_last else data


NOT_FOUND = whole(b'{"detail":"Not Found"}', status=b"404 Not Found")


class Connection(asyncio.Protocol):
    """One connection to one of the engine's ports. Each family of engine has a subclass."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._port = transport.get_extra_info("sockname")[1]
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        running.pop(self, None)

    def on_message_begin(self) -> None:
        self._url, self._request_id, self._pieces = b"", new_id(), list[bytes]()

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"x-request-id":
            self._request_id = value

    def on_body(self, data: bytes) -> None:
        self._pieces.append(data)

    def on_message_complete(self) -> None:
        running.pop(self, None)
        path, body, self._pieces = self._url.decode(), b"".join(self._pieces), []
        if path in (shapes.COMPLETIONS, shapes.CHAT, shapes.MESSAGES, shapes.RESPONSES):
            self._generate(path, body)
        else:
            self._transport.write(self._other_route(path, body))

    def step(self) -> None:
        data = next(running[self], None)
        if data is None or self._transport.is_closing():
            del running[self]
        else:
            _tokens_by_port[self._port] += 1
            self._transport.write(data)

    def _load(self) -> tuple[int, int]:
        """Return this port's open requests, and the tokens that it has made."""
        return sum(other._port == self._port for other in running), _tokens_by_port[self._port]

    def _generate(self, path: str, body: bytes) -> None:
        raise NotImplementedError

    def _other_route(self, path: str, body: bytes) -> bytes:
        raise NotImplementedError
