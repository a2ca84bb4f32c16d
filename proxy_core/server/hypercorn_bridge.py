"""Everything that reaches into Hypercorn. We use classes that it does not make public, to:

1. Lend it a connection. `hypercorn.serve` wants the listening socket, but we must do the accepting
   (see acceptor.py), and must get an HTTP/1 connection back for the short cut after each request.
2. Correct its faults. In HTTP/2, one client could otherwise take our memory or our time.
3. Write a stream's events past it while the client keeps up. Through Quart and Hypercorn, a token
   costs several times as much.
"""

import asyncio
import functools
import logging
import string
import struct
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast
from urllib.parse import quote

import h11
from h2.connection import ConnectionState as H2State
from h2.errors import ErrorCodes
from h2.events import DataReceived, PriorityUpdated, RequestReceived, StreamReset
from h2.events import Event as H2Event
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.asyncio.task_group import TaskGroup
from hypercorn.asyncio.worker_context import WorkerContext
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h2 import BUFFER_HIGH_WATER, H2Protocol
from hypercorn.protocol.h11 import H2CProtocolRequiredError, H2ProtocolAssumedError, H11Protocol
from hypercorn.protocol.http_stream import ASGIHTTPState, HTTPStream
from hypercorn.protocol.ws_stream import WSStream
from hypercorn.typing import ASGIFramework, ConnectionState

from proxy_core.exchange.pacing import Pace
from proxy_core.http.events import framed
from proxy_core.server.acceptor import Acceptor
from proxy_core.server.connection import ClientConnection
from registry import clock

log = logging.getLogger(__name__)

_KEY = "lockstep.wire"
_BYTES_AT_ONCE = 2**16
# We parse HTTP/2 in small pieces, because even a nine-byte frame takes tens of microseconds.
_H2_BYTES_AT_ONCE = 4096
_H2_EVENTS_PER_TURN = 64
# A client may have 100 streams open, but each that it resets makes room for another. So it may
# reset only so many that have had no answer yet, at once and in each second.
_MOST_EARLY_RESETS = 500
# We read this slowly while most of a connection's uploads are those of a storm that we refuse.
_DISCARDED_PER_SECOND = 2**21
# The length (its upper byte is 0), the type, the flags and the stream. Type 0 is DATA.
_H2_FRAME_HEAD = struct.Struct(">xHxxI")
_H2_SAFE_FRAME = 2**14
# A GOAWAY frame without an error, which promises to serve every stream that is on its way.
_H2_GO_AWAY_SOON = struct.pack(">xHBxIII", 8, 7, 0, 2**31 - 1, 0)


class Wire(NamedTuple):
    """What lies below a request that Hypercorn serves."""

    client: ClientConnection
    acceptor: Acceptor
    # Writes more of a reply whose head has been sent, or returns False if it would have to wait.
    write_now: Callable[[bytes], bool]

    @staticmethod
    def of(scope: Any) -> "Wire":
        return cast(Wire, scope["state"][_KEY])


class Hypercorn:
    """Serves an ASGI app on the connections that it is lent."""

    def __init__(self, app: ASGIFramework) -> None:
        config = Config()
        # By default Hypercorn cuts an HTTP/2 connection after 1,000 requests, even in mid-stream.
        config.keep_alive_max_requests = sys.maxsize
        config.include_server_header = False
        config.errorlog = log
        self._context = WorkerContext(max_requests=None)
        self._shared = ASGIWrapper(app), config, self._context

    async def serve(self, client: ClientConnection, acceptor: Acceptor) -> None:
        """Serve one HTTP/1 request, or the rest of the connection if it turns to HTTP/2."""
        async with TaskGroup(asyncio.get_running_loop()) as tasks:
            await _Loan(client, acceptor, (*self._shared, tasks)).run()

    async def stop(self) -> None:
        await self._context.terminated.set()


