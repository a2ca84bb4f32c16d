"""Which of the members that could take a request gets it."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Protocol

from proxy_core.members.engine import Member


class Policy(Protocol):
    def pick(self, candidates: Sequence[Member]) -> Member: ...


class RoundRobin:
    def pick(self, candidates: Sequence[Member]) -> Member:
        # Not a cursor: that skips members when requests differ in who could take them.
        return min(candidates, key=attrgetter("last_turn"))


POLICIES: dict[str, Callable[[], Policy]] = {"round-robin": RoundRobin}
