"""Starting only a few of the tenants' requests in each turn of the event loop.

A request needs about ten turns for its first token. If a flood could start hundreds of requests in
one turn, each of those turns would take long. With short turns we serve as many requests, and the
tenant that gives way last goes first.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy_core.errors import Cause, ProxyError
from proxy_core.exchange.standing import BYTES_PER_REQUEST, Rank, Standing
from registry import clock

# In small requests. Turns that streams have made long start more, or none would get far.
_PER_TURN, _PER_SECOND = 4, 500
# Longer turns cost less CPU, so a tenant has them once it has been alone for so many seconds.
_PER_TURN_ALONE, _ALONE_AFTER = 32, 60.0
_LONGEST_WAIT = 3.0
_OVERLOADED = "this proxy is overloaded: it has had no CPU to start this request for seconds"


class _Waiter(NamedTuple):
    may_start: asyncio.Future[bool]
    work: float
    since: float


@dataclass(slots=True)
class _Line:
    """One tenant's requests that wait."""

    waiters: deque[_Waiter] = field(default_factory=deque)
    started: float = 0  # the work that it has started, while any line was waiting


class Turnstile:
    """The foremost tenant never waits here."""

    def __init__(self) -> None:
        self._left: float = _PER_TURN_ALONE
        self._last: Standing | None = None
        self._shared_at = -math.inf
        self._lines: dict[Standing, _Line] = {}

    def admits(self, standing: Standing, body_size: int) -> bool:
        """If not, the request must `wait`."""
        if standing is not self._last:
            if self._last:
                self._shared_at = clock.now()
            self._last = standing
        if standing.is_foremost:
            return True
        if self._lines or self._left <= 0:
            return False
        self._left -= 1 + body_size / BYTES_PER_REQUEST
        return True

    async def wait(self, standing: Standing, body_size: int) -> None:
        loop, now = asyncio.get_running_loop(), clock.now()
        if not self._lines:
            loop.call_soon(self._turn, now)
        if standing not in self._lines:
            # It has saved nothing up while it had nothing waiting.
            peers = (one for one in self._lines if one.priority == standing.priority)
            level = min((self._lines[one].started / one.weight for one in peers), default=0)
            self._lines[standing] = _Line(started=level * standing.weight)
        waiter = _Waiter(loop.create_future(), 1 + body_size / BYTES_PER_REQUEST, now)
        self._lines[standing].waiters.append(waiter)
        if not await waiter.may_start:
            raise ProxyError(429, _OVERLOADED, cause=Cause.UNSENT)

    def _turn(self, last_at: float) -> None:
        now, lines = clock.now(), self._lines
        least = _PER_TURN if now - self._shared_at < _ALONE_AFTER else _PER_TURN_ALONE
        self._left = max(least, _PER_SECOND * (now - last_at))
        while lines and self._left > 0:
            self._left -= self._answer(min(lines, key=self._rank), True)
        for standing, line in list(lines.items()):
            while line.waiters and line.waiters[0].since < now - _LONGEST_WAIT:
                self._answer(standing, False)
        if lines:
            asyncio.get_running_loop().call_soon(self._turn, now)

    def _rank(self, standing: Standing) -> Rank:
        return standing.rank(self._lines[standing].started)

    def _answer(self, standing: Standing, may_start: bool) -> float:
        """Answer the tenant's oldest request, and return the work that this starts."""
        line = self._lines[standing]
        waiter = line.waiters.popleft()
        if not line.waiters:
            del self._lines[standing]
        if waiter.may_start.cancelled():
            return 0
        waiter.may_start.set_result(may_start)
        work = waiter.work if may_start else 0
        line.started += work
        return work
