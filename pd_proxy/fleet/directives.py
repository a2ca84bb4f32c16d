"""What operators have directed, in a form that any two workers can merge. No I/O.

1. There is one directive for each key, and the one with the latest stamp wins.
2. A new directive is stamped later than all that its writer has heard of. Its clock is also no less
   than the time of day. That decides only between writers that never heard of each other.
3. A step that follows from a directive keeps its clock, and so never beats a later directive.
4. A directive that has ended stays, so that an old copy cannot bring it back. Beyond a bound the
   oldest are forgotten, and the horizon moves past them. Whoever lacks a directive from before its
   horizon has seen it end.
5. What a state file held without a stamp is undated, and any directive beats it.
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


class Directive(Struct, frozen=True, omit_defaults=True):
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
    """All the directives at one moment. Workers that agree have equal editions."""

    directives: list[Directive] = []
    counts: dict[str, Count] = {}
    horizon: int = 0


class Directives:
    """One worker's copy."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._directives: dict[Key, Directive] = {}
        self._counts: dict[str, Count] = {}
        self._horizon = 0
        self._edition: Edition | None = None

    def edition(self) -> Edition:
        """This is the same object until something changes."""
        if not self._edition:
            directives = [self._directives[key] for key in sorted(self._directives)]
            self._edition = Edition(directives, dict(sorted(self._counts.items())), self._horizon)
        return self._edition

    def get(self, key: Key) -> Directive | None:
        return self._directives.get(key)

    def governing(self, key: Key) -> Directive | None:
        """Return the later of the one for that deployment and the one for all, if in force."""
        both = self._directives.get(key), self._directives.get(Key(key.kind, key.address))
        latest = max(filter(None, both), key=lambda directive: directive.stamp, default=None)
        return latest if latest and latest.in_force else None

    def of_kind(self, kind: Kind) -> Iterator[Directive]:
        return (directive for directive in self.edition().directives if directive.key.kind is kind)

    def in_force(self, kind: Kind) -> list[Directive]:
        return [directive for directive in self.of_kind(kind) if directive.in_force]

    def count(self, deployment: str) -> Count:
        return self._counts.get(deployment, Count())

    @property
    def most_pauses(self) -> int:
        return max((count.counted for count in self._counts.values()), default=0)

    def give(self, directives: Iterable[Directive], time_of_day: float) -> None:
        latest = max((directive.stamp.clock for directive in self._directives.values()), default=0)
        clock = max(latest + 1, self._horizon + 1, int(time_of_day * 1000))
        self._put(structs.replace(one, stamp=Stamp(clock, 0, self._writer)) for one in directives)

    def amend(self, directive: Directive, **changes: object) -> None:
        stamp = Stamp(directive.stamp.clock, directive.stamp.step + 1, self._writer)
        self._put([structs.replace(directive, stamp=stamp, **changes)])

    def adopt(self, directives: Iterable[Directive]) -> None:
        """Take in what a state file has held without stamps."""
        self._put(
            structs.replace(one, stamp=Stamp(_UNDATED, 0, self._writer)) for one in directives
        )

    def date_the_undated(self) -> None:
        """Call this while in touch with the others, whose horizon we then know."""
        stamp = Stamp(self._horizon + 1, 0, self._writer)
        if undated := [one for one in self._directives.values() if one.stamp.clock == _UNDATED]:
            self._put(structs.replace(one, stamp=stamp) for one in undated)

    def count_up_to(self, deployment: str, count: Count) -> None:
        if (higher := count.at_least(before := self.count(deployment))) != before:
            self._counts[deployment], self._edition = higher, None
            if len(self._counts) > _MOST_COUNTS:
                del self._counts[min(self._counts, key=lambda name: (self._counts[name], name))]

    def merge(self, theirs: Edition) -> None:
        keys, ours, horizon = (
            {directive.key for directive in theirs.directives},
            self._directives,
            self._horizon,
        )
        news = [one for one in theirs.directives if one.key in ours or not _is_before(one, horizon)]
        for key in ours.keys() - keys:
            if _is_before(ours[key], theirs.horizon):
                del ours[key]
                self._edition = None
        if theirs.horizon > horizon:
            self._horizon, self._edition = theirs.horizon, None
        self._put(news)
        for deployment, count in theirs.counts.items():
            self.count_up_to(deployment, count)

    def _put(self, directives: Iterable[Directive]) -> None:
        for directive in directives:
            if (
                not (before := self._directives.get(directive.key))
                or directive.stamp > before.stamp
            ):
                self._directives[directive.key], self._edition = directive, None
        if not self._edition:
            self._forget_the_oldest()

    def _forget_the_oldest(self) -> None:
        # An ended directive may be what overrules one for all deployments, or the other way round.
        subjects = {key[:2] for key, directive in self._directives.items() if directive.in_force}
        ended = sorted(
            (o.stamp, key) for key, o in self._directives.items() if key[:2] not in subjects
        )
        for stamp, key in ended[:-_MOST_ENDED]:
            del self._directives[key]
            self._horizon = max(self._horizon, stamp.clock)


def _is_before(directive: Directive, horizon: int) -> bool:
    return _UNDATED < directive.stamp.clock <= horizon
