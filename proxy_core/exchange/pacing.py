"""Slowing down a tenant that keeps us busy with requests that run no model. No I/O.

A refusal costs about as much CPU as a request that is served, and a client can ask again at once.
But it asks again only when it has its answer. So once a tenant has used up an allowance, its
refusals are delayed, and leave at a steady pace. The same goes for calls such as /tokenize.
"""

import math
import random
from collections import defaultdict
from enum import Enum

from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.standing import Standing, Standings

# The seconds between two answers. A body adds to that.
_PER_REFUSAL, _PER_CALL = 0.01, 0.004
_BYTES_PER_SECOND = 32 * 2**20
_ALLOWANCE = 5.0
# No answer waits for more than so many turns, or so many seconds, give or take a half.
_MOST_TURNS, _LONGEST = 400, 8.0
# Just under the shortest Retry-After, since clients' timers are not exact.
_POLITE_WAIT = 0.9
_POLITE_SPEEDUP = 10
_LARGE_BODY = 2**16


class Manner(Enum):
    """How soon a connection has asked again. Each has its own pace, so a storm delays no other."""

    NEW = "new"
    HASTY = "hasty"
    POLITE = "polite"

    @staticmethod
    def of(answered_at: float | None, now: float) -> "Manner":
        if answered_at is None:
            return Manner.NEW
        return Manner.HASTY if now - answered_at < _POLITE_WAIT else Manner.POLITE


class Pace:
    """A leaky bucket that is measured in seconds."""

    def __init__(self, allowance: float = _ALLOWANCE) -> None:
        self._allowance = allowance
        self._due_at = -math.inf

    def add(self, seconds: float, now: float, most: float = _LONGEST) -> float:
        """Return by how much the bucket is over its allowance, which is at most `most`."""
        over = min(most, max(self._due_at - now, -self._allowance) + seconds)
        self._due_at = max(self._due_at, now + over)
        return max(0.0, over)


class Pacing:
    """Decides how long each answer is delayed."""

    def __init__(self, standings: Standings) -> None:
        self._standings = standings
        self._answers = defaultdict[tuple[Standing, Manner, bool], Pace](Pace)
        self._bodies = defaultdict[Standing, Pace](Pace)

    def delay(
        self, standing: Standing, manner: Manner, is_futile: bool, size: int, now: float
    ) -> float:
        """`size` is that of the body. A futile request, such as a refused one, is always paced."""
        if not (is_futile or self._standings.has_rival(standing, now)):
            return 0
        turn = (_PER_REFUSAL if is_futile else _PER_CALL) + size / _BYTES_PER_SECOND
        if manner is Manner.POLITE:
            turn /= _POLITE_SPEEDUP
        most = min(_LONGEST, _MOST_TURNS * max(turn, _PER_REFUSAL))
        delay = self._answers[standing, manner, is_futile].add(turn, now, most)
        # Answers that left together would bring all their clients back together.
        return delay if delay < most else most * random.uniform(0.5, 1.5)

    def note_refused_body(self, standing: Standing, size: int, now: float) -> None:
        self._bodies[standing].add(size / _BYTES_PER_SECOND, now)

    def check_body(self, standing: Standing, manner: Manner, size: float, now: float) -> None:
        """Refuse a large body unread, if the tenant has had us parse too many in vain."""
        if size > _LARGE_BODY and manner is Manner.HASTY and self._bodies[standing].add(0, now):
            message = "this tenant sends large requests again without waiting for Retry-After"
            raise ProxyError(429, message, cause=Cause.UNSENT)