class _Loan:
    """Carries bytes between a connection and Hypercorn's protocol, as its own TCPServer would."""

    def __init__(self, client: ClientConnection, acceptor: Acceptor, shared: tuple[Any, ...]):
        self._client = client
        self._task = cast(asyncio.Task[None], asyncio.current_task())
        self._unwritten = bytearray()
        state = ConnectionState({_KEY: Wire(client, acceptor, self._write_http1)})
        ends = (client.peer.host, client.peer.port), (client.own.host, client.own.port)
        self._arguments: Any = (*shared, state, client.is_tls, *ends, self._take_event)
        self._protocol: H11Protocol | _Http2 = _Http1(*self._arguments)

    async def run(self) -> None:
        try:
            while True:
                await self._feed(await self._client.read(_BYTES_AT_ONCE))
        except asyncio.CancelledError:
            pass  # the request has been answered, or the connection is closed
        finally:
            await self._protocol.handle(Closed())

    async def _feed(self, data: bytes) -> None:
        try:
            await self._protocol.handle(RawData(data))
        except (H2ProtocolAssumedError, H2CProtocolRequiredError) as switch:
            self._protocol = _Http2(self._write_soon, *self._arguments)
            if isinstance(switch, H2ProtocolAssumedError):
                await self._protocol.initiate()
            else:
                try:
                    await self._protocol.initiate(switch.headers, switch.settings)
                except Exception:  # a bad HTTP2-Settings header raises errors of three libraries
                    self._client.close()
            await self._protocol.handle(RawData(switch.data))

    async def _take_event(self, event: Event) -> None:
        protocol = self._protocol
        if isinstance(event, RawData):
            self._write_soon(event.data)
            if len(self._unwritten) > _BYTES_AT_ONCE:
                self._client.write_batch.flush()
            await self._client.until_caught_up()
        elif not isinstance(event, Updated):
            self._client.close()
        elif event.idle and isinstance(protocol, H11Protocol):
            # Whatever h11 has not read as part of this request belongs to the next one.
            self._client.put_back(protocol.connection.trailing_data[0])
            self._client.write_batch.flush()
            self._task.cancel()
        else:
            self._client.set_idle(event.idle)

    def _write_http1(self, data: bytes) -> bool:
        # h11 keeps no state between the chunks of a body, so it does not miss having seen them.
        connection = self._protocol.connection
        assert isinstance(connection, h11.Connection)
        if self._client.is_behind or connection.our_state is not h11.SEND_BODY:
            return False
        self._write_soon(data if (connection.their_http_version or b"") < b"1.1" else framed(data))
        return True

    def _write_soon(self, data: bytes) -> None:
        """All that is written in one turn goes out together, for every stream of HTTP/2."""
        if data and not self._unwritten:
            self._client.write_batch.add_all([self._write_unwritten], [b""])
        self._unwritten += data

    def _write_unwritten(self, _: bytes) -> None:
        data, self._unwritten = self._unwritten, bytearray()
        self._client.write(data)


class _Http1(H11Protocol):
    """Ignores what follows a connection's last request. h11 would answer that request with 400."""

    class Connection(h11.Connection):
        def next_event(self) -> Any:
            return h11.PAUSED if self.their_state is h11.MUST_CLOSE else super().next_event()

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.connection = self.Connection(h11.SERVER)

    async def stream_send(self, event: stream_events.Event) -> None:
        client = self.connection_state[_KEY].client
        if client.is_sent_away and isinstance(event, stream_events.Response):
            others = [pair for pair in event.headers if pair[0] != b"connection"]
            event = replace(event, headers=[*others, (b"connection", b"close")])
        await super().stream_send(event)
        # Hypercorn would leave the connection open after it has refused a bad WebSocket handshake.
        if isinstance(event, stream_events.EndBody) and isinstance(self.stream, WSStream):
            await self.send(Closed())


