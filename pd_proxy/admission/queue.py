"""The queue in front of a pool, for when its ranks each take only so many requests at once.

A request is bound to a rank only when that rank has room, so none waits behind a long request while
another rank is free. Requests also wait here, for a shorter time, while the pool has no endpoint
at all, which we call an outage. order.py decides who goes next, room.py where, and places.py who is
turned away. other_queues.py leaves room for what waits at other workers. This file keeps the
futures and the timers.

A refusal must be a status that the client can retry. So a committed request has no timeout, and a
request is refused just before it would be committed if it is plain that it would wait too long.
"""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from pd_proxy.admission.claim import Claim, Wait
from pd_proxy.admission.headroom import Headroom
from pd_proxy.admission.order import Entry, Line, Order, Turn
from pd_proxy.admission.other_queues import OtherQueues
from pd_proxy.admission.places import Busy, Places, to_whom
from pd_proxy.admission.room import Room, RoomMaker
from pd_proxy.admission.said import tag_of
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import SHUTTING_DOWN, ProxyError, Reason, StartOver
from proxy_core.scheduling.load import EndpointLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy
from registry import clock

_OUTAGE_POLL = 0.05
# Room can also come from a new reading of the gauges, and a request can become overdue.
_TICK = 0.05
# A request that has waited for this share of its timeout is as good as timed out.
_LATE = 0.9
# A committed request cannot be retried by its client, so in an outage it waits that much longer.
_TRIES_OF_AN_SDK = 3


class QueueRules(NamedTuple):
    """The operator's settings for one queue."""

    size: int = 0
    timeout: float = 0
    outage_grace: float = 0
    # This priority and lower ones wait while the gauges say full. With None, no one does.
    waits_from: int | None = None
    is_top_shared: bool = False  # several tenants have the highest priority
    weights: Mapping[str, float] = {}  # by tenant


@dataclass(eq=False, slots=True, kw_only=True)
class Waiting(Entry):
    """A request in this queue."""

    decoder: Rank | None  # on which it keeps a slot while it waits for a prefiller
    joined_at: float
    outcome: asyncio.Future[Reservation[Rank] | ProxyError] = field(default_factory=asyncio.Future)
    outage_timer: asyncio.TimerHandle | None = None  # set while no endpoint could take it


