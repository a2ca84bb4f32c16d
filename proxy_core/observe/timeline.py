"""Where one request's time went. All times are monotonic."""

import contextlib
import time
from typing import Annotated, NamedTuple, Self

import msgspec

from proxy_core.endpoints.pool import Reservation
from proxy_core.http.messages import Reply
from proxy_core.relay.leg import Leg

QUEUE, PREFILL, DECODE = "queue", "prefill", "decode"
# A list of a thousand prompts has three for each.
_MOST_PHASES = 64
# Thousands of slow streams would spend more on their books than on their tokens.
_WORTH_COUNTING, _MOST_TICKS = 4, 8
_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**9)]


class _Usage(msgspec.Struct):
    completion_tokens: _Count = 0
    output_tokens: _Count = 0


class _Reply(msgspec.Struct):
    usage: _Usage


_REPLY = msgspec.json.Decoder(_Reply)


class Phase(NamedTuple):
    name: str
    start: float
    end: float
    member: str


class Timeline:
    __slots__ = ("first_output_at", "is_streamed", "phases", "started", "token_gaps", "token_time")

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.phases: list[Phase] = []
        self.first_output_at: float | None = None
        self.is_streamed = False
        self.token_time, self.token_gaps = 0.0, 0

    def add(self, name: str, start: float, member: str = "") -> None:
        """A phase that has just ended."""
        if len(self.phases) < _MOST_PHASES:
            self.phases.append(Phase(name, start, time.monotonic(), member))

    def note_output(self, is_streamed: bool) -> None:
        if self.first_output_at is None:
            self.first_output_at, self.is_streamed = time.monotonic(), is_streamed

    def note_reply(self, reply: Reply, reservation: Reservation, leg: Leg) -> None:
        self.add(DECODE, leg.opened_at, reservation.member.name)
        if reply.head.status == 200:
            self.note_output(is_streamed=False)
            with contextlib.suppress(ValueError, RecursionError):
                usage = _REPLY.decode(reply.body).usage
                reservation.pool.output_tokens += usage.completion_tokens or usage.output_tokens

    def before_first_output(self) -> dict[str, float]:
        """Seconds in each phase. The hand-off is whatever came neither in a queue nor a prefill."""
        assert self.first_output_at is not None
        seconds, counted_to = {QUEUE: 0.0, PREFILL: 0.0}, self.started
        # The phases of a request's several sequences overlap.
        for name, start, end, _ in sorted(self.phases, key=lambda phase: phase.start):
            if name != DECODE and (end := min(end, self.first_output_at)) > counted_to:
                seconds[name] += end - max(start, counted_to)
                counted_to = end
        rest = self.first_output_at - self.started - sum(seconds.values())
        return seconds | {"hand_off": max(0.0, rest)}


class Streaming:
    """A block in which a leg's stream is relayed. It is timed by ticks, and not by tokens."""

    __slots__ = (
        "_events",
        "_leg",
        "_reservation",
        "_ticks",
        "_timed_at",
        "_timeline",
        "_uncounted",
    )

    def __init__(self, timeline: Timeline, reservation: Reservation, leg: Leg) -> None:
        self._timeline, self._reservation, self._leg = timeline, reservation, leg
        self._events = self._ticks = 0

    def __enter__(self) -> Self:
        self._timeline.note_output(is_streamed=True)
        self._timed_at, self._uncounted = time.monotonic(), 1  # no gap comes before the first token
        self._leg.on_tick = self._tick
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        leg = self._leg
        leg.on_tick = None
        # The event that ends a stream is no token.
        self._count(max(0, self._events + leg.heard - (error_type is None)))
        self._timeline.add(DECODE, leg.opened_at, self._reservation.member.name)

    def _tick(self, events: int) -> None:
        self._events += events
        self._ticks += 1
        if self._events >= _WORTH_COUNTING or self._ticks == _MOST_TICKS:
            self._reservation.note_tick(self._events, self._ticks)
            self._count(self._events)
            self._events = self._ticks = 0

    def _count(self, tokens: int) -> None:
        now, reservation = time.monotonic(), self._reservation
        seconds, self._timed_at = now - self._timed_at, now
        reservation.pool.output_tokens += tokens
        if tokens and self._uncounted:
            tokens, self._uncounted = tokens - 1, 0
        # A client that is behind says nothing of the engine.
        if not self._leg.paused:
            reservation.member.timing.add(seconds, tokens)
            self._timeline.token_time += seconds
            self._timeline.token_gaps += tokens
