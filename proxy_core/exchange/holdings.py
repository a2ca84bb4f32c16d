"""Sharing body memory or descriptors between tenants. No I/O.

1. A request that finds no room takes it from requests whose tenants give way before its own, the
   newest first. They get a 429. None is turned away unless that makes enough room.
2. A request whose reply has begun is committed, and keeps what it has.
3. So once committed requests hold half of the limit, a tenant must leave headroom: for each
   priority above its own, and for its peers if it is over its share. Requests that are in the
   headroom then give way too.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator

from proxy_core.errors import ProxyError
from proxy_core.exchange.standing import Rank, Standing, in_order_of_giving_way

# As parts of the limit. With three priorities, they add up to a half at most.
_FOR_EACH_PRIORITY, _FOR_PEERS = 0.2, 0.1


class Holder:
    """One request of a tenant. Release it at its end."""

    __slots__ = ("_holdings", "_interrupt", "is_committed", "refusal", "standing")

    def __init__(self, standing: Standing, interrupt: Callable[[ProxyError], object]) -> None:
        """`interrupt` stops the request, if it has to give way."""
        self.standing, self.is_committed = standing, False
        self.refusal: ProxyError | None = None  # set once it has given way
        self._interrupt: Callable[[ProxyError], object] | None = interrupt
        self._holdings: set[Holdings] = set()
        standing.note_open(1)

    def take(self, holdings: "Holdings", more: int, limit: int) -> bool:
        """Return whether it has got so much more, for which others may have given way."""
        self._holdings.add(holdings)
        return holdings.take(self, more, limit)

    def commit(self, is_stream: bool) -> bool:
        """Call this before the client is sent anything. Return False if it has given way."""
        self.is_committed = True
        for holdings in self._holdings:
            if holdings.is_tight:
                holdings.commit(self, is_stream)
        return not self.refusal

    def give_way(self, refusal: ProxyError) -> None:
        self.refusal, interrupt = refusal, self._interrupt
        self.release()
        if interrupt:
            interrupt(refusal)

    def release(self) -> None:
        if self._interrupt:
            self._interrupt = None
            self.standing.note_open(-1)
            for holdings in self._holdings:
                holdings.release(self)
            self._holdings = set()


class Holdings:
    """What the tenants' requests hold of one resource.

    Below half of the limit no one gives way, so we sort the requests by tenant only above it.
    """

    def __init__(self, refusal: Callable[[], ProxyError]) -> None:
        self.total = 0
        self.is_tight = False  # from when half is passed until nothing is held
        self._refusal = refusal
        self._limit = 0  # the latest that we were given
        self._unsorted = defaultdict[Holder, int](int)
        self._used = defaultdict[Standing, int](int)
        self._uncommitted = defaultdict[Standing, dict[Holder, int]](dict)  # the oldest first
        self._committed: dict[Holder, int] = {}
        self._committed_total = 0

    def has_room(self, standing: Standing, more: int, limit: int) -> bool:
        """Whether a tenant could have so much more, if need be at the cost of others."""
        self._limit = limit
        return 2 * (self.total + more) <= limit or self._to_turn_away(standing, more) is not None

    def take(self, holder: Holder, more: int, limit: int) -> bool:
        self._limit = limit
        if 2 * (self.total + more) > limit:
            if (others := self._to_turn_away(holder.standing, more)) is None:
                return False
            for other in others:
                other.give_way(self._refusal())
            self.is_tight = True
        if more:
            self._unsorted[holder] += more
        self.total += more
        return True

    def commit(self, holder: Holder, is_stream: bool) -> None:
        if amount := self._uncommitted[holder.standing].pop(holder, 0):
            self._add_committed(holder, amount)
        # A whole reply is gone in a moment, so no one gives way for it.
        if is_stream:
            self._sort()
            self._keep_headroom()

    def release(self, holder: Holder) -> None:
        self.total -= self._unsorted.pop(holder, 0)
        if self.is_tight:
            committed = self._committed.pop(holder, 0)
            amount = committed + self._uncommitted[holder.standing].pop(holder, 0)
            self._committed_total -= committed
            self._used[holder.standing] -= amount
            self.total -= amount
            self.is_tight = bool(self.total)

    def _sort(self) -> None:
        self.is_tight = True
        for holder, amount in self._unsorted.items():
            self._used[holder.standing] += amount
            if holder.is_committed:
                self._add_committed(holder, amount)
            else:
                held = self._uncommitted[holder.standing]
                held[holder] = held.get(holder, 0) + amount
        self._unsorted.clear()

    def _add_committed(self, holder: Holder, amount: int) -> None:
        self._committed[holder] = self._committed.get(holder, 0) + amount
        self._committed_total += amount

    def _keep_headroom(self) -> None:
        while 2 * self._committed_total > self._limit:
            over = [one for one in self._used if self.total > self._ceiling(one, self._used[one])]
            if not (first := next(self._in_order(over), None)):
                return
            first[1].give_way(self._refusal())

    def _to_turn_away(self, standing: Standing, more: int) -> list[Holder] | None:
        """Return the requests that must give way for so much more, or None if it cannot fit."""
        self._sort()
        used = self._used[standing] + more
        lacking, others = self.total + more - self._ceiling(standing, used), list[Holder]()
        if lacking <= 0:
            return others
        own = standing.rank(used)
        before_it = [one for one, held in self._used.items() if one.rank(held) > own]
        for rank, other in self._in_order(before_it):
            if rank <= own:
                break
            others.append(other)
            if (lacking := lacking - self._uncommitted[other.standing][other]) <= 0:
                return others
        return None

    def _in_order(self, standings: list[Standing]) -> Iterator[tuple[Rank, Holder]]:
        newest_first = {one: reversed(self._uncommitted[one].items()) for one in standings}
        return in_order_of_giving_way(newest_first, self._used)

    def _ceiling(self, standing: Standing, used: int) -> float:
        """Return the total up to which a tenant that uses so much may fill the resource."""
        if 2 * self._committed_total <= self._limit:
            return self._limit
        part = 1 - _FOR_EACH_PRIORITY * standing.priorities_above
        if standing.share < 1 and used > standing.share * (part - _FOR_PEERS) * self._limit:
            part -= _FOR_PEERS
        return part * self._limit


def refusal_in(error: BaseException | None) -> ProxyError | None:
    """A request gives way by being cancelled, with its refusal as the message."""
    if isinstance(error, asyncio.CancelledError) and error.args:
        return error.args[0] if isinstance(error.args[0], ProxyError) else None
    return None


def go_on_with(refusal: ProxyError | None) -> ProxyError:
    """Call this in a cancelled task. It stays cancelled, unless that was for the refusal alone."""
    task = asyncio.current_task()
    if not (refusal and task and task.cancelling()) or task.uncancel():
        del task  # it keeps the error, and the cycle through this frame would keep the prompt
        raise asyncio.CancelledError
    return refusal
