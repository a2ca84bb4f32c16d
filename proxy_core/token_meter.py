"""Counting the tokens that decode legs produce. The counts feed ranks' load and the metrics.

Tokens are counted on a leg's ticks, because the token path can afford no more than one addition.
"""

from typing import Self

from proxy_core.api.route import count_in
from proxy_core.endpoints.endpoint import Rank
from proxy_core.errors import ProxyError
from proxy_core.http.messages import Reply
from proxy_core.observe.timeline import Problem, Timeline
from proxy_core.relay.leg import Leg
from proxy_core.relay.stream import ParsedReply
from proxy_core.scheduling.load import Reservation
from registry import clock

# Tokens and seconds. The first that we see outweigh this.
_FIRST_GUESS = (0.4, 0.01)
_DECAY = 0.95
# The time of a shorter reply is mostly that of its prompt.
_WORTH_TIMING = 16
# A slow stream is counted every few ticks, or thousands of them would cost more than their tokens.
_WORTH_COUNTING, _MOST_TICKS = 16, 8
_NONSENSE = 10**9


class TokenMeter:
    """The totals over all the decode legs of one pool."""

    def __init__(self) -> None:
        self.output_tokens = 0
        self._tokens, self._seconds = _FIRST_GUESS

    @property
    def pace(self) -> float:
        """The tokens that one sequence has lately gained in a second."""
        return self._tokens / self._seconds

    def note_pace(self, tokens: float, seconds: float) -> None:
        self._tokens = self._tokens * _DECAY + tokens
        self._seconds = self._seconds * _DECAY + seconds


class MeteredLeg:
    """Grows one decode leg's reservation as its reply grows. Relay a stream inside `with`."""

    def __init__(
        self,
        meter: TokenMeter,
        leg: Leg,
        reservation: Reservation[Rank],
        timeline: Timeline,
        unseen_tokens: float,
    ) -> None:
        """`unseen_tokens` is the most that each sequence can grow without our seeing it."""
        self._meter, self._leg, self._reservation = meter, leg, reservation
        self._timeline, self._unseen_tokens = timeline, unseen_tokens
        self._events = self._ticks = 0
        self.tokens = 0  # that the reply has so far, roughly
        leg.report_ticks_to(self._guess)

    def note_reply(self, reply: Reply) -> int:
        """Count a reply that is not a stream. Return its tokens, or 0 if it does not say."""
        tokens = 0
        if isinstance(reply, ParsedReply):
            self._timeline.note_output(is_streamed=False)
            counted = count_in(reply.event.usage, self._leg.reader.route.completion_tokens_key) or 0
            tokens = counted if 0 < counted < _NONSENSE else 0
            if (each := tokens / self._reservation.sequences) >= _WORTH_TIMING:
                self._meter.note_pace(each, clock.now() - self._leg.opened_at)
        else:
            endpoint, status = self._reservation.rank.endpoint, reply.head.status
            kind = endpoint.family.refusals.kind_of(status, reply.body)
            error = ProxyError(status, f"{endpoint.label} answered {status}").of_kind(kind)
            self._timeline.note_failure_passed_on(Problem.of(error))
        self._meter.output_tokens += tokens
        self._timeline.estimate_output(tokens)
        return tokens

    def __enter__(self) -> Self:
        self._timeline.note_output(is_streamed=True)
        self._timed_at, self._is_first_token = clock.now(), True
        self._leg.report_ticks_to(self._tick)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._leg.report_ticks_to(None)
        # The event that ends a stream is not a token.
        self._count(max(0, self._events + self._leg.heard - (error_type is None)))
        self._timeline.estimate_output(self.tokens)
        self._timeline.end_stream()

    def _tick(self, events: int) -> None:
        self._events += events
        self._ticks += 1
        if self._events >= _WORTH_COUNTING or self._ticks == _MOST_TICKS:
            self._reservation.grow(self._events)
            self._count(self._events)
            self._events = self._ticks = 0

    def _guess(self, _: int) -> None:
        """A reply that we cannot see is taken to grow as fast as others have."""
        if self._unseen_tokens:
            each = self._meter.pace * (clock.now() - self._leg.opened_at)
            tokens = round(min(each, self._unseen_tokens) * self._reservation.sequences)
            self._reservation.grow(tokens - self.tokens)
            self.tokens = tokens

    def _count(self, tokens: int) -> None:
        now = clock.now()
        seconds, self._timed_at = now - self._timed_at, now
        self._meter.output_tokens += tokens
        self.tokens += tokens
        # We time the gaps between tokens, and none comes before the first.
        gaps = tokens
        if tokens and self._is_first_token:
            gaps, self._is_first_token = tokens - 1, False
        # While a slow client holds the leg back, the time says nothing about the engine.
        if not self._leg.is_throttled:
            self._reservation.rank.stats.timing.add(seconds, gaps)
            self._timeline.note_pace(seconds, gaps)
            if gaps and seconds:
                self._meter.note_pace(gaps / self._reservation.sequences, seconds)
