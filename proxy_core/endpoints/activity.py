"""Evidence that a rank is stepping, and that no request waits in it. KV leases need both. No I/O.

Every time here is a lower bound: the thing happened then or later. An engine may update its gauges
only after a step, so a frozen one keeps showing the last ones. We trust the gauges only if a
counter on the same page has risen.
"""

import math
from typing import NamedTuple

from proxy_core.family.gauges import WorkGauges
from proxy_core.relay.leg import Leg

NEVER = -math.inf


class Liveness(NamedTuple):
    """What is known of the rank that has one request."""

    received_at: float  # nothing earlier says anything about this request
    stepped_at: float
    nothing_waited_at: float


class Activity:
    """What we have last seen of one rank's work."""

    def __init__(self) -> None:
        self.legs: set[Leg] = set()
        self.answered_at = NEVER  # when its HTTP server last answered
        self.passed_probe_at = NEVER
        self.emptied_at = NEVER  # when we saw that it had finished all its work, while that lasts
        self._new_prefills = 0  # the replies that we have had since its metrics were last read
        self._stepped_at = self._nothing_waited_at = NEVER
        self._counters: dict[str, tuple[float, float]] = {}  # each one's value, and when it had it

    @property
    def shows_steps(self) -> bool:
        """Whether it has a counter or a stream, so that we need not ask it for a token."""
        return bool(self._counters) or any(leg.is_streaming for leg in self.legs)

    @property
    def counts_tokens(self) -> bool:
        return "tokens" in self._counters

    def add_leg(self, leg: Leg) -> None:
        self.legs.add(leg)

    def remove_leg(self, leg: Leg) -> None:
        self.legs.remove(leg)

    def note_step(self, asked_at: float) -> None:
        self._stepped_at = max(self._stepped_at, asked_at)

    def note_answer(self, asked_at: float) -> None:
        self.answered_at = asked_at

    def note_passed_probe(self, asked_at: float) -> None:
        self.passed_probe_at = asked_at

    def note_prefill(self) -> None:
        self._new_prefills += 1

    def note_counter(self, name: str, value: float, asked_at: float) -> bool:
        """Take in a count that only a step raises. Returns whether it has risen."""
        before, before_at = self._counters.get(name, (value, NEVER))
        self._counters[name] = value, asked_at
        if value > before:
            self._stepped_at = max(self._stepped_at, before_at)
        return value > before

    def note_work(self, work: WorkGauges, asked_at: float) -> None:
        """Take in a reading of the rank's metrics."""
        shown_at, unexplained_tokens = asked_at, 0.0
        if work.tokens is not None:
            before, before_at = self._counters.get("tokens", (work.tokens, NEVER))
            shown_at = before_at if self.note_counter("tokens", work.tokens, asked_at) else NEVER
            # Each prefill reply that we have had explains one token. More tokens on an idle engine
            # mean that a prefill has finished whose reply has not reached us.
            unexplained_tokens = work.tokens - before - self._new_prefills
        self._new_prefills = 0
        if work.waiting == 0 and work.running != 0:
            self._nothing_waited_at = max(self._nothing_waited_at, shown_at)
        if (work.running, work.waiting) != (0, 0):
            self.emptied_at = NEVER
        elif unexplained_tokens > 0:
            self.emptied_at = asked_at

    def liveness(self, leg: Leg, waits_for_head: bool, now: float) -> Liveness:
        """With `waits_for_head`, the request counts as received only once its head has come."""
        # The events of a leg that a slow client has throttled may be old.
        streams = [other for other in self.legs if other.is_streaming and not other.was_throttled]
        stepped_at = max([self._stepped_at, *(other.last_event_at(now) for other in streams)])
        received_at = leg.head_at if waits_for_head else leg.opened_at
        # A tool parser can hide all that follows a chat's opening, for minutes.
        nothing_waited_at = self.answered_at if leg.first_token_at else self._nothing_waited_at
        return Liveness(received_at, stepped_at, nothing_waited_at)
