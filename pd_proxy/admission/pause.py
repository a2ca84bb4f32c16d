"""Holding a deployment's requests back while its engines get new weights.

KV that was computed before a pause must not be read after it. So the gate closes first, the
hand-offs that have begun are finished, and only then are the engines told.
"""

import asyncio
from typing import Self

from msgspec import Struct

from proxy_core.errors import SHUTTING_DOWN, ProxyError, StartOver
from proxy_core.observe.timeline import PAUSED, QUEUE, Timeline
from proxy_core.vllm.pausing import WAIT
from registry import clock
from registry.address import Address


class Held(Exception):
    """The request has shown its client nothing, and must begin anew after the pause."""


class Pause(Struct, frozen=True):
    """What the next process must know of a pause, to keep it up and to end it."""

    mode: str = WAIT
    hold_only: bool = False  # another front door tells the engines
    is_complete: bool = False  # /pause has succeeded
    members: tuple[str, ...] = ()
    engines: tuple[str, ...] = ()  # those of the members that are known not to be DP proxies
    models: tuple[str, ...] = ()

    def addresses(self) -> set[Address]:
        return set(map(Address.parse, self.members))

    def after(self, earlier: "Pause | None") -> "Pause":
        """The members that an earlier pause has told must still be resumed."""
        if not earlier:
            return self
        return Pause(
            self.mode,
            self.hold_only,
            self.is_complete,
            tuple(sorted({*self.members, *earlier.members})),
            tuple(sorted({*self.engines, *earlier.engines})),
            tuple(sorted({*self.models, *earlier.models})),
        )

    def in_words(self) -> str:
        how = f"mode={self.mode}" + (" and hold_only" if self.hold_only else "")
        words = f"paused with {how}, so requests are held until POST /resume"
        if self.is_complete:
            return words
        return f"{words} (the pause had not finished: repeat /pause before you change the weights)"


class Gate:
    """Every attempt passes here before it reserves a rank."""

    def __init__(self) -> None:
        self.is_closed = False
        self.pause: Pause | None = None  # while it is closed
        # The pauses so far, also those before a restart. A stream is resumed only if this is what
        # it was at its start.
        self.closings = 0
        self.held = 0
        self.passages: set[Passage] = set()
        self._opened = asyncio.Event()
        self._is_shut_down = self._is_sealed = False

    def restore(self, closings: int, pause: Pause | None) -> None:
        """Go on from what was remembered. The pause is among the closings, if it got that far."""
        self.closings = max(self.closings, closings, 1 if pause else 0)
        if pause:
            self.close(pause)
            self._is_sealed = True

    def close(self, pause: Pause) -> None:
        """Hold new requests. A stream that has begun can still be resumed, until `seal`."""
        self.is_closed, self.pause = True, pause.after(self.pause)
        self._opened.clear()

    def seal(self) -> None:
        self.closings += not self._is_sealed
        self._is_sealed = True

    def lets_through(self, is_resume: bool) -> bool:
        return not self.is_closed or (is_resume and not self._is_sealed)

    def open(self) -> None:
        self.is_closed = self._is_sealed = False
        self.pause = None
        self._opened.set()

    def shut_down(self) -> None:
        self._is_shut_down = True
        self._opened.set()

    async def wait(self, timeline: Timeline, room: float) -> None:
        """Return once the gate is open. Raises a 429 if `room` requests are held already."""
        if self.held >= room:
            raise ProxyError(429, f"the engines are paused, and {self.held} requests are waiting")
        started = clock.now()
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
