"""Dividing counted limits among workers, so that an ordinary request reads only memory. No I/O.

quota.py says when a worker may use a slot, and division.py who should hold which. This file keeps
all of one worker's quotas in step with what it hears:

1. Where a request waits, here or elsewhere, we act at once. Otherwise shares move slowly.
2. A worker that does not answer a request for a slot keeps what it holds, until it does or is lost.
3. After a freeze, or when we are back in touch, our quotas are void until they are confirmed again.
4. While we are cut off, our door divides its last share, and never more.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable
from functools import partial
from weakref import WeakValueDictionary

import xxhash

from pd_proxy.doors.division import NO_STAKE, Stake
from pd_proxy.doors.holdings import Holding, Holdings, Outlook
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.quota import Quota, Slot
from pd_proxy.doors.touch import FRESH_FOR, Touch
from pd_proxy.doors.view import View

_SILENT_AFTER = 0.3
# So many limits are reviewed at a time, which bounds the cost of a large fleet.
_REVIEW_INTERVAL, _MOST_REVIEWED = 0.25, 128
# Demand is remembered for one or two of these.
_DEMAND_INTERVAL = 2.0


def key_of(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass"))


class Quotas(Part[Holding]):
    """All the limits of one worker."""

    name, schema = "quotas", Holding

    def __init__(self, view: View, hurry: Callable[[], None], has_siblings: bool) -> None:
        self._view, self._hurry, self._has_siblings = view, hurry, has_siblings
        self._others = Holdings(view.me.id)
        self._quotas: WeakValueDictionary[int, Quota] = WeakValueDictionary()
        self._subscribers: list[Callable[[], None]] = []
        self._stakes: dict[int, Stake] = {}  # those that we list
        self._touch = Touch.STARTING
        self._spoke_at, self._thawed_at = math.inf, -math.inf
        self._number, self._holds_more = 0, False
        self._published: list[Holding] = []  # our latest snapshot that came back through the store
        self._last_of_door: list[Holding] | None = None  # from when we lost the store

        # The keys to look at: for the next snapshot, at the next review, and when one is back.
        self._changed: set[int] = set()
        self._stale: dict[int, None] = {}
        self._unconfirmed: set[int] = set()
        self._asking: set[int] = set()
        self._is_all_changed = self._has_more_room = False
        self._reviewed_at = self._aged_at = -math.inf

        # Our requests for slots, on the logical clock: the latest, the latest that is back, and the
        # latest that all should have answered.
        self._asked_at = self._asked_back = self._asked_long_ago = 0
        self._recent_asks: deque[tuple[float, int]] = deque()
        self._is_late = False

    def of(self, name: str) -> Quota:
        """Return the same quota for the same name, for as long as anyone keeps it."""
        key = key_of(name)
        return self._quotas.get(key) or self._quotas.setdefault(key, Quota(key, self))

    def subscribe(self, on_room: Callable[[], None]) -> None:
        """It is called when the others have left us more of some limit."""
        self._subscribers.append(on_room)

    # What a quota calls.

    @property
    def is_cut_off(self) -> bool:
        return self._touch is Touch.CUT_OFF

    def look(self, now: float) -> None:
        if now > self._spoke_at + FRESH_FOR:
            self._spoke_at = self._thawed_at = now
        if (touch := self._view.touch(now)) is self._touch:
            return
        before, self._touch = self._touch, touch
        if touch is Touch.WAKING or before is Touch.CUT_OFF:
            for quota in self._quotas.values():
                quota.void()
        if touch is Touch.CURRENT:
            self._last_of_door = None
        elif touch is Touch.CUT_OFF and self._last_of_door is None:
            self._last_of_door = self._published + self._others.of_door()
        self._set_reach(self._others.silent)

    def was_frozen_since(self, since: float, now: float) -> bool:
        self.look(now)
        return since < self._thawed_at

    def note_change(self, quota: Quota) -> None:
        self._changed.add(quota.key)
        if self._is_asked_for(quota.key):
            self._hurry()

    def ask(self, quota: Quota, slot: Slot, now: float) -> None:
        self._asked_at = max([self._asked_at, *(s.asked_at for s in self._others.heard.values())])
        self._asked_at += 1
        quota.add_waiting(slot, self._asked_at)
        outlook = self._update(quota.key)
        # Requests for which no one has a slot must not make us speak hundreds of times a second.
        if not (outlook and slot.is_waiting and (outlook.is_full or quota.used >= outlook.unused)):
            self._hurry()

    # What the view calls.

    def say(self, now: float) -> Holding:
        self.look(now)
        self._spoke_at = now
        self._note_silence(now)
        for key in self._due(now):
            if (outlook := self._update(key)) and key in self._asking:
                have_heard = partial(self._others.users_have_heard, key)
                if self._quotas[key].refuse(outlook.is_full, have_heard, now):
                    self._update(key)
        self._number, self._holds_more = self._number + self._holds_more, False
        others = self._others
        heard = {worker: said.asked_at for worker, said in others.heard.items() if said.asked_at}
        place = others.places[self._view.me.id]
        said = Holding(self._number, place, dict(self._stakes), self._asked_at, heard)
        if self._touch is Touch.CUT_OFF and not self._has_siblings:
            self.hear_own(said, now)
        self._tell_of_room()
        return said

    def hear(self, worker: Worker, said: Holding, now: float) -> None:
        self.look(now)
        before = self._others.heard.get(worker.id)
        self._is_all_changed |= not before or before.place != said.place
        is_in_reach = worker.id not in self._others.beyond_reach
        for key, old, new in self._others.hear(worker.id, said):
            if old.held != new.held or old.desired != new.desired or old.limit != new.limit:
                self._stale[key] = None
            if key in self._asking or new.asked > old.asked or new.asked_at > old.asked_at:
                self._update_at_once(key)
            elif is_in_reach and (quota := self._quotas.get(key)) and quota.limit:
                self._has_more_room |= quota.add_elsewhere(new.needed - old.needed)
        self._tell_of_room()

    def hear_own(self, said: Holding, now: float) -> None:
        self.look(now)
        self._asked_back = said.asked_at
        if self._touch is Touch.CURRENT:
            self._published = [said]
        unconfirmed, self._unconfirmed = self._unconfirmed, set()
        for key in unconfirmed:
            if quota := self._quotas.get(key):
                quota.note_back(said.number)
                self._update_at_once(key)
        self._tell_of_room()

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._others.forget(worker.id)
        self._is_all_changed = True
        self._hurry()

    def _due(self, now: float) -> set[int]:
        """Return the keys to look at for the next snapshot."""
        keys, self._changed = self._changed | self._asking, set()
        if now >= self._aged_at + _DEMAND_INTERVAL:
            self._aged_at = now
            for key in (listed := keys | self._stakes.keys()):
                if quota := self._quotas.get(key):
                    quota.age_demand()
            self._stale |= dict.fromkeys(listed)
        if now >= self._reviewed_at + _REVIEW_INTERVAL:
            self._reviewed_at = now
            for key in list(itertools.islice(self._stale, _MOST_REVIEWED)):
                del self._stale[key]
                keys.add(key)
        if self._is_all_changed:
            keys.update(self._quotas, self._stakes)
            self._is_all_changed = False
        return keys

    def _update_at_once(self, key: int) -> Outlook | None:
        held = self._held(key)
        outlook = self._update(key)
        if self._held(key) != held and self._is_asked_for(key):
            self._hurry()
        return outlook

    def _update(self, key: int) -> Outlook | None:
        """Hold our share, and admit the requests that we can. Return None if we have no limit."""
        self._stakes.pop(key, None)
        self._asking.discard(key)
        if not ((quota := self._quotas.get(key)) and quota.limit):
            # The others would otherwise leave us an even share.
            if any(stake.desired for stake in self._others.stakes.get(key, {}).values()):
                self._stakes[key] = NO_STAKE
            return None
        outlook = self._others.outlook(key, quota.stake())
        self._holds_more |= outlook.share > quota.held
        quota.hold(outlook.share, self._number + 1)
        quota.admit(outlook)
        within_reach = min(outlook.unwanted, quota.usable) if self._is_late else outlook.unwanted
        self._has_more_room |= quota.set_elsewhere(quota.limit - within_reach)
        stake, even = quota.stake(), self._others.even_share(key, quota.limit)
        if stake.desired or stake.held != even or outlook.must_be_listed:
            self._stakes[key] = stake
        if quota.waiting:
            self._asking.add(key)
        if not quota.is_confirmed:
            self._unconfirmed.add(key)
        return outlook

    def _held(self, key: int) -> int | None:
        """What we list, if anything."""
        return stake.held if (stake := self._stakes.get(key)) else None

    def _is_asked_for(self, key: int) -> bool:
        if key in self._asking:
            return True
        stakes, absent = self._others.stakes.get(key), self._others.beyond_reach
        return bool(stakes and any(it.asked for who, it in stakes.items() if who not in absent))

    def _note_silence(self, now: float) -> None:
        recent, me = self._recent_asks, self._view.me.id
        if self._asked_at > (recent[-1][1] if recent else self._asked_long_ago):
            recent.append((now, self._asked_at))
        while recent and recent[0][0] <= now - _SILENT_AFTER:
            self._asked_long_ago = recent.popleft()[1]
        due, heard = self._asked_long_ago, self._others.heard
        silent = frozenset(worker for worker, said in heard.items() if said.heard.get(me, 0) < due)
        if (silent, self._asked_back < due) != (self._others.silent, self._is_late):
            self._is_late = self._asked_back < due
            self._set_reach(silent)

    def _set_reach(self, silent: frozenset[str]) -> None:
        self._others.set_reach(silent, self._last_of_door)
        self._is_all_changed = True

    def _tell_of_room(self) -> None:
        if self._has_more_room:
            self._has_more_room = False
            for on_room in self._subscribers:
                on_room()
