"""We write most of a reply's head ourselves, and it must be the one that Hypercorn would write."""

import h11
import pytest
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.protocol.events import Body, EndBody, Response
from hypercorn.protocol.h11 import H11Protocol

from proxy_core.server.http1 import QuickH11Protocol


async def reply(protocol_class, request, headers):
    written, config = [], Config()
    config.include_date_header = False

    async def send(event):
        written.append(event.data)

    protocol = protocol_class(None, config, WorkerContext(None), None, {}, False, None, None, send)
    protocol.connection.receive_data(request + b"host: x\r\n\r\n")
    protocol.connection.next_event()
    for event in (Response(1, headers, 200), Body(1, b"hello"), EndBody(1)):
        await protocol.stream_send(event)
    head, _, body = b"".join(written).partition(b"\r\n\r\n")
    status, *lines = head.split(b"\r\n")
    return status, sorted(lines), body, protocol.connection.our_state


@pytest.mark.parametrize(
    "asked",
    [b"GET / HTTP/1.1\r\n", b"GET / HTTP/1.0\r\n", b"GET / HTTP/1.1\r\nconnection: close\r\n"],
)
@pytest.mark.parametrize(
    "headers",
    [
        [],
        [(b"content-type", b"text/event-stream"), (b"x-empty", b""), (b"x-name", b"\xc3\xa9 b")],
        [(b"content-length", b"5"), (b"x-request-id", b"1")],
        [(b"Content-Length", b"5")],
        [(b"connection", b"close")],
    ],
)
async def test_the_reply_is_the_same_as_hypercorns(asked, headers):
    assert await reply(QuickH11Protocol, asked, headers) == await reply(H11Protocol, asked, headers)


@pytest.mark.parametrize(
    "header", [(b"x", b"a\r\ny: b"), (b"x", b"a\0"), (b"x: y", b"a"), (b"", b"a")]
)
async def test_a_malformed_header_is_not_written(header):
    with pytest.raises(h11.LocalProtocolError):
        await reply(QuickH11Protocol, b"GET / HTTP/1.1\r\n", [header])