class _Http2(H2Protocol):
    """Hypercorn's HTTP/2, with its faults corrected."""

    def __init__(self, write_soon: Callable[[bytes], None], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._write_soon = write_soon
        self._wire: Wire = self.connection_state[_KEY]
        self._events_this_turn = 0
        self._early_resets = Pace(allowance=1)
        self._has_said_go_away = False
        self._wire.client.on_send_away(self._go_away)

    async def handle(self, event: Event) -> None:
        if not isinstance(event, RawData):
            await super().handle(event)
            return
        # A flood of small frames must not delay every other client.
        for start in range(0, len(event.data), _H2_BYTES_AT_ONCE):
            if self._events_this_turn > _H2_EVENTS_PER_TURN:
                self._events_this_turn = 0
                await asyncio.sleep(0)
            if self.connection.state_machine.state is H2State.CLOSED:
                return
            await super().handle(RawData(event.data[start : start + _H2_BYTES_AT_ONCE]))
        # Hypercorn misses that a connection is idle before its first request, and after a reset.
        await self.send(Updated(idle=self.idle))
        client = self._wire.client
        if client.lingering > client.requests and len(event.data) > _H2_BYTES_AT_ONCE:
            await asyncio.sleep(len(event.data) / _DISCARDED_PER_SECOND)

    async def stream_send(self, event: stream_events.Event) -> None:
        await super().stream_send(event)
        # Hypercorn's buffer would keep growing while the client's window is closed.
        buffer = self.stream_buffers.get(event.stream_id)
        if buffer and len(buffer.buffer) >= BUFFER_HIGH_WATER:
            await buffer.drain()

    async def _send_data(self, stream_id: int) -> None:
        await super()._send_data(stream_id)
        if self._wire.client.is_sent_away:
            self._go_away(even_if_busy=False)

    def _go_away(self, even_if_busy: bool) -> None:
        """Clients that are built on h2, such as httpx, lose their open streams at a GOAWAY."""
        connection = self.connection
        if self._has_said_go_away or not connection.highest_inbound_stream_id:
            return
        if not self.stream_buffers:
            # This names the last stream that we have run, so the client sends later ones elsewhere.
            connection.close_connection()
            self._write_soon(connection.data_to_send())
            self._has_said_go_away = True
        elif even_if_busy:
            # After a GOAWAY of its own, h2 would send nothing more.
            self._write_soon(connection.data_to_send() + _H2_GO_AWAY_SOON)
            self._has_said_go_away = True

    async def _handle_events(self, events: list[H2Event]) -> None:
        self._events_this_turn += len(events)
        for event in events:
            if isinstance(event, StreamReset):
                if self._is_one_reset_too_many(event):
                    self.connection.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
                    await self._flush()
                    await self.send(Closed())
                    return
                # Hypercorn drops only a buffer that is closed, and would keep this one for long.
                if buffer := self.stream_buffers.get(event.stream_id):
                    await buffer.close()
            if isinstance(event, PriorityUpdated):
                # Priorities are deprecated. Hypercorn would store them all, and eventually fail.
                continue
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:
                # The upload of a request that we have refused. Hypercorn would drop the connection.
                self.connection.acknowledge_received_data(
                    event.flow_controlled_length, event.stream_id
                )
            else:
                await super()._handle_events([event])
        await self._flush()

    def _is_one_reset_too_many(self, reset: StreamReset) -> bool:
        stream = self.streams.get(reset.stream_id)
        if isinstance(stream, HTTPStream) and stream.state is not ASGIHTTPState.REQUEST:
            return False
        return bool(self._early_resets.add(1 / _MOST_EARLY_RESETS, clock.now()))

    async def _create_stream(self, request: RequestReceived) -> None:
        # Each request gets a copy of this state.
        write_now = functools.partial(self._write_now, request.stream_id)
        self.connection_state[_KEY] = self._wire._replace(write_now=write_now)
        # A path that is not ASCII would end the connection, with all of its other streams.
        request.headers = [
            (name, quote(value, string.punctuation).encode() if name == b":path" else value)
            for name, value in request.headers
        ]
        await super()._create_stream(request)

    def _write_now(self, stream_id: int, data: bytes) -> bool:
        """A DATA frame changes nothing in h2 but two windows, and h2 is slow to make one."""
        connection, size = self.connection, len(data)
        stream, buffer = connection.streams.get(stream_id), self.stream_buffers.get(stream_id)
        if not (stream and stream.open and buffer) or buffer.buffer or self._wire.client.is_behind:
            return False
        windows = connection.outbound_flow_control_window, stream.outbound_flow_control_window
        if size > min(_H2_SAFE_FRAME, *windows):
            return False
        connection.outbound_flow_control_window -= size
        stream.outbound_flow_control_window -= size
        # What h2 has yet to send goes first, such as its agreement to a larger window.
        self._write_soon(connection.data_to_send() + _H2_FRAME_HEAD.pack(size, stream_id) + data)
        return True
