"""What operators have done to adapters, in a form that any two workers can merge. No I/O.

An adapter's name can stand for one set of weights after another. Engines do not tell those apart,
and do not all change at the same moment. So:

1. Each change gives the adapter a new version, and both legs of a request get a salt that names it.
2. While the engines are being told, requests for the adapter wait.
3. An attempt that has yet to send its decode leg begins anew after a change.
4. A stream is not resumed after a change.
5. If the engines may differ after a change, the adapter is refused until another makes them agree.
6. Of two records of one adapter in one deployment, the later wins.
"""

from collections.abc import Iterable
from enum import IntEnum

from msgspec import Struct, structs

from proxy_core.endpoints.adapters import Outcome, Result

_MOST = 1024


class Stage(IntEnum):
    """A record only moves on. Its writer's word beats the guess of one that has lost the writer."""

    CHANGING = 1
    MIXED = 2
    AGREED = 3


class Adapter(Struct, frozen=True, array_like=True):
    """The latest change of one adapter in one deployment."""

    deployment: str
    name: str
    clock: int  # in milliseconds, and no less than the time of day
    writer: str
    stage: Stage
    version: str  # "" if no change has reached an engine
    was_replaced: bool  # the engines may have KV of other weights under this name

    def after(self, results: list[Result], before: "Adapter | None", unloads: bool) -> "Adapter":
        """Return the record once the engines have answered."""
        alive = [one for one in results if one.outcome is not Outcome.DOWN]
        # An engine that had nothing to unload is as the others are now.
        if all(one.outcome is Outcome.DONE or (unloads and one.status == 404) for one in alive):
            if any(one.outcome is Outcome.DONE for one in alive):
                return structs.replace(self, stage=Stage.AGREED)
            if alive:
                before = before and structs.replace(before, stage=Stage.AGREED)
        elif any(one.outcome is not Outcome.REFUSED for one in alive):
            return structs.replace(self, stage=Stage.MIXED)
        # Nothing has changed, so the caches and the open streams are as good as they were.
        if not before:
            return structs.replace(self, stage=Stage.AGREED, version="", was_replaced=False)
        stage = max(before.stage, Stage.MIXED)
        return structs.replace(before, clock=self.clock, writer=self.writer, stage=stage)


class Adapters:
    """One worker's copy of the records."""

    def __init__(self, writer: str) -> None:
        self._writer = writer
        self._by_key: dict[tuple[str, str], Adapter] = {}
        self.records: list[Adapter] = []  # this is the same object until something changes

    def get(self, deployment: str, name: str) -> Adapter | None:
        return self._by_key.get((deployment, name))

    def of(self, deployment: str) -> dict[str, Adapter]:
        return {one.name: one for one in self.records if one.deployment == deployment}

    def begin(self, deployment: str, name: str, replaces: bool, time_of_day: float) -> Adapter:
        before = self.get(deployment, name)
        clock = max(int(time_of_day * 1000), before.clock + 1 if before else 0)
        replaces = replaces or bool(before and before.version)
        version = f"{clock} {self._writer}"
        record = Adapter(deployment, name, clock, self._writer, Stage.CHANGING, version, replaces)
        self.merge([record])
        return record

    def give_up(self, records: Iterable[Adapter]) -> None:
        """Whoever was making these changes has gone, and may have told only some engines."""
        self.merge(structs.replace(one, stage=max(one.stage, Stage.MIXED)) for one in records)

    def merge(self, records: Iterable[Adapter]) -> None:
        for one in records:
            before = self.get(one.deployment, one.name)
            if not before or _order(one) > _order(before):
                self._by_key[one.deployment, one.name] = one
        by_worth = sorted(self._by_key.values(), key=_worth)
        for one in by_worth[:-_MOST]:
            del self._by_key[one.deployment, one.name]
        if by_worth[-_MOST:] != self.records:
            self.records = by_worth[-_MOST:]


def _order(record: Adapter) -> tuple[int, str, Stage, bool]:
    # A change that came to nothing has the earlier version again, and beats a guess about it.
    is_undone = record.version != f"{record.clock} {record.writer}"
    return record.clock, record.writer, record.stage, is_undone


def _worth(record: Adapter) -> tuple[bool, int, str, str]:
    return record.stage is not Stage.AGREED, record.clock, record.deployment, record.name
