"""The queue in front of a pool, for when its ranks each take only so many requests at once.

A request is bound to a rank only when that rank has room, so none waits behind a long request while
another rank is free. Requests also wait here, for a shorter time, while the pool has no endpoint
at all, which we call an outage. lines.py decides the order.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pd_proxy.admission.lines import Entry, Line, Lines
from pd_proxy.admission.overtaking import PATIENCE, next_admitted
from pd_proxy.admission.shares import Claim
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.errors import SHUTTING_DOWN, ProxyError, StartOver
from proxy_core.scheduling.load import BY_TOKENS, EndpointLoad, Reservation
from proxy_core.scheduling.policy import Demand, Policy, with_room
from registry import clock

_OUTAGE_POLL = 0.05
# Room can also come from a new reading of the gauges, and a request can become overdue.
_TICK = 0.05


class QueueRules(NamedTuple):
    """The operator's settings for one queue."""

    size: int = 0
    timeout: float = 0
    outage_grace: float = 0
    has_tenants: bool = False
    waits_from: float = math.inf  # this priority and lower ones wait while the gauges say full


class RoomMaker(Protocol):
    """Something that can take a slot away from one request, for another."""

    def look(self) -> None:
        """Requests are waiting."""

    def can_make_room(self, endpoints: list[Endpoint], priority: int) -> bool: ...


@dataclass(eq=False, slots=True, kw_only=True)
class Waiting(Entry):
    """A request in this queue."""

    holds: Rank | None  # the decode rank on which it keeps a slot meanwhile
    outcome: asyncio.Future[Reservation[Rank] | ProxyError] = field(default_factory=asyncio.Future)
    outage_timer: asyncio.TimerHandle | None = None  # set while no endpoint could take it


