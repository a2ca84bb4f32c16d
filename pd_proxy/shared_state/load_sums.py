"""Summing the load that other workers have put on each rank. No I/O.

Requests and sequences decide whether there is room, so a change in them is passed on at once.
Every open stream's tokens grow all the time, so their growth is passed on only when asked.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

from proxy_core.scheduling.load import NO_LOAD, Load

K = TypeVar("K", bound=Hashable)
# The fields of a `Load`. A plain tuple is decoded much faster.
Figures = tuple[int, int, int]
_NOTHING = 0, 0, 0


class LoadSums(Generic[K]):
    """`set_load` gets a rank's key, and the sum over all other workers."""

    def __init__(self, set_load: Callable[[K, Load], None]) -> None:
        self._set_load = set_load
        self._heard: dict[str, Mapping[K, Figures]] = {}
        self._sums: dict[K, list[int]] = {}
        self._grown: set[K] = set()

    def of(self, key: K) -> Load:
        return Load(*sums) if (sums := self._sums.get(key)) else NO_LOAD

    def hear(self, worker: str, said: Mapping[K, Figures]) -> bool:
        """An empty `said` forgets the worker. Return whether any sequence has ended."""
        before, has_ended = self._heard.pop(worker, {}), False
        if said:
            self._heard[worker] = said
        for key, new in said.items():
            old = before.get(key, _NOTHING)
            if new[0] != old[0] or new[1] != old[1]:
                has_ended |= self._count(key, old, new)
            elif new[2] != old[2]:
                self._sums[key][2] += new[2] - old[2]
                self._grown.add(key)
        for key in before.keys() - said.keys():
            has_ended |= self._count(key, before[key], _NOTHING)
        return has_ended

    def pass_on_tokens(self) -> None:
        for key in self._grown:
            self._set_load(key, self.of(key))
        self._grown.clear()

    def _count(self, key: K, old: Figures, new: Figures) -> bool:
        requests, sequences, tokens = self._sums.pop(key, _NOTHING)
        load = Load(
            requests + new[0] - old[0], sequences + new[1] - old[1], tokens + new[2] - old[2]
        )
        if load.requests:
            self._sums[key] = list(load)
        self._set_load(key, load)
        return new[1] < old[1]
