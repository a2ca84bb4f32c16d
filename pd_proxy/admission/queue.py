"""The queue in front of a pool, for when its ranks each take only so many requests at once.

A request is bound to a rank only when that rank has room, so none waits behind a long request while
another rank is free. Requests also wait here, for a shorter time, while the pool has no endpoint
at all, which we call an outage. order.py decides who goes next, and room.py where. This file keeps
the futures and the timers.
"""

import asyncio
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pd_proxy.admission.order import Entry, Line, Order, Turn
from pd_proxy.admission.room import Room, RoomMaker
from pd_proxy.admission.shares import Claim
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


class QueueRules(NamedTuple):
    """The operator's settings for one queue."""

    size: int = 0
    timeout: float = 0
    outage_grace: float = 0
    # This priority and lower ones wait while the gauges say full. With None, no one does.
    waits_from: int | None = None


@dataclass(eq=False, slots=True, kw_only=True)
class Waiting(Entry):
    """A request in this queue."""

    decoder: Rank | None  # on which it keeps a slot while it waits for a prefiller
    outcome: asyncio.Future[Reservation[Rank] | ProxyError] = field(default_factory=asyncio.Future)
    outage_timer: asyncio.TimerHandle | None = None  # set while no endpoint could take it


class Queue:
    """Gives each request a reservation in its pool, at once or when a rank has room."""

    def __init__(self, pool: Pool, matching: Matching) -> None:
        self.pool = pool
        self.order: Order[Waiting] = Order()
        self._matching = matching
        self._is_closed = False
        self._ticker: asyncio.TimerHandle | None = None
        self.configure(QueueRules())
        pool.subscribe(self._advance)

    def configure(self, rules: QueueRules, room_maker: RoomMaker | None = None) -> None:
        self._rules = rules
        self._room = Room(self.pool, self._matching, rules.waits_from, room_maker)
        self.order.set_timeout(rules.timeout)

    def __len__(self) -> int:
        return self.order.size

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
        waiting = sum(max(0, rank.own_requests - running) for rank in ranks)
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

    async def reserve(
        self, constraints: Constraints, demand: Demand, claim: Claim, decoder: Rank | None = None
    ) -> Reservation[Rank]:
        # Room that has come since the last tick is for those that wait already.
        if self.order.size:
            self._advance()
        now = clock.now()
        if endpoints := self._room.find(constraints, claim.priority, now):
            self.order.note_admission(claim, demand.tokens, now)
            return self._room.reserve(endpoints, demand)
        entry = Waiting(constraints, demand, claim, decoder=decoder)
        outcome = await self._wait(entry, is_outage=endpoints is None)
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
                self.order.note_admission(entry.claim, entry.demand.tokens, clock.now())
                self._answer(entry, self.pool.reserve_on(rank, entry.demand))
                return True
        return False

    def send_back(self, which: Callable[[Waiting], bool], reason: Reason) -> None:
        """Have these requests start over, as far as they can."""
        for entry in [one for one in self.order if one.constraints.can_start_over and which(one)]:
            self.send_one_back(entry, reason)

    def send_one_back(self, entry: Waiting, reason: Reason) -> None:
        self._answer(entry, StartOver(reason))

    def close(self) -> None:
        self._is_closed = True
        for entry in list(self.order):
            self._answer(entry, ProxyError(503, SHUTTING_DOWN))

    def _advance(self) -> None:
        if self.order.size:
            now, stuck = clock.now(), set[Turn[Waiting]]()
            while self._take_a_turn(stuck, now):
                pass

    def _take_a_turn(self, stuck: set[Turn[Waiting]], now: float) -> bool:
        """Return whether a request has left. `stuck` gathers the turns that have found no room."""
        for turn in (turn for turn in self.order.turns(now) if turn not in stuck):
            line = turn.line
            try:
                endpoints = self._room.find(line.constraints, line.priority, now, turn.is_overdue)
            except StartOver as start_over:
                for entry in list(line.entries):
                    self.send_one_back(entry, start_over.reason)
                return True
            self._note_outage(line, endpoints is None)
            if not line.entries:
                return True
            if endpoints:
                entry = self.order.take(turn, self.pool.policy, endpoints, now)
                self._answer(entry, self._room.reserve(endpoints, entry.demand))
                return True
            stuck.add(turn)
        return False

    async def _wait(self, entry: Waiting, is_outage: bool) -> Reservation[Rank] | ProxyError:
        if self._is_closed:
            return ProxyError(503, SHUTTING_DOWN)
        busy, rules = f"every {self.pool.role} engine is busy", self._rules
        if self.order.is_full_at(rules.size) and not (entry.constraints.is_retry or is_outage):
            full = ProxyError(429, f"{busy}, and the queue is full at {rules.size} requests")
            if not (other := self.order.to_turn_away_for(entry.claim)):
                return full
            self._answer(other, full)
        outcome, line = entry.outcome, self.order.add(entry)
        self._note_outage(line, is_outage)
        if is_outage and not outcome.done():
            self._time_outage(entry)
        self._look_after_waiting()
        try:
            # A stream that we have suspended ourselves must not be lost to a timeout.
            timeout = None if entry.constraints.is_suspended else rules.timeout
            await asyncio.wait([outcome], timeout=timeout)
            while entry.outage_timer and not outcome.done():
                await asyncio.wait([outcome], timeout=rules.timeout)
        except asyncio.CancelledError:
            # The client left in the very turn in which its request was given a rank.
            if outcome.done() and isinstance(reservation := outcome.result(), Reservation):
                reservation.release()
            raise
        finally:
            self._remove(entry)
        if not outcome.done():
            return ProxyError(429, f"{busy}, and none had room in {rules.timeout:g} s")
        return outcome.result()

    def _look_after_waiting(self) -> None:
        if self._room.maker:
            self._room.maker.look(clock.now())
        if self.order.size and not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        self._advance()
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
            self._answer(entry, self._matching.outage(self.pool, constraints))

        constraints = entry.constraints
        if constraints.decoder and not constraints.needs_prefiller:
            self.send_one_back(entry, Reason.NO_PREFILLER)
        elif not entry.outage_timer:
            grace = max(self._rules.outage_grace, constraints.patience)
            entry.outage_timer = asyncio.get_running_loop().call_later(grace, give_up)

    def _remove(self, entry: Waiting) -> None:
        self.order.remove(entry)
        _stop_timing(entry)

    def _answer(self, entry: Waiting, outcome: Reservation[Rank] | ProxyError) -> None:
        self._remove(entry)
        entry.outcome.set_result(outcome)


def _stop_timing(entry: Waiting) -> None:
    if entry.outage_timer:
        entry.outage_timer.cancel()
        entry.outage_timer = None
