"""One call to an engine, from its sending to its end, whichever transport carries it."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import NamedTuple, Protocol, Self

from proxy_core.api.reader import Reader
from proxy_core.errors import Cause, ProxyError
from proxy_core.http.messages import Head, Reply
from proxy_core.relay.lane import Lane
from registry import clock


class Source(Protocol):
    """Something that a sink can throttle while its reader is behind."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class Silence(NamedTuple):
    """How a leg stands against its deadline, in seconds."""

    length: float
    excused: float
    allowed: float


class Leg(ABC):
    """One call to an engine. Its transport calls `begin`, `push` and `end`.

    Use it in a `with` block: leaving the block aborts the call if it is still running.
    """

    # These stand on the class, because setting them for every leg costs more than a token does.
    lane: Lane | None = None
    sifts_here = False  # its tokens must pass our own sift, even if a DP proxy has sifted them
    is_throttled = was_throttled = is_streaming = False
    head_at = math.inf
    # When it opened with an event that comes only once there is a token, and with no output.
    first_token_at: float | None = None
    # Where aborts are hidden, this raises if a reply that looks whole may have been cut.
    confirm_end: Callable[[], Awaitable[None]] | None = None
    reader: Reader

    _max_size = math.inf  # of a whole reply, or of one event
    _on_tick: Callable[[int], None] | None = None
    _on_close: Callable[["Leg", BaseException | None], None] | None = None
    _head: Head | None = None
    _buffer_size = _heard = _counted = 0
    _heard_after = -math.inf
    _ticks_to_prove_alive: int | None = None
    _ended = _handed_over = _is_whole_reply = False
    _error: ProxyError | None = None
    _changed: asyncio.Future[None] | None = None
    _patience, _complaint, _waited = math.inf, "", 0.0
    _excused = 0.0  # the part of `_waited` that does not count towards the deadline

    def __init__(self, peer: str) -> None:
        self.peer = peer
        self.opened_at = self._counted_at = clock.now()
        self.push: Callable[[bytes], None] = self._keep
        self._buffer: list[bytes] = []

    @abstractmethod
    def _throttling_changed(self) -> None: ...

    @abstractmethod
    def _abort(self) -> None:
        """Make the engine stop, and send this leg nothing more."""

    def supervise(
        self,
        max_size: int,
        reader: Reader,
        confirm_end: Callable[[], Awaitable[None]] | None,
        on_close: Callable[["Leg", BaseException | None], None],
    ) -> None:
        """`Upstream` calls this on each leg that it opens."""
        self._max_size, self.reader = max_size, reader
        self.confirm_end, self._on_close = confirm_end, on_close

    def report_ticks_to(self, listener: Callable[[int], None] | None) -> None:
        """On each tick, tell the listener how many events have come since the last one."""
        self._on_tick = listener

    @property
    def heard(self) -> int:
        """The events since the last tick."""
        self.collect()
        return self._heard

    def note_events(self, count: int) -> None:
        self.collect()
        self._heard += count

    def collect(self) -> None:
        """Settle what has taken the fast path, before an event that must come after it."""
        if self.lane:
            self._heard += self.lane.collect()

    def set_lane(self, lane: Lane | None) -> None:
        if lane is not self.lane:
            self.collect()
            self.lane = lane
            self._lane_changed()

    def sift_here(self) -> None:
        self.sifts_here = True

    def _lane_changed(self) -> None:  # noqa: B027 (not every transport needs to know)
        pass

    def note_opening(self) -> None:
        self.first_token_at = self.first_token_at or clock.now()

    def note_streaming(self) -> None:
        self.is_streaming = True

    def pause_reading(self) -> None:
        self.is_throttled = True
        self._throttling_changed()

    def resume_reading(self) -> None:
        self.is_throttled = False
        self._throttling_changed()

    def begin(self, head: Head) -> None:
        # This wakes nobody, since a head is of no use until some of the body has come.
        self._head, self.head_at = head, clock.now()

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
        """Fail after this long without an event. Time spent throttled is not the engine's fault."""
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
        if heard or self.is_throttled:
            self._waited, self._excused, self._ticks_to_prove_alive = 0.0, 0.0, None
            self.was_throttled |= self.is_throttled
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
        self._on_tick = self._error = self.confirm_end = None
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
        # No token may overtake these bytes.
        if self.lane:
            self.set_lane(None)
        self._buffer.append(data)
        self._buffer_size += len(data)
        if self._is_whole_reply:
            self.check_size(self._buffer_size)
        else:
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
