"""What one worker knows of the others, and what it tells them. No I/O.

1. Only a worker's latest snapshot counts. An older one, or a repeat, changes nothing.
2. A worker is lost once it has been silent for a while in which we would have heard it. So while
   we lack the store, we lose no one behind it.
3. A lost worker may still be serving. We name it until it is back or replaced, or a day has passed.
4. The store keeps a gone worker's snapshot until it has one of ours from after we heard that.
"""

import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Raw, msgpack

from pd_proxy.doors.messages import End, Snapshot, Unreadable, Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import BEAT, LOST_AFTER, Contact, Touch

log = logging.getLogger(__name__)

NAMED_FOR = 86400.0
_MOST_LOST, _MOST_ENDED, _MOST_UNDER_WAY = 256, 1024, 256


@dataclass(slots=True)
class _Other:
    worker: Worker
    number: int = 0
    heard_at: float = -math.inf
    parts: dict[str, Raw] = field(default_factory=dict)


class _Sent(NamedTuple):
    number: int
    at: float
    said: list[Any]
    deletions: int  # how many were due then


class View:
    """Passes each snapshot's parts to those that merge them."""

    def __init__(self, me: Worker) -> None:
        self.me = me
        self.contact = Contact()
        self.touch = self.contact.touch
        self.number_back = 0  # of our latest snapshot that has come back
        self._parts: dict[str, tuple[Part[Any], msgpack.Decoder[Any]]] = {}
        self._live: dict[str, _Other] = {}
        self._lost: dict[str, _Other] = {}
        self._ended: dict[str, None] = {}
        self._to_delete: list[str] = []
        self._deleted = 0
        self._under_way: deque[_Sent] = deque(maxlen=_MOST_UNDER_WAY)
        self._last: tuple[float, dict[str, Raw]] = -math.inf, {}
        self._may_speak = False

    def add(self, part: Part[Any]) -> None:
        """Add all parts before the first snapshot is heard."""
        self._parts[part.name] = part, msgpack.Decoder(part.schema)

    @property
    def others(self) -> list[Worker]:
        """The live workers, without this one."""
        return [one.worker for one in self._live.values()]

    @property
    def count_of_others(self) -> int:
        return len(self._live)

    def live(self, worker_id: str) -> Worker | None:
        return other.worker if (other := self._live.get(worker_id)) else None

    def lost(self, now: float) -> dict[Worker, float]:
        """Return each lost worker, with the seconds since it was heard."""
        return {one.worker: now - one.heard_at for one in self._lost.values()}

    def say(
        self, number: int, now: float, is_urgent: bool = False, end: End | None = None
    ) -> Snapshot | None:
        """Return our next snapshot, if one is due."""
        is_waking = self.touch(now) is Touch.WAKING
        if not self._may_speak:
            return None
        said = [part.say(now) for part, _ in self._parts.values()]
        parts = {
            name: Raw(msgpack.encode(one)) for name, one in zip(self._parts, said, strict=True)
        }
        last_at, last = self._last
        if parts == last and now < last_at + BEAT and not (is_urgent or is_waking or end):
            return None
        self._last = now, parts
        self._under_way.append(_Sent(number, now, said, self._deleted + len(self._to_delete)))
        return Snapshot(self.me, parts, end)

    def hear_kept(self, number: int, snapshot: Snapshot, age: float, now: float) -> None:
        """Call this with each snapshot that the store has kept, and then `note_connected`."""
        if (worker_id := snapshot.worker.id) == self.me.id:
            return
        was_live = worker_id in self._live
        try:
            self.hear(number, snapshot, now, age)
        finally:
            # After an outage all snapshots are old, so by rule 2 this is only for strangers.
            if age > LOST_AFTER and not was_live and (other := self._live.get(worker_id)):
                self._lose(other, now)

    def note_connected(self) -> None:
        self.contact.note_connected()
        # Something may have been missed between an earlier snapshot and its return.
        self._under_way.clear()
        self._may_speak, self._last = True, (-math.inf, {})

    def hear(self, number: int, snapshot: Snapshot, now: float, age: float = 0) -> None:
        """Raises Unreadable if a part cannot be read. The other parts are heard all the same."""
        worker = snapshot.worker
        other = self._live.get(worker.id) or self._lost.get(worker.id) or _Other(worker)
        if worker.id in self._ended or number <= other.number:
            return
        is_news = worker.id not in self._live and not (snapshot.end or age > LOST_AFTER)
        if is_news and (worker.door_id != self.me.door_id or worker.id in self._lost):
            log.info("%s is in touch", _label(worker))
        self._lost.pop(worker.id, None)
        self._live[worker.id] = other
        before, other.parts = other.parts, snapshot.parts
        other.number, other.heard_at, fault = number, now - age, ""
        for name, (part, decoder) in self._parts.items():
            if (raw := snapshot.parts.get(name)) is not None and raw != before.get(name):
                try:
                    said = decoder.decode(raw)
                except ValueError as error:
                    fault = f"its part {name!r} cannot be read: {error}"
                else:
                    part.hear(worker, said, now)
        if snapshot.end:
            self._forget(other, snapshot.end is End.LEFT, now)
            self._end(worker.id)
        if fault:
            raise Unreadable("malformed", fault)

    def hear_own(self, number: int, now: float) -> list[str]:
        """One of our snapshots is back. Return the workers whose snapshots the store can drop."""
        sent = None
        while self._under_way and self._under_way[0].number <= number:
            sent = self._under_way.popleft()
        if not (sent and sent.number == number and self.contact.note_back(sent.at, now)):
            return []
        self.number_back = number
        self._lose_the_silent(sent.at, now)
        for (part, _), said in zip(self._parts.values(), sent.said, strict=True):
            part.hear_own(said, now)
        if not self.contact.is_connected:
            return []
        due, self._deleted = sent.deletions - self._deleted, sent.deletions
        deletions, self._to_delete = self._to_delete[:due], self._to_delete[due:]
        return deletions

    def _lose_the_silent(self, heard_until: float, now: float) -> None:
        contact, since = self.contact, heard_until - LOST_AFTER
        for other in [one for one in self._live.values() if one.heard_at < since]:
            if other.worker.door_id == self.me.door_id:
                is_lost = contact.with_siblings_since < since
            else:
                is_lost = contact.is_connected and contact.current_since < since
            if is_lost:
                log.warning(
                    "%s is lost: it has been silent for %g s", _label(other.worker), LOST_AFTER
                )
                self._lose(other, now)
        if self._lost:
            live = self.me, *self.others
            for position, other in enumerate(reversed(list(self._lost.values()))):
                is_replaced = any(_replaces(one, other.worker) for one in live)
                if is_replaced or position >= _MOST_LOST or other.heard_at < now - NAMED_FOR:
                    del self._lost[other.worker.id]
                    self._to_delete.append(other.worker.id)

    def _lose(self, other: _Other, now: float) -> None:
        self._forget(other, False, now)
        self._lost[other.worker.id] = other

    def _forget(self, other: _Other, has_left: bool, now: float) -> None:
        del self._live[other.worker.id]
        other.parts = {}
        for part, _ in self._parts.values():
            part.forget(other.worker, has_left, now)

    def _end(self, worker_id: str) -> None:
        self._to_delete.append(worker_id)
        self._ended[worker_id] = None
        if len(self._ended) > _MOST_ENDED:
            del self._ended[next(iter(self._ended))]


def _replaces(live: Worker, lost: Worker) -> bool:
    if live.door_id == lost.door_id:
        return live.number == lost.number
    return (live.door, live.host) == (lost.door, lost.host)


def _label(worker: Worker) -> str:
    return f"worker {worker.number} of the front door {worker.door}"
