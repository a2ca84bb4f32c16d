"""Keeping a ZeroMQ connection to one peer."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable
from dataclasses import dataclass

import zmq
from zmq.utils.monitor import parse_monitor_message

from registry import clock, sockets
from registry.access import ClusterKey
from registry.address import Address
from registry.counter import ThrottledCounter

log = logging.getLogger(__name__)

# The TCP connection gets this many seconds, and the handshake gets as many again.
_DIAL_TIMEOUT = 3.0
_FIRST_DELAY = 0.1
_LONGEST_DELAY = 2.0


@dataclass(eq=False)
class Dialler:
    """Keeps a connection to one peer, by dialling with a new socket whenever a connection ends.

    ZeroMQ can reconnect by itself, but it gives up after a refused handshake or an oversized
    frame. It would also send the old connection's queued messages on the new connection.
    """

    _new_socket: Callable[[], sockets.Socket]
    _key: ClusterKey | None
    _peer: Address
    deliver: Callable[[list[bytes]], None] = lambda frames: None
    changed: Callable[[bool], None] = lambda connected: None

    def __post_init__(self) -> None:
        self.connected = False
        self._loop = asyncio.get_running_loop()
        self._failures = ThrottledCounter(log, "socket")
        self._inbox: sockets.Inbox | None = None
        self._opened = contextlib.ExitStack()
        self._linger = self._delay = self._dialled_at = 0.0
        self._next_dial: asyncio.Handle = self._loop.call_soon(self._dial)

    def send(self, message: bytes) -> None:
        """Send the message, or drop it if there is no connection or the queue is full."""
        if self.connected and self._inbox:
            with contextlib.suppress(zmq.Again):
                self._inbox.send([message])

    def redial(self) -> None:
        """Close the present connection and dial again, without calling `changed`."""
        self.close()
        is_failing = clock.now() - self._dialled_at < _LONGEST_DELAY
        self._delay = min(max(2 * self._delay if is_failing else 0, _FIRST_DELAY), _LONGEST_DELAY)
        self._next_dial = self._loop.call_later(self._delay, self._dial)

    def close(self, linger: float = 0) -> None:
        """Stop dialling. Unsent messages get `linger` seconds to leave."""
        self.connected, self._inbox, self._linger = False, None, linger
        self._next_dial.cancel()
        self._opened.close()

    def _dial(self) -> None:
        self._dialled_at = clock.now()
        try:
            self._open()
        except Exception as error:
            # The likely cause is a shortage of file descriptors, which is temporary.
            self._failures.add("socket", f"cannot dial {self._peer}: {error!r}; still trying")
            self.redial()

    def _open(self) -> None:
        opened = self._opened
        sock = opened.enter_context(self._new_socket())
        sock.setsockopt(zmq.CONNECT_TIMEOUT, round(_DIAL_TIMEOUT * 1000))
        sock.setsockopt(zmq.HANDSHAKE_IVL, round(_DIAL_TIMEOUT * 1000))
        if self._key:
            self._key.dial_with(sock)
        self._inbox = inbox = sockets.Inbox(sock, self.deliver)
        opened.callback(lambda: inbox.close(self._linger))
        events = opened.enter_context(sock.context.socket(zmq.PAIR))
        opened.callback(sockets.Inbox(events, self._note_event).close)
        # A name built from the descriptor's number could clash with a socket that is closing.
        name = f"inproc://{uuid.uuid4()}"
        sock.monitor(name, zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        # Stop monitoring before `events` closes: an undeliverable event blocks ZeroMQ's thread.
        opened.callback(sock.disable_monitor)
        events.connect(name)
        sockets.connect(sock, self._peer)

    def _note_event(self, frames: list[bytes]) -> None:
        if parse_monitor_message(frames)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self.connected = True
            self.changed(True)
            return
        inbox = self._inbox
        assert inbox is not None
        try:
            # Messages that arrived before the connection broke must still be delivered.
            inbox.drain(everything=True)
        finally:
            # One of those messages may have made our owner hang up already.
            if self._inbox is inbox:
                was_connected = self.connected
                self.redial()
                if was_connected:
                    self.changed(False)
