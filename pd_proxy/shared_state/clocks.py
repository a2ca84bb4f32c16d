"""Telling how late another worker's event is, although its clock has nothing to do with ours.

Each worker says its time now and then. The least difference that we have seen between that and
our own time on hearing it is that of a message without delay. No I/O.
"""

import math

from msgspec import Struct

from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part

_INTERVAL = 1.0
# Two clocks may run so far apart in that time.
_DRIFT = 0.001


class Reading(Struct, frozen=True, array_like=True):
    now: float
    started: float


class Clocks(Part[Reading]):
    name, schema = "clock", Reading

    def __init__(self, now: float) -> None:
        self._said = Reading(-math.inf, now)
        self._offsets: dict[Worker, float] = {}
        self._ages: dict[Worker, float] = {}

    def offset(self, worker: Worker) -> float:
        """Return what to add to one of its times. An unknown worker's are all long ago."""
        return self._offsets.get(worker, -math.inf)

    def oldest_first(self) -> list[Worker]:
        return sorted(self._ages, key=self._ages.__getitem__, reverse=True)

    def say(self, now: float) -> Reading:
        if now >= self._said.now + _INTERVAL:
            self._said = Reading(now, self._said.started)
        return self._said

    def hear(self, worker: Worker, said: Reading, now: float) -> None:
        self._offsets[worker] = min(now - said.now, self._offsets.get(worker, math.inf) + _DRIFT)
        self._ages[worker] = said.now - said.started

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._offsets.pop(worker, None)
        self._ages.pop(worker, None)
