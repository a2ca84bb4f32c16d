"""Which of the members that could take a request gets it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from proxy_core.members.engine import Member


class Policy(Protocol):
    def pick(self, candidates: Sequence[Member]) -> Member: ...


class RoundRobin:
    def __init__(self) -> None:
        self._cursor = -1

    def pick(self, candidates: Sequence[Member]) -> Member:
        self._cursor = (self._cursor + 1) % len(candidates)
        return candidates[self._cursor]


POLICIES: dict[str, Callable[[], Policy]] = {"round-robin": RoundRobin}
