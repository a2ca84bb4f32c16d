"""One call to an engine, from its sending to its end, whichever transport carries it."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, Self

from proxy_core.api.route import Route
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.lane import Lane
from registry import clock


class Source(Protocol):
    """Something that a sink can hold back while its reader is behind."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class EndCheck(NamedTuple):
    """For a route that hides aborts: `confirm` raises if the reply may have been cut."""

    route: Route
    confirm: Callable[[], Awaitable[None]]


class Silence(NamedTuple):
    """How a leg stands against its deadline, in seconds."""

    length: float
    excused: float
    allowed: float


class Leg(ABC):
    """One call to an engine. Its transport calls `begin`, `push` and `end`.

    Use it in a `with` block: leaving the block aborts the call if it is still running.
    """

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.opened_at = clock.now()
        self.push: Callable[[bytes], None] = self._keep
        self.lane: Lane | None = None
        self._heard = 0
        self.paused = False
        self.head_at = math.inf
        # When it opened with an event that vLLM sends only once it has a token, and no output.
        self.first_token_at: float | None = None
        self.is_streaming = self.was_throttled = False
        self.end_check: EndCheck | None = None
        self._max_size = math.inf  # of a whole reply, or of one event
        self._on_tick: Callable[[int], None] | None = None
        self._on_close: Callable[[Leg, BaseException | None], None] | None = None
        self._head: Head | None = None
        self._buffer: list[bytes] = []
        self._buffer_size, self._is_whole_reply = 0, False
        self._counted, self._counted_at, self._heard_after = 0, self.opened_at, -math.inf
        self._ticks_to_prove_alive: int | None = None
        self._ended = self._handed_over = False
        self._error: ProxyError | None = None
        self._changed: asyncio.Future[None] | None = None
        self._patience, self._complaint, self._waited = math.inf, "", 0.0
        self._excused = 0.0  # the part of `_waited` that does not count towards the deadline

    @abstractmethod
    def _pause_changed(self) -> None: ...

    @abstractmethod
    def _abort(self) -> None:
        """Make the engine stop, and send this leg nothing more."""

    def supervise(
        self,
        max_size: int,
        end_check: EndCheck | None,
        on_close: Callable[["Leg", BaseException | None], None],
    ) -> None:
        """`Upstream` calls this on each leg that it opens."""
        self._max_size, self.end_check, self._on_close = max_size, end_check, on_close

    def report_ticks_to(self, listener: Callable[[int], None] | None) -> None:
        """On each tick, tell the listener how many events have come since the last one."""
        self._on_tick = listener

    @property
    def heard(self) -> int:
        """The events since the last tick."""
        self.collect()
        return self._heard

    def note_events(self, count: int) -> None:
        self._heard += count

    def collect(self) -> None:
        """Settle what has taken the fast path, before an event that must come after it."""
        if self.lane:
            self._heard += self.lane.collect()

    def set_lane(self, lane: Lane | None) -> None:
        self.collect()
        self.lane = lane
        self._lane_changed()

    def _lane_changed(self) -> None:  # noqa: B027 (not every transport needs to know)
        pass

    def note_opening(self) -> None:
        self.first_token_at = self.first_token_at or clock.now()

    def note_streaming(self) -> None:
        self.is_streaming = True

    def pause_reading(self) -> None:
        self.paused = True
        self._pause_changed()

    def resume_reading(self) -> None:
        self.paused = False
        self._pause_changed()

    def begin(self, head: Head) -> None:
        self._head, self.head_at = head, clock.now()
        self._wake()

    def end(self, error: ProxyError | None = None) -> None:
        if not self._ended:
            self._ended, self._error = True, error
            self._wake()

    def fail(self, error: ProxyError) -> None:
        """End the leg from our side."""
        self.set_lane(None)
        if not self._ended:
            self._abort()
            self.end(error)

    def set_deadline(self, seconds: float, complaint: str = "") -> None:
        """Fail after this long without an event. Time spent paused is not the engine's fault."""
        self._patience, self._complaint, self._waited = seconds, complaint, 0.0
        self._excused = 0.0

    def excuse(self, age: float) -> None:
        """Count the deadline from this many seconds ago, when the engine was seen to work."""
        self._excused = max(self._excused, self._waited - age)

    @property
    def silence(self) -> Silence:
        return Silence(self._waited, self._excused, self._patience)

    def doubt(self, ticks: int) -> None:
        """The connection may be dead without our being told. Fail unless an event comes soon."""
        self._ticks_to_prove_alive = ticks

    def check_size(self, size: int) -> None:
        """Fail if a reply or an event has grown too large. A retry would only repeat it."""
        if size > self._max_size:
            limit = f"--max-reply-size, {self._max_size} bytes"
            self._buffer.clear()
            self._abort()
            self._ended, self.push = True, _discard
            self._error = ProxyError(502, f"{self.peer} sent a reply or an event over {limit}")
            self._wake()

    @property
    def has_ended(self) -> bool:
        return self._ended

    def last_event_at(self, now: float) -> float:
        """Return a lower bound for the time of the latest event. Asking often tightens it."""
        if (heard := self.heard) > self._counted:
            self._heard_after = self._counted_at
        self._counted, self._counted_at = heard, now
        return self._heard_after

    def tick(self, seconds: float, now: float) -> bool:
        """Let time pass. Returns whether an event has come since the last tick."""
        self.last_event_at(now)
        heard, self._heard, self._counted = self._heard, 0, 0
        if self._on_tick:
            self._on_tick(heard)
        if heard or self.paused:
            self._waited, self._excused, self._ticks_to_prove_alive = 0.0, 0.0, None
            self.was_throttled |= self.paused
        elif self._ticks_to_prove_alive == 0:
            message = f"{self.peer} is back, but has said nothing on its old connection"
            self.fail(ProxyError(504, message, cause=Cause.STALE))
        elif self._waited - self._excused >= self._patience:
            message = f"{self.peer} {self._complaint} in {self._patience:g} s"
            self.fail(ProxyError(504, message, cause=Cause.SILENT))
        else:
            self._waited += seconds
            if self._ticks_to_prove_alive:
                self._ticks_to_prove_alive -= 1
        return heard > 0

    async def head(self) -> Head:
        while self._head is None:
            await self._change()
        return self._head

    async def read(self) -> bytes:
        """Return what has arrived since the last call. It is empty at the end of the reply."""
        while not self._buffer and (self._error or not self._ended):
            await self._change()
        return self._take_buffer()

    async def reply(self) -> Reply:
        head = await self.head()
        self._is_whole_reply = True
        self.check_size(self._buffer_size)
        await self._finished()
        return Reply(head, self._take_buffer())

    async def pump(self, push: Callable[[bytes], None]) -> None:
        """Have the transport call `push` itself, with no task switch, until the reply ends."""
        self.push = push
        if self._buffer:
            push(self._take_buffer())
        await self._finished()

    def close(self, error: BaseException | None = None) -> None:
        if not self._ended:
            self._abort()
            self.end()
        # These are cycles through this leg, which would keep the request alive until a full GC.
        self.push = _discard
        self.set_lane(None)
        self._on_tick = self._error = None
        self.end_check = None
        on_close, self._on_close = self._on_close, None
        if on_close:
            on_close(self, error)

    def hand_over(self) -> None:
        """Stay open after the current `with` block, because another task will close the leg."""
        self._handed_over = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if not self._handed_over:
            self.close(error)
        self._handed_over = False

    def _keep(self, data: bytes) -> None:
        self._buffer.append(data)
        self._buffer_size += len(data)
        if self._is_whole_reply:
            self.check_size(self._buffer_size)
        self._wake()

    def _take_buffer(self) -> bytes:
        data = b"".join(self._buffer)
        self._buffer.clear()
        self._buffer_size = 0
        return data

    async def _finished(self) -> None:
        while self._error or not self._ended:
            await self._change()

    async def _change(self) -> None:
        if self._error:
            raise self._error
        self._changed = asyncio.get_running_loop().create_future()
        await self._changed

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)


def _discard(data: bytes) -> None:
    pass
