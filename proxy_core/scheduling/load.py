"""What each rank is working on, and the sums over nodes and groups that policies choose by.

Sums are kept until a rank changes, so a decision looks at each node and not at each rank.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

from proxy_core.scheduling.prefixes import RecentPrefixes

BY_TURN = attrgetter("last_turn")
BY_REQUESTS = attrgetter("requests", "last_turn")
BY_TOKENS = attrgetter("tokens", "last_turn")


class RankLoad:
    __slots__ = (
        "_of_others",
        "cache",
        "ceiling",
        "last_turn",
        "node",
        "own_requests",
        "past_work",
        "place",
        "requests",
        "tokens",
    )
    node: "EndpointLoad"

    def __init__(self, place: Any = None) -> None:
        self.place = place  # how its owner reaches it
        self.own_requests = 0
        # These two include what other front doors have sent.
        self.requests = self.tokens = 0
        self.ceiling = math.inf  # the tokens at which it is nearly full
        self.last_turn = 0.0
        self.past_work = 0.0  # tokens, for the `prefix` policy
        self.cache = RecentPrefixes()
        self._of_others = (0, 0)

    def add(self, requests: int, tokens: int) -> None:
        self.own_requests += requests
        self.requests += requests
        self.tokens += tokens
        self.node.changed()

    def set_load_of_others(self, requests: int, tokens: int) -> None:
        """A report says nothing of our own requests, so it cannot erase one that it missed."""
        (old_requests, old_tokens), self._of_others = self._of_others, (requests, tokens)
        self.requests += requests - old_requests
        self.tokens += tokens - old_tokens
        self.node.changed()

    def set_ceiling(self, tokens: float) -> None:
        self.ceiling = tokens
        self.node.changed()


class Charge:
    """One request on one rank's books, until released."""

    __slots__ = ("_is_open", "rank", "tokens")

    def __init__(self, rank: RankLoad, tokens: int) -> None:
        self.rank, self.tokens, self._is_open = rank, tokens, True
        rank.add(1, tokens)

    def grow(self, tokens: int) -> None:
        if self._is_open:
            self.tokens += tokens
            self.rank.add(0, tokens)

    def release(self) -> None:
        if self._is_open:
            self._is_open = False
            self.rank.add(-1, -self.tokens)


class EndpointLoad:
    """The ranks behind one address. Its `__dict__` holds only what is worked out from them."""

    __slots__ = ("__dict__", "group", "ranks", "slots")

    def __init__(self, slots: int = 0) -> None:
        self.slots = slots or math.inf  # our own requests at once, on each rank
        self.ranks: Sequence[RankLoad] = ()
        self.group = GroupLoad()
        self.group.nodes.append(self)

    def set_ranks(self, ranks: Sequence[RankLoad]) -> None:
        self.ranks = ranks
        for position, rank in enumerate(ranks):
            rank.node = self
            if rank.last_turn <= 0:
                # First turns alternate between nodes, and every later round keeps that order.
                rank.last_turn = position / len(ranks) - 1
        self.changed()

    def join(self, group: "GroupLoad") -> None:
        self.changed()
        self.group.nodes.remove(self)
        self.group = group
        group.nodes.append(self)
        self.changed()

    def changed(self) -> None:
        self.__dict__.clear()
        self.group.__dict__.clear()

    @cached_property
    def choices(self) -> list[RankLoad]:
        """The ranks with a free slot. Those that are nearly full count only if all are."""
        free = [rank for rank in self.ranks if rank.own_requests < self.slots]
        return [rank for rank in free if rank.tokens < rank.ceiling] or free

    @cached_property
    def has_room(self) -> bool:
        return bool(self.choices) and self.choices[0].tokens < self.choices[0].ceiling

    @cached_property
    def next_in_turn(self) -> RankLoad:
        return min(self.choices, key=BY_TURN)

    @cached_property
    def least_asked(self) -> RankLoad:
        return min(self.choices, key=BY_REQUESTS)

    @cached_property
    def lightest(self) -> RankLoad:
        return min(self.choices, key=BY_TOKENS)


class GroupLoad:
    """Nodes whose ranks step together."""

    __slots__ = ("__dict__", "__weakref__", "nodes")

    def __init__(self) -> None:
        self.nodes: list[EndpointLoad] = []

    @cached_property
    def heaviest(self) -> int:
        return max([rank.tokens for node in self.nodes for rank in node.ranks])

    @cached_property
    def streams(self) -> int:
        return sum([rank.requests for node in self.nodes for rank in node.ranks])
