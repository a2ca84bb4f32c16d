"""What all workers know of one deployment's weights, apart from the count of pauses. No I/O.

1. The secret follows from an origin, which is handed only to a worker that its sender has heard.
   So it lasts as long as some worker runs, and a service that starts afresh gets a new one.
2. Workers see an engine halt at different times, or not at all. So each counts for itself, and the
   weights are named by all the counts. Each count is merged by taking the greater. A name is
   therefore newer than every halt that its user has seen, and all workers come to the same one.
3. Two groups of workers that did not know of each other may have counted different pauses. Their
   meeting counts as a halt.
"""

import hashlib
import math

from msgspec import Struct, msgpack

from pd_proxy.kv.origin import NO_ORIGIN, Origin

_MOST_WITNESSES = 128
# Workers that start together may each begin an origin. No pause fits into so short a time.
_TIME_TO_SETTLE = 2.0


class Said(Struct, frozen=True, omit_defaults=True):
    origin: Origin = NO_ORIGIN
    halts: dict[str, int] = {}  # by the worker that saw them
    greets: tuple[str, ...] = ()  # the workers that lack the origin
    names: tuple[str, ...] = ()  # of the weights that have been used, two at most


class WeightsRecord:
    """One worker's copy."""

    def __init__(self, me: str, key: bytes) -> None:
        self.secret = b""  # until we have an origin
        self.halts = ""  # stands for all the counts, if there are any
        self.names: tuple[str, ...] = ()
        self._me, self._key = me, key
        self._origin = self._greatest = NO_ORIGIN
        self._taken_at = math.inf
        self._counts: dict[str, int] = {}
        self._halts_seen = 0
        self._others: dict[str, Said] = {}

    def note_halts(self, seen: int) -> None:
        """`seen` is the number of halts that our own probes have shown."""
        if seen != self._halts_seen:
            self._halts_seen = seen
            self._set_counts(self._counts | {self._me: self._counts.get(self._me, 0) + 1})

    def note_name(self, name: str) -> None:
        if name not in self.names and len(self.names) < 2:
            self.names = tuple(sorted((*self.names, name)))

    def say(self, is_current: bool, now: float) -> Said:
        others = self._others.items()
        is_first = is_current and not (self._origin or any(said.origin for _, said in others))
        if is_first or len(self._counts) > _MOST_WITNESSES + len(others):
            self._take_origin(self._greatest.successor(), now)
        greets = tuple(worker for worker, said in others if said.origin < self._origin)
        return Said(self._origin, self._counts, greets, self.names)

    def hear(self, worker: str, said: Said, now: float) -> bool:
        """Return whether one of the two lacks the other's origin."""
        self._others[worker] = said
        self._greatest = max(self._greatest, said.origin)
        is_news = said.origin != self._origin
        if said.origin > self._origin and self._me in said.greets:
            self._take_origin(said.origin, now)
            # What the others have already said will not be heard again.
            for earlier in self._others.values():
                self._merge(earlier)
        self._merge(said)
        return is_news

    def has_origin_of(self, said: Said) -> bool:
        """If so, it was said since the service began."""
        return bool(said.origin) and said.origin == self._origin

    def forget(self, worker: str) -> None:
        self._others.pop(worker, None)

    def _merge(self, said: Said) -> None:
        if not self.has_origin_of(said):
            return
        if more := {one: n for one, n in said.halts.items() if n > self._counts.get(one, 0)}:
            self._set_counts(self._counts | more)
        for name in said.names:
            self.note_name(name)

    def _take_origin(self, origin: Origin, now: float) -> None:
        may_know_more = bool(self._counts) or now > self._taken_at + _TIME_TO_SETTLE
        self._origin, self._taken_at = origin, now
        self._greatest = max(self._greatest, origin)
        self.secret = origin.secret(self._key, "")
        self._set_counts({self._me: 1} if may_know_more else {})

    def _set_counts(self, counts: dict[str, int]) -> None:
        self._counts = counts
        every = msgpack.encode((self._origin, sorted(counts.items())))
        self.halts = hashlib.blake2s(every, digest_size=8).hexdigest() if counts else ""
