"""Holding a deployment's requests back while its engines get new weights.

KV that was computed before a pause must not be read after it. So the gate closes first, the
hand-offs that have begun are finished, and only then are the engines told.
"""

import asyncio
import time
from typing import Self

from proxy_core.errors import SHUTTING_DOWN, ProxyError, StartOver
from proxy_core.observe.timeline import PAUSED, QUEUE, Timeline


class Held(Exception):
    """The request has shown its client nothing, and must begin anew after the pause."""


class Gate:
    """Every attempt passes here before it reserves a rank."""

    def __init__(self) -> None:
        self.is_closed = False
        self.closings = 0  # a stream is resumed only if this is what it was at its start
        self.held = 0
        self.passages: set[Passage] = set()
        self._opened = asyncio.Event()
        self._is_shut_down = self._is_sealed = False

    def close(self) -> None:
        """Hold new requests. A stream that has begun can still be resumed, until `seal`."""
        self.is_closed = True
        self._opened.clear()

    def seal(self) -> None:
        self.closings += not self._is_sealed
        self._is_sealed = True

    def lets_through(self, is_resume: bool) -> bool:
        return not self.is_closed or (is_resume and not self._is_sealed)

    def open(self) -> None:
        self.is_closed = self._is_sealed = False
        self._opened.set()

    def shut_down(self) -> None:
        self._is_shut_down = True
        self._opened.set()

    async def wait(self, timeline: Timeline, room: float) -> None:
        """Return once the gate is open. Raises a 429 if `room` requests are held already."""
        if self.held >= room:
            raise ProxyError(429, f"the engines are paused, and {self.held} requests are waiting")
        started = time.monotonic()
        timeline.enter(PAUSED)
        self.held += 1
        try:
            while self.is_closed:
                if self._is_shut_down:
                    raise ProxyError(503, SHUTTING_DOWN)
                await self._opened.wait()
        finally:
            self.held -= 1
            timeline.add(QUEUE, started)

    def let_through(self, is_resume: bool) -> "Passage":
        if not self.lets_through(is_resume):
            raise StartOver
        return Passage(self.passages)


class Passage:
    """An attempt's way from the gate to its decoder. A pause waits for its end."""

    __slots__ = ("_open",)

    def __init__(self, open_passages: set["Passage"]) -> None:
        self._open = open_passages

    def end(self) -> None:
        self._open.discard(self)

    def __enter__(self) -> Self:
        self._open.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.discard(self)
