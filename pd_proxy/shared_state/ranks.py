"""Sharing each rank's load and slots with the other workers."""

import asyncio
import math
import weakref
from collections.abc import Callable

from msgspec import Struct

from pd_proxy.doors.doors import Doors
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.parts import Part
from pd_proxy.doors.quota import Quota, Slot
from pd_proxy.doors.quotas import Quotas
from pd_proxy.doors.touch import LOST_AFTER, Touch
from pd_proxy.fleet.fleet import Fleet
from pd_proxy.fleet.state import DeploymentState
from pd_proxy.scheduling.first_picks import stagger
from pd_proxy.shared_state.load_sums import Figures, LoadSums
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.scheduling.load import Load
from registry import clock

# A request that has not got its slot by then had better try another rank.
_PATIENCE = 0.5
# A stream grows by only a few tokens in this time.
_TOKENS_INTERVAL = 0.25


class OwnLoad(Struct, frozen=True, array_like=True):
    senders: list[str]  # the names under which DP proxies report it
    by_rank: dict[int, Figures]  # by the key of the rank's quota


class _SharedRank:
    """A rank as all workers know it. An endpoint that was replaced has a `Rank` of its own."""

    def __init__(self, quota: Quota, note_busy: Callable[["_SharedRank"], None]) -> None:
        self.quota, self._note_busy = quota, note_busy
        self._ranks: list[weakref.ref[Rank]] = []
        quota.watch(self._pass_on_taken)

    def add(self, rank: Rank, load: Load) -> None:
        self._ranks = [weakref.ref(rank), *(ref for ref in self._ranks if ref())]
        rank.share_slots(self._take)
        rank.set_taken(self.quota.taken)
        rank.set_load_of_workers(load)

    def own_load(self) -> Figures:
        requests = sequences = tokens = 0
        for ref in self._ranks:
            if rank := ref():
                requests += rank.own_requests
                sequences += rank.own_sequences
                tokens += rank.own_tokens
        return requests, sequences, tokens

    def set_load(self, load: Load) -> None:
        for ref in self._ranks:
            if rank := ref():
                rank.set_load_of_workers(load)

    def _take(self, sequences: int) -> Slot:
        self._note_busy(self)
        return self.quota.take(sequences, clock.now(), _PATIENCE)

    def _pass_on_taken(self) -> None:
        for ref in self._ranks:
            if rank := ref():
                rank.set_taken(self.quota.taken)


class _PoolSharer:
    def __init__(self, join: Callable[[Rank], Quota]) -> None:
        self._join, self._slots = join, 0
        self._quotas = weakref.WeakSet[Quota]()

    def adopt(self, endpoint: Endpoint) -> None:
        for rank in [one for one in endpoint.ranks if not one.take_slot]:
            self._quotas.add(quota := self._join(rank))
            quota.set_limit(self._slots)

    def set_slots(self, slots: int) -> None:
        self._slots = slots
        for quota in self._quotas:
            quota.set_limit(slots)


class Ranks(Part[OwnLoad]):
    """Every deployment's prefillers and decoders."""

    name, schema = "load", OwnLoad

    def __init__(self, doors: Doors, fleet: Fleet, quotas: Quotas) -> None:
        self._doors, self._fleet, self._quotas = doors, fleet, quotas
        self._ranks = weakref.WeakValueDictionary[int, _SharedRank]()
        self._busy: set[_SharedRank] = set()
        self._sums = LoadSums(self._set_load)
        self._said: dict[int, Figures] = {}
        self._heard: dict[Worker, OwnLoad] = {}
        self._senders: dict[Worker, list[str]] = {}  # of those whose load we count
        self._in_touch_at, self._counts_other_doors = math.inf, True
        self._is_room_due, self._tokens_due_at = False, -math.inf
        self._is_staggered = False
        quotas.subscribe(self._tell_of_room)
        fleet.on_new_state(self._share)

    def say(self, now: float) -> OwnLoad:
        self._follow_touch(now)
        if not self._is_staggered:
            self._stagger()
        if are_tokens_due := now >= self._tokens_due_at:
            self._tokens_due_at = now + _TOKENS_INTERVAL
            self._sums.pass_on_tokens()
        before, by_rank = self._said, {}
        for shared in list(self._busy):
            if (load := shared.own_load())[0]:
                old = before.get(key := shared.quota.key)
                # Growth alone is not worth a snapshot at every tick.
                by_rank[key] = old if old and old[:2] == load[:2] and not are_tokens_due else load
            else:
                self._busy.remove(shared)
        self._said, states = by_rank, self._fleet.states.values()
        return OwnLoad([state.summed.decoders.pool.our_name for state in states], by_rank)

    def hear(self, worker: Worker, said: OwnLoad, now: float) -> None:
        self._is_staggered &= worker in self._heard
        self._heard[worker] = said
        self._count(worker)

    def forget(self, worker: Worker, has_left: bool, now: float) -> None:
        self._heard.pop(worker, None)
        self._count(worker)

    def _stagger(self) -> None:
        before_us = sum(worker.id < self._doors.me.id for worker in self._heard)
        for queue in (one for state in self._fleet.states.values() for one in state.summed.queues):
            endpoints = sorted(queue.pool.endpoints.values(), key=lambda one: str(one.address))
            stagger([one.load for one in endpoints], before_us, len(self._heard) + 1)
        self._is_staggered = True

    def _follow_touch(self, now: float) -> None:
        """What other doors said before an outage is soon worse than nothing."""
        if self._doors.touch(now) is not Touch.CUT_OFF:
            self._in_touch_at = now
        if (counts := now < self._in_touch_at + LOST_AFTER) != self._counts_other_doors:
            self._counts_other_doors = counts
            for worker in self._heard:
                self._count(worker)

    def _count(self, worker: Worker) -> None:
        counts = self._counts_other_doors or worker.door_id == self._doors.me.door_id
        said = self._heard.get(worker) if counts else None
        if self._sums.hear(worker.id, said.by_rank if said else {}):
            self._tell_of_room()
        if (senders := said.senders if said else []) != self._senders.get(worker, []):
            self._senders[worker] = senders
            if not senders:
                del self._senders[worker]
            for state in self._fleet.states.values():
                self._count_senders(state)

    def _count_senders(self, state: DeploymentState) -> None:
        names = {name for senders in self._senders.values() for name in senders}
        state.summed.decoders.pool.count_senders(names)

    def _share(self, state: DeploymentState) -> None:
        for queue in state.summed.queues:
            queue.pool.share(_PoolSharer(self._join))
        self._count_senders(state)

    def _join(self, rank: Rank) -> Quota:
        quota, self._is_staggered = self._quotas.of(rank.shared_name), False
        if not (shared := self._ranks.get(quota.key)):
            shared = self._ranks[quota.key] = _SharedRank(quota, self._busy.add)
        shared.add(rank, self._sums.of(quota.key))
        return quota

    def _set_load(self, key: int, load: Load) -> None:
        if shared := self._ranks.get(key):
            shared.set_load(load)

    def _tell_of_room(self) -> None:
        """Do that once the whole snapshot has been heard."""
        if not self._is_room_due:
            self._is_room_due = True
            asyncio.get_running_loop().call_soon(self._wake_queues)

    def _wake_queues(self) -> None:
        self._is_room_due = False
        for state in self._fleet.states.values():
            for queue in state.summed.queues:
                queue.pool.changed()
