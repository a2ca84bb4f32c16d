"""Who gives way when a proxy runs out of body memory, descriptors or CPU. No I/O.

There is one rule, `Standing.rank`: the lowest priority gives way first, and within it the tenant
that uses the most for its weight. Clients without a valid key are strangers, who give way before
every tenant.
"""

import heapq
import math
import operator
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Rank = tuple[int, float]

# A tenant counts as active for this long after its last request.
_ACTIVE_SECONDS = 60.0
# A body of this size takes about as much CPU as all else in a request.
BYTES_PER_REQUEST = 2**18


@dataclass(eq=False, slots=True)
class Standing:
    """One tenant's place among the others, and how busy it keeps us."""

    priority: int = sys.maxsize  # a lower number goes first
    weight: float = 1.0
    priorities_above: int = 0  # how many higher ones are in use
    share: float = 1.0  # its part of the weights at its priority
    is_foremost: bool = False  # it goes before every other tenant, whatever they use
    open_requests: int = 0
    work: float = 0  # the CPU that it has ever asked for, in small requests
    seen_at: float = -math.inf

    def rank(self, used: float) -> Rank:
        """The highest rank gives way first."""
        return self.priority, used / self.weight

    def note_request(self, now: float) -> None:
        self.work += 1
        self.seen_at = now

    def note_bytes(self, size: int) -> None:
        self.work += size / BYTES_PER_REQUEST

    def note_open(self, more: int) -> None:
        self.open_requests += more


class Standings:
    """Each tenant's standing, which outlasts a reload. Without tenants, no one has any."""

    def __init__(self) -> None:
        self.strangers = Standing(priorities_above=1)
        self.by_tenant: dict[str, Standing] = {}

    def configure(self, tenants: Mapping[str, tuple[int, float]]) -> None:
        """Each tenant has a priority and a weight."""
        totals = dict.fromkeys(sorted(priority for priority, _ in tenants.values()), 0.0)
        for priority, weight in tenants.values():
            totals[priority] += weight
        self.by_tenant = {name: self.by_tenant.get(name) or Standing() for name in tenants}
        for name, one in self.by_tenant.items():
            one.priority, one.weight = tenants[name]
            one.priorities_above = list(totals).index(one.priority)
            one.share = one.weight / totals[one.priority]
            one.is_foremost = not one.priorities_above and one.share == 1

    def __iter__(self) -> Iterator[Standing]:
        return iter((*self.by_tenant.values(), self.strangers))

    def has_rival(self, standing: Standing, now: float) -> bool:
        """Whether a higher priority is in use, or another tenant of its own priority is active."""
        return bool(standing.priorities_above) or any(
            one.open_requests or now - one.seen_at < _ACTIVE_SECONDS
            for one in self.by_tenant.values()
            if one is not standing and one.priority == standing.priority
        )


def in_order_of_giving_way(
    held: Mapping[Standing, Iterable[tuple[T, float]]], used: Mapping[Standing, float]
) -> Iterator[tuple[Rank, T]]:
    """Merge what the tenants can give up, each in its own order and with its amount.

    Each item comes with the rank that its tenant has once the items before it are gone.
    """

    def ranked(standing: Standing) -> Iterator[tuple[Rank, T]]:
        left = used[standing]
        for item, amount in held[standing]:
            yield standing.rank(left), item
            left -= amount

    return heapq.merge(*map(ranked, held), key=operator.itemgetter(0), reverse=True)
