"""One worker's quota of one limit, and the slots that its requests take from it. No I/O.

1. A worker says how many slots it holds. It uses fewer from the moment that it decides to.
2. It uses more only once that snapshot has come back, and as far as the others' leave room. Of two
   workers that want the same slot, at least one has then heard the other. So the sum always fits.
3. One free slot admits a request of several sequences. But that needs all the free slots that it
   could use, or else every worker would admit one such request at the same time.
"""

import asyncio
from collections.abc import Callable
from typing import Protocol

from pd_proxy.doors.division import Stake, desire_for
from pd_proxy.doors.holdings import Outlook

# Long enough for a worker that has died to be forgotten.
_LONGEST_WAIT = 8.0
# A pre-empted request releases its slot a moment after another has asked for it.
_SHORTEST_WAIT = 0.04
# A worker that does not answer in this time is taken to use what it last said.
_WAIT_FOR_USERS = 1.0


class Keeper(Protocol):
    """What a quota needs of the worker."""

    @property
    def is_cut_off(self) -> bool: ...

    def look(self, now: float) -> None:
        """Void all quotas, if we have been out of touch."""

    def was_frozen_since(self, since: float, now: float) -> bool:
        """Say whether the others may have given us up meanwhile."""

    def note_change(self, quota: "Quota") -> None: ...

    def ask(self, quota: "Quota", slot: "Slot", now: float) -> None:
        """Have the slot wait."""


class Slot:
    """One request's part of a limit. Always release it. Releasing it twice is harmless."""

    __slots__ = ("_quota", "_settled", "asked_at", "count", "deadline", "is_granted", "since")

    def __init__(self, quota: "Quota", count: int, since: float, deadline: float) -> None:
        self.count, self.since, self.deadline = count, since, deadline
        self.is_granted, self.asked_at = False, 0
        self._quota: Quota | None = quota  # None once it has been refused or released
        self._settled: asyncio.Event | None = None

    @property
    def is_waiting(self) -> bool:
        return self._quota is not None and not self.is_granted

    async def granted(self) -> bool:
        """Wait while another worker hands an idle slot over. False means that there is none."""
        if self.is_waiting:
            self._settled = self._settled or asyncio.Event()
            await self._settled.wait()
        return self.is_granted

    def may_be_lost(self, now: float) -> bool:
        """Say whether we were frozen for so long that another worker may have it now."""
        quota = self._quota
        return bool(quota and quota.limit and quota._keeper.was_frozen_since(self.since, now))

    def release(self) -> None:
        quota, self._quota = self._quota, None
        if quota:
            quota.give_back(self)
            self._wake()

    def _wake(self) -> None:
        if self._settled:
            self._settled.set()


class Quota:
    """Get one from `Quotas.of`, and keep it for as long as the limit exists."""

    def __init__(self, key: int, keeper: Keeper) -> None:
        self.key, self.limit = key, 0
        self.used = self.asked = 0  # by our own requests
        self.held = self.usable = 0
        self.waiting: dict[Slot, None] = {}
        self._on_change: Callable[[], None] = lambda: None  # of `taken`
        self._keeper = keeper
        self._elsewhere = 0  # the slots that we could not get
        self._peak = self._last_peak = 0  # of what we have needed
        self._back = 0  # what we hold, by the snapshots that have come back
        self._under_way: list[tuple[int, int]] = []  # by the number of each one that holds more

    @property
    def taken(self) -> int:
        """The slots that one more request could not have."""
        return self.used + self.asked + self._elsewhere

    @property
    def is_confirmed(self) -> bool:
        return not self._under_way

    @property
    def is_last_share(self) -> bool:
        """Whether our door can use only what it had when it lost the store."""
        return self._keeper.is_cut_off

    def set_limit(self, limit: int) -> None:
        """0 is no limit."""
        if limit != self.limit:
            self.limit, self._elsewhere = limit, 0
            self.void()
            self._keeper.note_change(self)
            if not limit:
                self._grant(list(self.waiting))
            self._on_change()

    def watch(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change

    def take(self, count: int, now: float, patience: float = _LONGEST_WAIT) -> Slot:
        slot = Slot(self, count, now, now + patience)
        if not self.limit:
            self.used, slot.is_granted = self.used + count, True
        else:
            self._keeper.look(now)
            self._peak = max(self._peak, self.used + self.asked + count)
            if self.asked or self.used + count > min(self.usable, self.limit - self._elsewhere):
                self._keeper.ask(self, slot, now)
            else:
                self.used, slot.is_granted = self.used + count, True
                self._keeper.note_change(self)
        self._on_change()
        return slot

    # The rest is for `Slot` and `Quotas`.

    def give_back(self, slot: Slot) -> None:
        if slot.is_granted:
            self.used -= slot.count
        else:
            self.asked -= slot.count
            del self.waiting[slot]
        if self.limit:
            self._keeper.note_change(self)
        self._on_change()

    def add_waiting(self, slot: Slot, asked_at: int) -> None:
        self.waiting[slot], slot.asked_at = None, asked_at
        self.asked += slot.count

    def stake(self) -> Stake:
        peak = max(self._peak, self._last_peak, self.used + self.asked)
        asked_at = next(iter(self.waiting)).asked_at if self.waiting else 0
        desired, asked = desire_for(peak, self.limit), min(self.asked, self.limit)
        return Stake(self.limit, max(self.held, self.used), desired, self.used, asked, asked_at)

    def age_demand(self) -> None:
        self._peak, self._last_peak = self.used + self.asked, self._peak

    def void(self) -> None:
        self.held = self.usable = self._back = 0
        self._under_way = []

    def hold(self, slots: int, number: int) -> None:
        """Rule 1. The snapshot with this number will be the first to say so."""
        if slots > self.held:
            # While none comes back, one number is as good as another.
            self._under_way[7:] = [(number, slots)]
        elif slots < self.held:
            self.usable, self._back = min(self.usable, slots), min(self._back, slots)
            self._under_way = [(at, min(its, slots)) for at, its in self._under_way]
        self.held = slots

    def note_back(self, number: int) -> None:
        while self._under_way and self._under_way[0][0] <= number:
            self._back = self._under_way.pop(0)[1]

    def admit(self, outlook: Outlook) -> None:
        """Rules 2 and 3."""
        self.usable = max(self.usable, min(self._back, outlook.vacant))
        used, admitted = self.used, []
        for slot in self.waiting:
            if self.usable <= used or self.usable < min(used + slot.count, outlook.unused):
                break
            admitted.append(slot)
            used += slot.count
        self._grant(admitted)

    def refuse(self, is_full: bool, have_heard: Callable[[int], bool], now: float) -> bool:
        """Return whether any was refused. `have_heard` says if the users have heard it ask."""
        asked = self.asked
        for slot in list(self.waiting):
            waited = now - slot.since
            is_sure = is_full and (waited >= _WAIT_FOR_USERS or have_heard(slot.asked_at))
            if now >= slot.deadline or (is_sure and waited >= _SHORTEST_WAIT):
                slot.release()
        return self.asked < asked

    def set_elsewhere(self, slots: int) -> bool:
        """Return whether that has made room."""
        before, self._elsewhere = self._elsewhere, slots
        if slots != before:
            self._on_change()
        return slots < before

    def add_elsewhere(self, slots: int) -> bool:
        return self.set_elsewhere(self._elsewhere + slots)

    def _grant(self, slots: list[Slot]) -> None:
        for slot in slots:
            del self.waiting[slot]
            self.asked, self.used = self.asked - slot.count, self.used + slot.count
            slot.is_granted = True
            slot._wake()
