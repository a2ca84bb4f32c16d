"""Handing the connections of one port to the workers, in turn.

The kernel would spread them by a hash, which is uneven for the few connections of a load balancer,
and would go on giving a dead or frozen worker its part.
"""

import asyncio
import contextlib
import errno
import os
import socket
from collections import deque
from collections.abc import Iterator
from typing import Any

from proxy_core.errors import is_our_shortage

_ACCEPTS_PER_TURN = 128
_DELAY = 0.02


class Inlet(socket.socket):
    """Stands in for a listening socket in a worker."""

    def accept(self) -> tuple[socket.socket, Any]:
        data, descriptors, *_ = socket.recv_fds(self, 1, 1)
        if not descriptors:
            number = errno.EMFILE if data else errno.EPIPE
            raise OSError(number, os.strerror(number))
        return socket.socket(fileno=descriptors[0]), None


class Dealer:
    """Accepts for as long as some worker has room. Until then, clients wait in the backlog."""

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        # We keep each worker's end too, to take back the connections that it has not accepted.
        self._outlets: dict[Inlet, socket.socket] = {}
        self._turns: deque[Inlet] = deque()
        self._waiting: deque[socket.socket] = deque()
        self._resting: asyncio.TimerHandle | None = None
        listener.setblocking(False)

    def start(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._accept)

    def stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def close(self) -> None:
        self.stop_listening()
        if self._resting:
            self._resting.cancel()
        while self._waiting:
            self._waiting.pop().close()

    @contextlib.contextmanager
    def new_inlet(self) -> Iterator[Inlet]:
        ours, theirs = socket.socketpair()
        with ours, Inlet(fileno=theirs.detach()) as inlet:
            ours.setblocking(False)
            inlet.setblocking(False)
            self._outlets[inlet] = ours
            try:
                yield inlet
            finally:
                self.skip(inlet)
                self.take_back(inlet)
                del self._outlets[inlet]

    def include(self, inlet: Inlet) -> None:
        if inlet not in self._turns:
            self._turns.append(inlet)

    def skip(self, inlet: Inlet) -> None:
        if inlet in self._turns:
            self._turns.remove(inlet)

    def take_back(self, inlet: Inlet) -> None:
        """Give the connections that a skipped worker has not accepted to the others."""
        with contextlib.suppress(OSError):
            while True:
                self._waiting.append(inlet.accept()[0])
        self._deal()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                self._waiting.append(self._listener.accept()[0])
            except OSError as error:
                # Any other error means that no client is waiting, or that the client has left.
                if is_our_shortage(error):
                    self._rest()
                return
            if not self._deal():
                return

    def _deal(self) -> bool:
        while self._waiting:
            if not self._hand_over(self._waiting[0]):
                self._rest()
                return False
            self._waiting.popleft().close()
        return True

    def _hand_over(self, connection: socket.socket) -> bool:
        for _ in range(len(self._turns)):
            outlet = self._outlets[self._turns[0]]
            self._turns.rotate(-1)
            with contextlib.suppress(OSError):
                socket.send_fds(outlet, [b"."], [connection.fileno()])
                return True
        return False

    def _rest(self) -> None:
        if not self._resting:
            self._resting = self._loop.call_later(_DELAY, self._go_on)
            if self._listener.fileno() >= 0:
                self._loop.remove_reader(self._listener.fileno())

    def _go_on(self) -> None:
        self._resting = None
        if self._deal() and self._listener.fileno() >= 0:
            self.start()
