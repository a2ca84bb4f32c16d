"""What the other workers hold of each limit, and what that leaves for us. No I/O.

A snapshot lists only the limits that its worker has had a use for lately, or of which it holds
something else than its even share. So thousands of idle limits cost nothing.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from pd_proxy.doors.division import NO_STAKE, Place, Stake, divide, places_of
from pd_proxy.doors.messages import door_id_in

# Limits with the same key modulo this give their remainders to the same workers.
_TURNS = 240


class Holding(Struct, frozen=True, array_like=True):
    """One worker's snapshot."""

    number: int  # it rises whenever the worker holds more of something
    place: Place
    stakes: dict[int, Stake]  # by the limit's key
    asked_at: int  # its latest request for a slot, on a logical clock
    heard: dict[str, int]  # the `asked_at` of each other worker, as far as it has heard

    def held(self, key: int, limit: int) -> int:
        stake = self.stakes.get(key)
        return stake.held if stake else self.place.even_share(limit, key % _TURNS)


class Outlook(NamedTuple):
    """How one limit stands for us."""

    share: int  # that we should hold
    vacant: int  # the slots that no other worker holds
    unused: int  # those that no other worker uses, and that we could get
    unwanted: int  # those of them that no other worker asks for
    is_full: bool  # all are in use, or else beyond our door's reach
    must_be_listed: bool  # a worker with another limit would mistake our even share


class Holdings:
    """Workers that are `silent`, or that we are cut off from, keep what they hold."""

    def __init__(self, me: str) -> None:
        self.heard: dict[str, Holding] = {}
        self.stakes: dict[int, dict[str, Stake]] = {}  # by key, and then by worker
        self.places = places_of([me])
        self.silent: frozenset[str] = frozenset()
        self.beyond_reach: frozenset[str] = frozenset()  # the silent, and those behind a cut
        self._me, self._door = me, door_id_in(me)
        # While we are cut off: the last of our door's snapshots that we know the store to have had.
        self._last_of_door: list[Holding] | None = None
        # By limit and turn: the even shares that all should hold, and those that they say they do.
        self._even: dict[tuple[int, int], tuple[dict[str, int], dict[str, int]]] = {}

    def hear(self, worker: str, said: Holding) -> list[tuple[int, Stake, Stake]]:
        """Return the key of each stake that has changed, with the old one and the new one."""
        before, self.heard[worker] = self.heard.get(worker), said
        if not before or before.place != said.place:
            self._regroup()
        return self._note_stakes(worker, before.stakes if before else {}, said.stakes)

    def forget(self, worker: str) -> None:
        if before := self.heard.pop(worker, None):
            self._note_stakes(worker, before.stakes, {})
            self._regroup()

    def of_door(self) -> list[Holding]:
        return [said for worker, said in self.heard.items() if worker.startswith(self._door)]

    def set_reach(self, silent: frozenset[str], last_of_door: list[Holding] | None) -> None:
        self.silent, self._last_of_door = silent, last_of_door
        self._regroup()

    def even_share(self, key: int, limit: int) -> int:
        return self.places[self._me].even_share(limit, key % _TURNS)

    def users_have_heard(self, key: int, asked_at: int) -> bool:
        """Say whether all who use the limit have spoken since they heard that request of ours."""
        users = (worker for worker, stake in self.stakes.get(key, {}).items() if stake.used)
        return all(self.heard[worker].heard.get(self._me, 0) >= asked_at for worker in users)

    def outlook(self, key: int, ours: Stake) -> Outlook:
        stakes, turn = self.stakes.get(key, {}), key % _TURNS
        # Where configs differ, the lowest limit of those that have requests holds for all.
        limits = {stake.limit for stake in stakes.values() if stake.desired} | {ours.limit}
        limit = min(limits)
        held = self._even_shares(ours.limit, turn)[1] | {w: s.held for w, s in stakes.items()}
        kept = sum([held[worker] for worker in self.beyond_reach])
        slots = limit - kept
        if self._last_of_door is not None:
            slots = min(slots, self._left_of_last_share(key, ours.limit, held))

        even = self._even_shares(limit, turn)[0]
        parties = {w: s for w, s in stakes.items() if s.limit and w not in self.beyond_reach}
        if absent := self.beyond_reach | (stakes.keys() - parties.keys()):
            even = {worker: share for worker, share in even.items() if worker not in absent}
        unused = slots - sum([stake.used for stake in parties.values()])
        is_full = ours.used >= unused
        if self._last_of_door is None:
            is_full = ours.used + sum([stake.used for stake in stakes.values()]) >= limit
        return Outlook(
            share=divide(slots, parties | {self._me: ours}, even, turn)[self._me],
            vacant=slots - (sum(held.values()) - kept),
            unused=unused,
            unwanted=unused - sum([stake.asked for stake in parties.values()]),
            is_full=is_full,
            must_be_listed=len(limits) > 1,
        )

    def _left_of_last_share(self, key: int, limit: int, held: Mapping[str, int]) -> int:
        last = sum([said.held(key, limit) for said in self._last_of_door or ()])
        return last - sum([held[one] for one in self.beyond_reach if one.startswith(self._door)])

    def _even_shares(self, limit: int, turn: int) -> tuple[dict[str, int], dict[str, int]]:
        if not (shares := self._even.get((limit, turn))):
            due = {worker: at.even_share(limit, turn) for worker, at in self.places.items()}
            said = {worker: it.place.even_share(limit, turn) for worker, it in self.heard.items()}
            shares = self._even[limit, turn] = due, said
        return shares

    def _regroup(self) -> None:
        is_cut_off = self._last_of_door is not None
        self.beyond_reach = frozenset(
            worker
            for worker in self.heard
            if worker in self.silent or (is_cut_off and not worker.startswith(self._door))
        )
        self.places = places_of([self._me, *self.heard])
        self._even.clear()

    def _note_stakes(
        self, worker: str, old: dict[int, Stake], new: dict[int, Stake]
    ) -> list[tuple[int, Stake, Stake]]:
        changes = []
        for key, stake in new.items():
            if stake != (before := old.get(key)):
                self.stakes.setdefault(key, {})[worker] = stake
                changes.append((key, before or NO_STAKE, stake))
        for key in old.keys() - new.keys():
            del self.stakes[key][worker]
            if not self.stakes[key]:
                del self.stakes[key]
            changes.append((key, old[key], NO_STAKE))
        return changes
