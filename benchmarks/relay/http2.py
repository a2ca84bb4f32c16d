"""An HTTP/2 client, whose one connection carries all the requests."""

import asyncio
import ssl
from dataclasses import dataclass, field
from typing import cast

import h2.connection
import h2.events
import h2.settings

from benchmarks.relay.requests import HEADERS, Request

_WINDOW = 2**24


@dataclass
class _Stream:
    unsent: memoryview
    pieces: list[bytes] = field(default_factory=list)
    done: asyncio.Event = field(default_factory=asyncio.Event)


class Http2Fetcher(asyncio.Protocol):
    """It has the methods of `Fetcher`, but takes several requests at a time."""

    def __init__(self) -> None:
        self._h2 = h2.connection.H2Connection()
        self._streams: dict[int, _Stream] = {}

    @staticmethod
    async def connect(port: int, tls: ssl.SSLContext) -> "Http2Fetcher":
        loop = asyncio.get_running_loop()
        tls.set_alpn_protocols(["h2"])
        try:
            return (await loop.create_connection(Http2Fetcher, "127.0.0.1", port, ssl=tls))[1]
        finally:
            tls.set_alpn_protocols(["http/1.1"])  # for the context's other users

    async def fetch(self, request: Request) -> bytes:
        number = self._h2.get_next_available_stream_id()
        stream = self._streams[number] = _Stream(memoryview(request.body))
        head = {":method": "POST", ":scheme": "https", ":authority": "127.0.0.1"}
        head |= {":path": request.path, **HEADERS, "content-length": str(len(request.body))}
        self._h2.send_headers(number, list(head.items()))
        self._send()
        await stream.done.wait()
        return b"".join(self._streams.pop(number).pieces)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._h2.initiate_connection()
        self._h2.update_settings({h2.settings.SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW})
        self._h2.increment_flow_control_window(_WINDOW)
        self._send()

    def data_received(self, data: bytes) -> None:
        for event in self._h2.receive_data(data):
            if isinstance(event, h2.events.DataReceived):
                self._streams[event.stream_id].pieces.append(event.data)
                self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded | h2.events.StreamReset):
                self._streams[event.stream_id].done.set()
        self._send()

    def connection_lost(self, exc: Exception | None) -> None:
        for stream in self._streams.values():
            stream.done.set()

    def _send(self) -> None:
        """Send as much of the bodies as the server's windows allow."""
        for number, stream in self._streams.items():
            while stream.unsent and (window := self._h2.local_flow_control_window(number)):
                size = min(window, self._h2.max_outbound_frame_size)
                piece, stream.unsent = stream.unsent[:size], stream.unsent[size:]
                self._h2.send_data(number, bytes(piece), end_stream=not stream.unsent)
        self._transport.write(self._h2.data_to_send())
