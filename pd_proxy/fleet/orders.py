"""What operators have ordered, in a form that any two workers can merge. No I/O.

1. There is one order for each key, and the one with the latest stamp wins.
2. A new order is stamped later than all that its writer has heard of. Its clock is also no less
   than the time of day. That decides only between writers that never heard of each other.
3. A step that follows from an order keeps that order's clock, and so never beats a later order.
4. An order that has ended stays, so that an old copy cannot bring it back. Beyond a bound the
   oldest are forgotten, and the horizon moves past them. Whoever lacks an order from before its
   horizon has seen it end.
5. What a state file held without a stamp is undated, and any order beats it.
6. The counts of pauses only grow.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum, StrEnum
from typing import NamedTuple

from msgspec import Struct, structs

from pd_proxy.admission.pause import Pause

EVERY_DEPLOYMENT = ""
MOST_IN_FORCE = 8192
_MOST_ENDED = 256
_MOST_COUNTS = 1024
_UNDATED = 0


class Kind(StrEnum):
    ADD = "add"
    DRAIN = "drain"
    REMOVE = "remove"
    PAUSE = "pause"  # it has no address
    UNPAUSE = "unpause"  # a member that was away at /resume is to be resumed when it is back


class Stage(IntEnum):
    """How far a pause has got. gate.py has the rules."""

    HOLDING = 1
    COUNTED = 2
    SEALED = 3  # the engines are being told, or have been
    RESUMING = 4
    # With these two it has ended.
    RESUMED = 5
    GIVEN_UP = 6  # some engine has failed to resume, so none is waited for


class Key(NamedTuple):
    kind: Kind
    address: str = ""
    deployment: str = EVERY_DEPLOYMENT


class Stamp(NamedTuple):
    clock: int
    step: int
    writer: str


class Order(Struct, frozen=True, omit_defaults=True):
    key: Key
    in_force: bool
    stamp: Stamp = Stamp(_UNDATED, 0, "")
    role: str = ""  # of an added member
    spec: str = ""  # likewise
    home: str = ""  # the deployment in which the writer had a drained or removed member
    stage: Stage | None = None
    pause: Pause | None = None


class Count(NamedTuple):
    """Two numbers of pauses. They rise with each pause, but not always by one."""

    counted: int = 0
    sealed: int = 0

    def at_least(self, other: "Count") -> "Count":
        return Count(max(self.counted, other.counted), max(self.sealed, other.sealed))


class Edition(Struct, frozen=True):
    """All the orders at one moment. Workers that agree have equal editions."""

    orders: list[Order] = []
    counts: dict[str, Count] = {}
    horizon: int = 0


class Orders:
    """One worker's copy."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._orders: dict[Key, Order] = {}
        self._counts: dict[str, Count] = {}
        self._horizon = 0
        self._edition: Edition | None = None

    def edition(self) -> Edition:
        """This is the same object until something changes."""
        if not self._edition:
            orders = [self._orders[key] for key in sorted(self._orders)]
            self._edition = Edition(orders, dict(sorted(self._counts.items())), self._horizon)
        return self._edition

    def get(self, key: Key) -> Order | None:
        return self._orders.get(key)

    def governing(self, key: Key) -> Order | None:
        """Return the later of the order for that deployment and the one for all, if in force."""
        both = self._orders.get(key), self._orders.get(Key(key.kind, key.address))
        latest = max(filter(None, both), key=lambda order: order.stamp, default=None)
        return latest if latest and latest.in_force else None

    def of_kind(self, kind: Kind) -> Iterator[Order]:
        return (order for order in self.edition().orders if order.key.kind is kind)

    def in_force(self, kind: Kind) -> list[Order]:
        return [order for order in self.of_kind(kind) if order.in_force]

    def count(self, deployment: str) -> Count:
        return self._counts.get(deployment, Count())

    @property
    def most_pauses(self) -> int:
        return max((count.counted for count in self._counts.values()), default=0)

    def give(self, orders: Iterable[Order], time_of_day: float) -> None:
        latest = max((order.stamp.clock for order in self._orders.values()), default=0)
        clock = max(latest + 1, self._horizon + 1, int(time_of_day * 1000))
        self._put(structs.replace(one, stamp=Stamp(clock, 0, self._writer)) for one in orders)

    def amend(self, order: Order, **changes: object) -> None:
        stamp = Stamp(order.stamp.clock, order.stamp.step + 1, self._writer)
        self._put([structs.replace(order, stamp=stamp, **changes)])

    def adopt(self, orders: Iterable[Order]) -> None:
        """Take in what a state file has held without stamps."""
        self._put(structs.replace(one, stamp=Stamp(_UNDATED, 0, self._writer)) for one in orders)

    def date_the_undated(self) -> None:
        """Call this while in touch with the others, whose horizon we then know."""
        stamp = Stamp(self._horizon + 1, 0, self._writer)
        if undated := [one for one in self._orders.values() if one.stamp.clock == _UNDATED]:
            self._put(structs.replace(one, stamp=stamp) for one in undated)

    def count_up_to(self, deployment: str, count: Count) -> None:
        if (higher := count.at_least(before := self.count(deployment))) != before:
            self._counts[deployment], self._edition = higher, None
            if len(self._counts) > _MOST_COUNTS:
                del self._counts[min(self._counts, key=lambda name: (self._counts[name], name))]

    def merge(self, theirs: Edition) -> None:
        keys, ours, horizon = {order.key for order in theirs.orders}, self._orders, self._horizon
        news = [one for one in theirs.orders if one.key in ours or not _is_before(one, horizon)]
        for key in ours.keys() - keys:
            if _is_before(ours[key], theirs.horizon):
                del ours[key]
                self._edition = None
        if theirs.horizon > horizon:
            self._horizon, self._edition = theirs.horizon, None
        self._put(news)
        for deployment, count in theirs.counts.items():
            self.count_up_to(deployment, count)

    def _put(self, orders: Iterable[Order]) -> None:
        for order in orders:
            if not (before := self._orders.get(order.key)) or order.stamp > before.stamp:
                self._orders[order.key], self._edition = order, None
        if not self._edition:
            self._forget_the_oldest()

    def _forget_the_oldest(self) -> None:
        # An ended order may be what overrules one for all deployments, or the other way round.
        subjects = {key[:2] for key, order in self._orders.items() if order.in_force}
        ended = sorted((o.stamp, key) for key, o in self._orders.items() if key[:2] not in subjects)
        for stamp, key in ended[:-_MOST_ENDED]:
            del self._orders[key]
            self._horizon = max(self._horizon, stamp.clock)


def _is_before(order: Order, horizon: int) -> bool:
    return _UNDATED < order.stamp.clock <= horizon
