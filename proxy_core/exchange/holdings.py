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

    __slots__ = ("_holdings", "_interrupt", "refusal", "standing")

    def __init__(self, standing: Standing, interrupt: Callable[[ProxyError], object]) -> None:
        """`interrupt` stops the request, if it has to give way."""
        self.standing = standing
        self.refusal: ProxyError | None = None  # set once it has given way
        self._interrupt: Callable[[ProxyError], object] | None = interrupt
        self._holdings: set[Holdings] = set()
        standing.note_open(1)

    def take(self, holdings: "Holdings", more: int) -> None:
        """Call this right after `has_room` has said yes. Others may have to give way."""
        self._holdings.add(holdings)
        holdings.take(self, more)

    def commit(self) -> None:
        """Call this before the client is sent a whole reply."""
        for holdings in self._holdings:
            holdings.commit(self)

    def commit_stream(self) -> bool:
        """A stream keeps what it has for long. Return False if it has given way already."""
        self.commit()
        for holdings in self._holdings:
            holdings.keep_headroom()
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
            while self._holdings:
                self._holdings.pop().release(self)


class Holdings:
    """What the tenants' requests hold of one resource."""

    def __init__(self, refusal: Callable[[], ProxyError]) -> None:
        self.total = 0
        self._refusal = refusal
        self._limit = 0  # the latest that we were given
        self._used = defaultdict[Standing, int](int)
        self._uncommitted = defaultdict[Standing, dict[Holder, int]](dict)  # the oldest first
        self._committed: dict[Holder, int] = {}
        self._committed_total = 0

    def has_room(self, standing: Standing, more: int, limit: int) -> bool:
        """Whether a tenant can have so much more, if need be at the cost of others."""
        self._limit = limit
        return 2 * (self.total + more) <= limit or self._to_turn_away(standing, more) is not None

    def take(self, holder: Holder, more: int) -> None:
        standing = holder.standing
        if 2 * (self.total + more) > self._limit:
            for other in self._to_turn_away(standing, more) or ():
                other.give_way(self._refusal())
        held = self._uncommitted[standing]
        held[holder] = held.get(holder, 0) + more
        self._used[standing] += more
        self.total += more

    def commit(self, holder: Holder) -> None:
        if amount := self._uncommitted[holder.standing].pop(holder, 0):
            self._committed[holder] = amount
            self._committed_total += amount

    def release(self, holder: Holder) -> None:
        if amount := self._committed.pop(holder, 0):
            self._committed_total -= amount
        else:
            amount = self._uncommitted[holder.standing].pop(holder, 0)
        self._used[holder.standing] -= amount
        self.total -= amount

    def keep_headroom(self) -> None:
        while 2 * self._committed_total > self._limit:
            over = [one for one in self._used if self.total > self._ceiling(one, self._used[one])]
            if not (first := next(self._in_order(over), None)):
                return
            first[1].give_way(self._refusal())

    def _to_turn_away(self, standing: Standing, more: int) -> list[Holder] | None:
        """Return the requests that must give way for so much more, or None if it cannot fit."""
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
        raise asyncio.CancelledError
    return refusal
