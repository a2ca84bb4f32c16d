"""Corrections to Hypercorn's HTTP/2."""

import asyncio

from h2.connection import ConnectionState
from h2.errors import ErrorCodes
from h2.events import DataReceived, Event, PriorityUpdated
from hypercorn import events as transport_events
from hypercorn.protocol import h2

# We parse HTTP/2 in small pieces, because even a nine-byte frame takes tens of microseconds.
_H2_BYTES_AT_ONCE = 4096
_H2_EVENTS_PER_TURN = 64
# A client may have 100 streams open, but streams that it has reset also count until cleaned up.
_MOST_H2_STREAMS = 500


class BoundedStreamBuffer(h2.StreamBuffer):
    """A send buffer with a limit. Hypercorn's keeps growing while an HTTP/2 window is closed."""

    async def push(self, data: bytes) -> None:
        await super().push(data)
        if len(self.buffer) >= h2.BUFFER_HIGH_WATER:
            await self.drain()


class TolerantH2Protocol(h2.H2Protocol):
    """Hypercorn's HTTP/2 protocol, with two faults corrected.

    Hypercorn drops the whole connection if a client keeps uploading a request that we refused.
    It also lets a flood of small frames delay every other client.
    """

    _events_this_turn = 0

    async def handle(self, event: transport_events.Event) -> None:
        if not isinstance(event, transport_events.RawData):
            await super().handle(event)
            return
        for start in range(0, len(event.data), _H2_BYTES_AT_ONCE):
            if self._events_this_turn > _H2_EVENTS_PER_TURN:
                self._events_this_turn = 0
                await asyncio.sleep(0)
            if self.connection.state_machine.state is ConnectionState.CLOSED:
                return
            piece = event.data[start : start + _H2_BYTES_AT_ONCE]
            await super().handle(transport_events.RawData(piece))

    async def _handle_events(self, events: list[Event]) -> None:
        self._events_this_turn += len(events)
        for event in events:
            if len(self.stream_buffers) > _MOST_H2_STREAMS:
                self.connection.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
                await self._flush()
                await self.send(transport_events.Closed())
                return
            if isinstance(event, PriorityUpdated):
                # Priorities are deprecated. Hypercorn would store them all, and eventually fail.
                continue
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:
                self.connection.acknowledge_received_data(
                    event.flow_controlled_length, event.stream_id
                )
            else:
                await super()._handle_events([event])
        await self._flush()