class Queue:
    """Gives each request a reservation in its pool, at once or when a rank has room."""

    def __init__(self, pool: Pool, matching: Matching) -> None:
        self.pool = pool
        self.order: Order[Waiting] = Order()
        self._places: Places[Waiting] = Places()
        self._matching = matching
        self._others: OtherQueues | None = None
        self._is_closed = False
        self._ticker: asyncio.TimerHandle | None = None
        self.configure(QueueRules())
        pool.subscribe(self.advance)

    def configure(
        self,
        rules: QueueRules,
        room_maker: RoomMaker | None = None,
        headroom: Headroom | None = None,
    ) -> None:
        self._rules = rules
        self.room = Room(
            self.pool, self._matching, rules.waits_from, rules.is_top_shared, room_maker, headroom
        )
        self.order.set_timeout(rules.timeout)
        self.order.shares.set_weights(rules.weights)

    def share(self, others: OtherQueues) -> None:
        self._others = others

    def __len__(self) -> int:
        return self.order.size

    @property
    def has_waiting(self) -> bool:
        """Whether a request waits for this pool at any worker."""
        return bool(self.order.size or (self._others and self._others.are_waiting))

    @property
    def is_full(self) -> bool:
        return len(self._places) >= self._rules.size

    @property
    def policy(self) -> Policy:
        return self.pool.policy

    def loads(self, constraints: Constraints) -> list[EndpointLoad[Rank]]:
        return [one.load for one in self.pool.eligible(constraints.model, constraints.avoid)]

    def backlog(self, model: str) -> float:
        """Return how many requests wait for each rank, here or inside the engines."""
        ranks = self.pool.eligible_ranks(model)
        # Without a limit, prompts wait inside the prefillers, which we take to run one at a time.
        running = self.pool.slots or 1
        sent = (rank.own_sequences + rank.of_workers.sequences for rank in ranks)
        waiting = sum(max(0, sequences - running) for sequences in sent)
        if self._others:
            waiting += self._others.waiting({tag_of(rank.endpoint) for rank in ranks})
        for line in self.order.lines():
            if any(rank.endpoint.serves(line.constraints.model) for rank in ranks):
                waiting += len(line.entries)
        return waiting / max(1, len(ranks))

    def slots(self, model: str) -> float:
        """Return how many requests for the model can run at once."""
        ranks = len(self.pool.eligible_ranks(model))
        return ranks * self.pool.slots or math.inf

    def waiting(self) -> Iterator[Waiting]:
        return iter(self.order)

    def has_room(self, constraints: Constraints, priority: int) -> bool:
        """Say whether a request would run at once, and not wait here or inside an engine."""
        loads = self.room.find(constraints, priority, clock.now()) or []
        return not all(load.is_full for load in loads)

    def without_room(self, line: Line[Waiting], now: float) -> int:
        """Return how many of its requests wait for more than word from other workers."""
        if not (self._others and line.entries):
            return len(line.entries)
        loads = self.room.find(line.constraints, line.priority, now) or []
        return int(max(0, len(line.entries) - self._others.free_for(self.room, loads, line)))

    async def reserve(
        self, constraints: Constraints, demand: Demand, claim: Claim, decoder: Rank | None = None
    ) -> Reservation[Rank]:
        claim.note_refused(False)  # another deployment may have refused it
        # Room that has come since the last tick is for those that wait already.
        if self.order.size:
            self.advance()
        now = clock.now()
        with_room = endpoints = self.room.find(constraints, claim.priority, now)
        if self._others and endpoints:
            endpoints = self._others.room_for_new(self.room, endpoints, claim, constraints, now)
        if endpoints:
            self.order.note_admission(claim, demand, now)
            reservation = self.room.reserve(endpoints, demand, constraints.keeps_slot)
            if self._others:
                self._others.note_admission(self.room, reservation.rank, claim.priority)
            return reservation
        entry = Waiting(constraints, demand, claim, decoder=decoder, joined_at=now)
        # Those that wait only for word from other workers must not be refused for that.
        free = self.room.free_on(with_room or [], claim.priority)
        outcome = await self._wait(entry, self._rules.size + free, is_outage=endpoints is None)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    async def ride_out_outage(self, constraints: Constraints) -> None:
        """For work that takes no slot: wait until some endpoint serves the model, or raise."""
        deadline = clock.now() + self._rules.outage_grace
        while not self.pool.eligible(constraints.model):
            if self._is_closed or clock.now() >= deadline:
                raise self.pool.outage(constraints.model)
            await asyncio.sleep(_OUTAGE_POLL)

    def suitable(self, constraints: Constraints) -> list[Endpoint]:
        return self._matching.suitable(self.pool, constraints)

    def admit_on(self, rank: Rank, above: float) -> bool:
        """Give a slot that is about to be free to a request of a higher priority, if any."""
        for line in self.order.lines():
            if line.priority < above and rank.endpoint in self.suitable(line.constraints):
                entry = next(line.next_up())
                self.order.admit(line, entry, clock.now())
                self._answer(entry, self.pool.reserve_on(rank, entry.demand))
                return True
        return False

    def send_back(self, which: Callable[[Waiting], bool], reason: Reason) -> None:
        """Have these requests start over, as far as they can."""
        for entry in [one for one in self.order if one.constraints.can_start_over and which(one)]:
            self.send_one_back(entry, reason)

    def send_one_back(self, entry: Waiting, reason: Reason) -> None:
        self._answer(entry, StartOver(reason))

    def turn_away(self, entry: Waiting, error: ProxyError) -> None:
        entry.claim.note_refused()
        self._answer(entry, error)

    def close(self) -> None:
        self._is_closed = True
        for entry in list(self.order):
            self._answer(entry, ProxyError(503, SHUTTING_DOWN))

    def advance(self) -> None:
        if self.order.size:
            now, stuck = clock.now(), set[Turn[Waiting]]()
            while self._take_a_turn(stuck, now):
                pass
        if self._others:
            self._others.note_change()

    def _take_a_turn(self, stuck: set[Turn[Waiting]], now: float) -> bool:
        """Return whether a request has left. `stuck` gathers the turns that have found no room."""
        for turn in (turn for turn in self.order.turns(now) if turn not in stuck):
            line = turn.line
            try:
                endpoints = self.room.find(line.constraints, line.priority, now, turn.is_starved)
            except StartOver as start_over:
                for entry in list(line.entries):
                    self.send_one_back(entry, start_over.reason)
                return True
            self._note_outage(line, endpoints is None)
            if not line.entries:
                return True
            if self._others:
                endpoints = self._others.room_for(self.room, endpoints or [], turn, now)
            if endpoints:
                entry = self.order.take(turn, self.pool.policy, endpoints, now)
                keeps_slot = line.constraints.keeps_slot
                self._answer(entry, self.room.reserve(endpoints, entry.demand, keeps_slot))
                return True
            stuck.add(turn)
        return False

    async def _wait(
        self, entry: Waiting, places: float, is_outage: bool
    ) -> Reservation[Rank] | ProxyError:
        if self._is_closed:
            return ProxyError(503, SHUTTING_DOWN)
        constraints, claim, outcome = entry.constraints, entry.claim, entry.outcome
        if entry.can_give_way and not is_outage:
            size = self._rules.size
            if loser := self._places.to_turn_away_for(entry, places):
                self._refuse(loser, f"the queue is full at {size} requests{to_whom(loser, entry)}")
            if loser is entry:
                return outcome.result()
        self.order.shares.bring_up_to(entry.joined_at)
        line = self.order.add(entry)
        if self._others:
            self._others.note_wait(line, claim)
        # Suspended requests take no places, or else pre-emption would fill the queue.
        if not constraints.is_suspended:
            self._places.add(entry)
        wait = Wait(partial(self.turn_away, entry), partial(self._refuse_if_late, entry))
        claim.begin_wait(entry, wait)
        self._note_outage(line, is_outage)
        if is_outage and not outcome.done():
            self._time_outage(entry)
        self._look_after_waiting()
        try:
            while not outcome.done():
                await asyncio.wait([outcome], timeout=entry.timeout)
                if not outcome.done() and _can_time_out(entry):
                    self._refuse(entry, f"none had room in {entry.timeout:g} s")
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a rank.
            if outcome.done() and isinstance(reservation := outcome.result(), Reservation):
                reservation.release()
            raise
        finally:
            self._remove(entry)
        return outcome.result()

    def _refuse_if_late(self, entry: Waiting) -> None:
        """Its tenant's oldest request shows how long the wait is."""
        if _can_time_out(entry):
            waited = clock.now() - self.order.oldest_beside(entry).joined_at
            if waited >= _LATE * entry.timeout:
                self._refuse(entry, f"requests are waiting for longer than {entry.timeout:g} s")

    def _refuse(self, entry: Waiting, why: str) -> None:
        time_left = entry.joined_at + self.order.timeout_of(entry.claim) - clock.now()
        self.turn_away(entry, Busy(f"every {self.pool.role} engine is busy, and {why}", time_left))

    def _look_after_waiting(self) -> None:
        if self.room.maker:
            self.room.maker.look(clock.now())
        if self.order.size and not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        self.order.shares.bring_up_to(clock.now())
        self.advance()
        self._look_after_waiting()

    def _note_outage(self, line: Line[Waiting], is_outage: bool) -> None:
        # In an outage all of a line's requests have a timer, and otherwise none has.
        if is_outage == bool(next(iter(line.entries)).outage_timer):
            return
        for entry in list(line.entries):
            if is_outage:
                self._time_outage(entry)
            else:
                _stop_timing(entry)

    def _time_outage(self, entry: Waiting) -> None:
        def give_up() -> None:
            self.turn_away(entry, self._matching.outage(self.pool, constraints))

        constraints = entry.constraints
        if constraints.decoder and not constraints.needs_prefiller:
            self.send_one_back(entry, Reason.NO_PREFILLER)
        elif not entry.outage_timer:
            tries = _TRIES_OF_AN_SDK if entry.claim.is_committed and not constraints.began_on else 1
            grace = max(tries * self._rules.outage_grace, constraints.patience)
            entry.outage_timer = asyncio.get_running_loop().call_later(grace, give_up)

    def _remove(self, entry: Waiting) -> None:
        self.order.remove(entry)
        self._places.remove(entry)
        entry.claim.end_wait(entry)
        _stop_timing(entry)

    def _answer(self, entry: Waiting, outcome: Reservation[Rank] | ProxyError) -> None:
        self._remove(entry)
        entry.outcome.set_result(outcome)
        if self._others and isinstance(outcome, Reservation):
            self._others.note_admission(self.room, outcome.rank, entry.claim.priority)


def _can_time_out(entry: Waiting) -> bool:
    """A request that we have suspended ourselves must not be lost, and an outage has its timer."""
    return not (entry.claim.is_committed or entry.constraints.is_suspended or entry.outage_timer)


def _stop_timing(entry: Waiting) -> None:
    if entry.outage_timer:
        entry.outage_timer.cancel()
        entry.outage_timer = None