class Queue:
    """Gives each request a reservation in its pool, at once or when a rank has room."""

    def __init__(self, pool: Pool, matching: Matching) -> None:
        self.pool = pool
        self.lines: Lines[Waiting] = Lines()
        self._matching = matching
        self._rules = QueueRules()
        self._room_maker: RoomMaker | None = None
        self._last_suitable: tuple[list[Endpoint], list[EndpointLoad[Rank]]] = [], []
        self._is_closed = False
        self._in_outage: set[Line[Waiting]] = set()
        self._ticker: asyncio.TimerHandle | None = None
        pool.subscribe(self._advance)

    def configure(self, rules: QueueRules, room_maker: RoomMaker | None = None) -> None:
        self._rules, self._room_maker = rules, room_maker

    def __len__(self) -> int:
        return len(self.lines)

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
        for line in self.lines:
            if any(rank.endpoint.serves(line.need.model) for rank in ranks):
                waiting += len(line.entries)
        return waiting / max(1, len(ranks))

    def slots(self, model: str) -> float:
        """Return how many requests for the model can run at once."""
        ranks = len(self.pool.eligible_ranks(model))
        return ranks * self.pool.slots or math.inf

    def waiting(self) -> Iterator[Waiting]:
        return (entry for line in self.lines for entry in line.entries)

    def waiting_by_model(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for line in self.lines:
            counts[line.need.model] += len(line.entries)
        return counts

    async def reserve(
        self, need: Constraints, demand: Demand, claim: Claim, holds: Rank | None = None
    ) -> Reservation[Rank]:
        if self._rules.has_tenants:
            self._advance()
        if endpoints := self._with_room(need, claim.priority):
            return self._admit(self._pick(endpoints, demand), demand, claim, False)
        due = claim.since + PATIENCE * self._rules.timeout
        entry = Waiting(demand, due, need=need, claim=claim, holds=holds)
        outcome = await self._wait(entry, is_outage=endpoints is None)
        if isinstance(outcome, ProxyError):
            raise outcome
        return outcome

    async def ride_out_outage(self, need: Constraints) -> None:
        """For work that takes no slot: wait until some endpoint serves the model, or raise."""
        deadline = clock.now() + self._rules.outage_grace
        while not self.pool.eligible(need.model):
            if self._is_closed or clock.now() >= deadline:
                raise self.pool.outage(need.model)
            await asyncio.sleep(_OUTAGE_POLL)

    def suitable(self, need: Constraints) -> list[Endpoint]:
        return self._matching.suitable(self.pool, need)

    def admit_on(self, rank: Rank, above: float) -> bool:
        """Give a slot that is about to be free to a request of a higher priority, if any."""
        for line in self.lines.in_order():
            if line.priority < above and rank.endpoint in self.suitable(line.need):
                entry = next(line.next_up())
                self._answer(entry, self._admit(rank, entry.demand, entry.claim, True))
                return True
        return False

    def send_back(self, which: Callable[[Waiting], bool]) -> None:
        """Have these requests start over, as far as they can."""
        for entry in [one for one in self.waiting() if one.need.can_start_over and which(one)]:
            self.send_one_back(entry)

    def send_one_back(self, entry: Waiting) -> None:
        self._answer(entry, StartOver())

    def close(self) -> None:
        self._is_closed = True
        for entry in list(self.waiting()):
            self._answer(entry, ProxyError(503, SHUTTING_DOWN))

    def _advance(self) -> None:
        stuck: set[tuple[Line[Waiting], bool]] = set()
        while len(self.lines) and self._admit_next(stuck):
            pass

    def _admit_next(self, stuck: set[tuple[Line[Waiting], bool]]) -> bool:
        """`stuck` has the lines that were found to have no room, in turn or out of it."""
        now, rules = clock.now(), self._rules
        overdue = self.lines.overdue(now, PATIENCE * rules.timeout) if rules.has_tenants else ()
        turns = [(line, True) for line in overdue] + [(it, False) for it in self.lines.in_order()]
        for line, is_overdue in (turn for turn in turns if turn not in stuck):
            try:
                endpoints = self._with_room(line.need, line.priority, is_overdue)
            except StartOver:
                for entry in list(line.entries):
                    self.send_one_back(entry)
                return True
            self._note_outage(line, endpoints is None)
            if not line.entries:
                return True
            if endpoints:
                if is_overdue:
                    entry = line.next_overdue(now - PATIENCE * rules.timeout)
                elif rules.has_tenants:
                    entry = next(line.next_up())
                else:
                    entry = next_admitted(self.pool.policy, endpoints, line.next_up(), now)
                rank = self._pick(endpoints, entry.demand)
                self._answer(entry, self._admit(rank, entry.demand, entry.claim, True))
                if is_overdue:
                    self.lines.note_overdue_admission(now)
                return True
            stuck.add((line, is_overdue))
        return False

    def _with_room(
        self, need: Constraints, priority: int, is_overdue: bool = False
    ) -> list[EndpointLoad[Rank]] | None:
        """Return the endpoints with room, or None in an outage."""
        if not (endpoints := self.suitable(need)):
            return None
        # The pool gives the same list until an endpoint changes, and it may be a long one.
        if endpoints is not self._last_suitable[0]:
            self._last_suitable = endpoints, [endpoint.load for endpoint in endpoints]
        loads = self._last_suitable[1]
        if self._rules.has_tenants:
            spare = [load for load in loads if load.spare]
            if spare or (priority >= self._rules.waits_from and not is_overdue):
                return spare
            # It would wait inside an engine, so it had better wait a moment for a slot here.
            maker = self._room_maker
            is_full = maker and all(load.is_full for load in loads) and not is_overdue
            if maker and is_full and maker.can_make_room(endpoints, priority):
                return []
        return with_room(loads)

    def _pick(self, endpoints: list[EndpointLoad[Rank]], demand: Demand) -> Rank:
        rank: Rank = self.pool.policy.pick(endpoints, demand)
        if self._rules.has_tenants and (spare := rank.endpoint_load.spare) and rank not in spare:
            rank = min(spare, key=BY_TOKENS)
        return rank

    def _admit(
        self, rank: Rank, demand: Demand, claim: Claim, has_waited: bool
    ) -> Reservation[Rank]:
        if self._rules.has_tenants:
            self.lines.note_admission(claim, demand.tokens, has_waited, clock.now())
        return self.pool.reserve_on(rank, demand)

    async def _wait(self, entry: Waiting, is_outage: bool) -> Reservation[Rank] | ProxyError:
        if self._is_closed:
            return ProxyError(503, SHUTTING_DOWN)
        busy, rules = f"every {self.pool.role} engine is busy", self._rules
        if self.lines.is_full_at(rules.size) and not (entry.need.is_retry or is_outage):
            full = ProxyError(429, f"{busy}, and the queue is full at {rules.size} requests")
            if not (other := self.lines.to_turn_away_for(entry.claim)):
                return full
            self._answer(other, full)
        outcome, line = entry.outcome, self.lines.add(entry)
        self._note_outage(line, is_outage)
        if is_outage and not outcome.done():
            self._time_outage(entry)
        self._look_after_waiting()
        try:
            # A stream that we have suspended ourselves must not be lost to a timeout.
            await asyncio.wait(
                [outcome], timeout=None if entry.need.is_suspended else rules.timeout
            )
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
        if self._room_maker:
            self._room_maker.look()
        if len(self.lines) and not self._ticker and (self._rules.has_tenants or self._room_maker):
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        self._advance()
        self._look_after_waiting()

    def _note_outage(self, line: Line[Waiting], is_outage: bool) -> None:
        if is_outage == (line in self._in_outage):
            return
        if is_outage:
            self._in_outage.add(line)
        else:
            self._in_outage.remove(line)
        for entry in list(line.entries):
            if is_outage:
                self._time_outage(entry)
            else:
                _stop_timing(entry)

    def _time_outage(self, entry: Waiting) -> None:
        def give_up() -> None:
            self._answer(entry, self._matching.outage(self.pool, need))

        need = entry.need
        if need.decoder and not need.needs_prefiller:
            # Its next attempt has the decoder do the prefill.
            self.send_one_back(entry)
        elif not entry.outage_timer:
            grace = max(self._rules.outage_grace, need.patience)
            entry.outage_timer = asyncio.get_running_loop().call_later(grace, give_up)

    def _remove(self, entry: Waiting) -> None:
        line = self.lines.line_of(entry)
        self.lines.remove(entry)
        if line and not line.entries:
            self._in_outage.discard(line)
        _stop_timing(entry)

    def _answer(self, entry: Waiting, outcome: Reservation[Rank] | ProxyError) -> None:
        self._remove(entry)
        entry.outcome.set_result(outcome)


def _stop_timing(entry: Waiting) -> None:
    if entry.outage_timer:
        entry.outage_timer.cancel()
        entry.outage_timer = None
