"""For how long no other worker's unread KV can poison what is cached under shared secrets. No I/O.

1. Each worker keeps promising that none of its KV, offered or yet to be offered, expires unread
   within its horizon. It names the decoders for which it can promise only less.
2. A message can be delayed for any time, and clocks cannot be compared. So each worker repeats the
   latest time that it has heard from each other one. A promise counts from that time of ours.
3. A promise counts only if we hear all the workers that its maker hears. So whoever uses the
   secrets has everyone's promise, and everyone knows of it.
4. A newcomer therefore cannot begin before we have heard it, and nothing that it then offers
   expires within `SHORTEST_LEASE`.
"""

import math
from dataclasses import dataclass, field

from msgspec import Struct

SHORTEST_LEASE = 1.0
_MOST_DEPARTED = 1024


class Promise(Struct, frozen=True, array_like=True):
    at: float  # by its maker's clock
    heard: dict[str, float]  # the latest `at` of each other worker
    horizon: float
    shorter: dict[str, float]  # the seconds for those decoders


@dataclass(slots=True)
class _Trust:
    """What one worker's promise comes to, by our clock."""

    until: float = -math.inf
    due_at: float = -math.inf  # a worker that is well has made another by then
    shorter: dict[str, float] = field(default_factory=dict)


class Promises:
    """Those that the others have made about one set of secrets."""

    def __init__(self, me: str) -> None:
        self._me = me
        self._latest: dict[str, Promise] = {}
        self._trust: dict[str, _Trust] = {}
        self._departed: dict[str, None] = {}
        self._sum: _Trust | None = None

    def make(self, horizon: float, shorter: dict[str, float], now: float) -> Promise:
        heard = {worker: one.at for worker, one in self._latest.items()}
        return Promise(now, heard, horizon, shorter)

    def shortest_horizon(self) -> float:
        return min([one.horizon for one in self._latest.values()], default=math.inf)

    def until(self, decoder: str) -> float:
        every = self._of_all()
        return min(every.until, every.shorter.get(decoder, math.inf))

    def are_fresh(self, decoder: str, now: float) -> bool:
        """Say whether they can be expected to outlast a request that is sent now."""
        return now < min(self._of_all().due_at, self.until(decoder))

    def note_heard(self, worker: str, promise: Promise, now: float) -> None:
        if worker not in self._trust:
            until = min(self._of_all().until, now + SHORTEST_LEASE)
            self._trust[worker], self._sum = _Trust(until, until), None
        self._latest[worker] = promise

    def rely_on(self, worker: str, promise: Promise) -> None:
        """The promise is about our secrets, and we know all that its maker has retired."""
        if (since := promise.heard.get(self._me)) is not None and self.hear_all_of(promise):
            shorter = {decoder: since + seconds for decoder, seconds in promise.shorter.items()}
            trust = _Trust(since + promise.horizon, since + promise.horizon / 2, shorter)
            self._trust[worker], self._sum = trust, None

    def hear_all_of(self, promise: Promise) -> bool:
        strangers = promise.heard.keys() - self._latest.keys() - {self._me}
        return all(one in self._departed for one in strangers)

    def forget(self, worker: str, is_harmless: bool) -> None:
        """If we know it to have done no harm, others may go on naming it for a while."""
        del self._latest[worker], self._trust[worker]
        self._sum = None
        if is_harmless:
            self._departed[worker] = None
        if len(self._departed) > _MOST_DEPARTED:
            del self._departed[next(iter(self._departed))]

    def start_afresh(self) -> None:
        """We have other secrets now, of which nothing has been promised."""
        self._trust, self._sum = {worker: _Trust() for worker in self._trust}, None
        self._departed.clear()

    def _of_all(self) -> _Trust:
        if not self._sum:
            self._sum = every = _Trust(math.inf, math.inf)
            for one in self._trust.values():
                every.until = min(every.until, one.until)
                every.due_at = min(every.due_at, one.due_at)
                for decoder, until in one.shorter.items():
                    every.shorter[decoder] = min(until, every.shorter.get(decoder, math.inf))
        return self._sum
