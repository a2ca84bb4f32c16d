"""Leaving room for the requests that wait at other workers, and go first. No I/O.

1. Each request has a place in one order over the whole service, by the rules of order.py.
2. It takes a rank only if that has room for it and for all that go first elsewhere, since those
   might all choose the same one.
3. New requests may be coming to the others too. Until they know of its own, and it of theirs, a
   worker takes only its part of the decoders' free seats.
4. Workers can disagree, as when their configs differ. So a request that has been left room for a
   while, and has not taken it, holds no one back.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from pd_proxy.admission.claim import Claim
from pd_proxy.admission.order import Line, Order, Turn
from pd_proxy.admission.room import Room
from pd_proxy.admission.round_trips import RoundTrips
from pd_proxy.admission.said import (
    Backlog,
    Progress,
    SaidLine,
    SaidQueue,
    Speaker,
    split_tags,
    tag_of,
    tags_of,
)
from pd_proxy.admission.shares import Share
from pd_proxy.scheduling.matching import Constraints
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.scheduling.load import EndpointLoad

PATIENCE = 0.5
_MOST_LINES = _MOST_BACKLOGS = 64
_MOST_NUMBERS = 16
# Workers add up the same work in different orders.
_ROUNDING = 1e-3
_ABOVE_ALL = -1
_OUT_OF_TURN, _RETRY, _NEW = range(3)
_NOTHING = SaidQueue()

Loads = list[EndpointLoad[Rank]]


class Place(NamedTuple):
    """Where one of our requests stands."""

    stage: tuple[int, int]  # its priority, and its part of that
    number: float
    share: Share
    is_part: bool = False


class _Ahead(NamedTuple):
    """Requests of one line of another worker that go first."""

    requests: int
    endpoints: frozenset[bytes]
    first: tuple[int, str]  # the number of the oldest, and its worker


class OtherQueues:
    """The other workers' queues for one pool."""

    def __init__(self, order: Order[Any], pool: Pool, speaker: Speaker) -> None:
        self.are_waiting = False
        self._order, self._pool, self._speaker = order, pool, speaker
        self._heard: dict[str, SaidQueue] = {}
        self._own_requests = 0
        self._top_waiting = self._last_priority = 0  # of theirs, and of our latest admission
        self._round_trips = RoundTrips(speaker)
        # For each turn that has room but leaves it to others: to whom, and since when.
        self._left: dict[Turn[Any], tuple[set[tuple[int, str]], float]] = {}

    def waiting(self, tags: set[bytes]) -> int:
        """Return how many requests wait there for the endpoints with these tags."""
        lines = (line for said in self._heard.values() for line in said.lines)
        there = (one for one in lines if tags & split_tags(one.endpoints))
        return sum([backlog.count for line in there for backlog in line.backlogs])

    # Deciding.

    def room_for_new(
        self, room: Room, loads: Loads, claim: Claim, constraints: Constraints, now: float
    ) -> Loads:
        """Return those of the loads, which have room, that a request may take at once."""
        ahead = self._ahead_of(self._place_of_new(claim, constraints)) if self.are_waiting else []
        if self._has_had_its_part(room, loads, claim.priority):
            return []
        return self._left_over(room, loads, ahead, claim.priority, False, now)

    def room_for(self, room: Room, loads: Loads, turn: Turn[Any], now: float) -> Loads:
        line = turn.line
        ahead = self._ahead_of(self._place_of(turn)) if loads and self.are_waiting else []
        if not ahead:
            self._left.pop(turn, None)
        else:
            first = {one.first for one in ahead}
            if self._left.get(turn, (None,))[0] != first:
                self._left[turn] = first, now
            if now >= self._left[turn][1] + PATIENCE:
                ahead = []
        is_new = next(line.next_up()).number > self._round_trips.twice.arrivals
        if loads and is_new and self._has_had_its_part(room, loads, line.priority):
            return []
        return self._left_over(room, loads, ahead, line.priority, turn.is_starved, now)

    def free_for(self, room: Room, loads: Loads, line: Line[Any]) -> float:
        """Return for how many of its requests there is room, after those that go first."""
        ahead = self._ahead_of(self._place_of(Turn(line))) if loads else []
        tags = {_tag_of(load) for load in loads}
        theirs = sum([one.requests for one in ahead if one.endpoints & tags])
        return max(0, room.free_on(loads, line.priority) - theirs)

    def _takes_parts(self, room: Room) -> bool:
        """A prompt too many waits in a prefiller only for a step or two."""
        return room.counts_seats and self._pool.role == "decode"

    def _has_had_its_part(self, room: Room, loads: Loads, priority: int) -> bool:
        if not (room.may_wait(priority) and self._takes_parts(room)):
            return False
        ours = sum(self._order.admissions) - self._round_trips.twice.admissions
        others = self._speaker.others
        free = room.free_on(loads, priority, enough=ours * others + 1)
        if free > ours * others or free > self._count_own() * others:
            return False
        self._round_trips.wait()
        return True

    def _left_over(
        self,
        room: Room,
        loads: Loads,
        ahead: list[_Ahead],
        priority: int,
        is_overdue: bool,
        now: float,
    ) -> Loads:
        if not loads or self._speaker.is_waking(now):
            return []

        def has_room(load: EndpointLoad[Rank]) -> bool:
            tag = _tag_of(load)
            theirs = sum([one.requests for one in ahead if tag in one.endpoints])
            return not theirs or max(room.free(load, priority, is_overdue), default=0) > theirs

        return list(filter(has_room, loads)) if ahead else loads

    def _place_of_new(self, claim: Claim, constraints: Constraints) -> Place:
        stage = claim.priority, _RETRY if constraints.is_retry else _NEW
        return Place(stage, math.inf, self._order.shares.of(claim), constraints.is_part)

    def _place_of(self, turn: Turn[Any]) -> Place:
        line, share = turn.line, turn.line.least_served()
        if out_of_turn := _out_of_turn(turn):
            return Place((out_of_turn[0], _OUT_OF_TURN), out_of_turn[1], share)
        stage = line.priority, _RETRY if line.constraints.is_retry else _NEW
        return Place(stage, next(line.next_up()).number, share, line.constraints.is_part)

    def _ahead_of(self, place: Place) -> list[_Ahead]:
        return [
            _Ahead(requests, split_tags(line.endpoints), (number, worker))
            for worker, said in self._heard.items()
            for line in said.lines
            for requests, number in self._ahead_in(line, worker, place)
            if requests
        ]

    def _ahead_in(self, line: SaidLine, worker: str, place: Place) -> Iterator[tuple[int, int]]:
        """Yield numbers of requests that go first, each with the number of the oldest."""
        # Of two with the same number, that of the worker with the lower id is the older.
        ours = place.number + (0.5 if worker < self._speaker.id else -0.5)
        if line.out_of_turn:
            priority, number = line.out_of_turn
            if ((priority, _OUT_OF_TURN), number) < (place.stage, ours):
                yield 1, number
        stage = line.priority, _RETRY if line.is_retry else _NEW
        for backlog in line.backlogs if stage <= place.stage else ():
            count, numbers = backlog.count, backlog.numbers
            if stage == place.stage:
                lead = place.share.served - self._order.shares.served(line.priority, backlog.tenant)
                if lead > _ROUNDING:
                    count = min(count, math.ceil(lead / backlog.step)) if backlog.step else count
                elif lead < -_ROUNDING or line.is_part < place.is_part:
                    count = 0
                elif line.is_part == place.is_part and numbers[-1] > ours:
                    count = bisect.bisect(numbers, ours)
            yield count, numbers[0]

    # Saying and hearing.

    def note_admission(self, room: Room, rank: Rank, priority: int) -> None:
        self._last_priority = priority
        if self._takes_parts(room) and rank.sequences >= min(
            rank.seats.limit, rank.seats.when_full
        ):
            self._speaker.hurry()
        self.note_change()

    def note_change(self) -> None:
        """A request may have been admitted, or have ended."""
        # Batch work can wait for our next tick to learn of a chat. Hurrying costs every worker.
        if self.are_waiting and (self._order.size or self._top_waiting <= self._last_priority):
            # Only our own changes count, or two workers would hurry each other for ever.
            has_admitted = sum(self._order.admissions) != self._round_trips.said.admissions
            if has_admitted or self._count_own() != self._own_requests:
                self._speaker.hurry()

    def note_wait(self, line: Line[Any], claim: Claim) -> None:
        if len(line.by_share[self._order.shares.of(claim)]) == 1:
            self._speaker.hurry()

    def _count_own(self) -> int:
        return sum([endpoint.in_flight for endpoint in self._pool.endpoints.values()])

    def say(self, room: Room, earmarks: list[SaidLine], now: float) -> SaidQueue:
        """`earmarks` are for seats that other workers are freeing for us."""
        order, trips = self._order, self._round_trips
        trips.say(progress := Progress(order.arrivals, sum(order.admissions)), now)
        self._left = {turn: left for turn, left in self._left.items() if turn.line.entries}
        if self.are_waiting:
            self._own_requests = self._count_own()
        accounts = order.shares.say(now)
        is_unheard = self._takes_parts(room) and progress.admissions > trips.twice.admissions
        if not (order.size or self.are_waiting or is_unheard):
            return SaidQueue(accounts=accounts)
        lines = [*itertools.islice(self._lines(room, now), _MOST_LINES), *earmarks]
        admissions = list(order.admissions)
        return SaidQueue(lines, accounts, progress, trips.once, admissions, order.overdue_turns)

    def _lines(self, room: Room, now: float) -> Iterator[SaidLine]:
        overdue = {turn.line: turn for turn in self._order.turns(now) if turn.is_overdue}
        for line in self._order.lines():
            if endpoints := room.could_take(line.constraints):
                shares = heapq.nsmallest(_MOST_BACKLOGS, line.by_share, key=attrgetter("served"))
                yield SaidLine(
                    line.priority,
                    tags_of(endpoints),
                    [_backlog(line, share) for share in shares],
                    line.constraints.is_retry,
                    line.constraints.is_part,
                    line.is_late(now),
                    _out_of_turn(overdue[line]) if line in overdue else None,
                )

    def hear_own(self, said: SaidQueue) -> bool:
        """Return whether that may have made room for us."""
        return self._round_trips.hear_own(said.progress, said.progress_back)

    def hear(self, worker: str, said: SaidQueue, now: float) -> None:
        """To forget a worker, hear nothing from it."""
        before, order = self._heard.pop(worker, _NOTHING), self._order
        if said != _NOTHING:
            self._heard[worker] = said
        if said.accounts != before.accounts:
            order.shares.hear(worker, before.accounts, said.accounts, now)
        if before.admissions and said.admissions:
            more = [new - old for new, old in zip(said.admissions, before.admissions, strict=False)]
            order.note_admissions_elsewhere(more, said.overdue_turns > before.overdue_turns)
        if said.lines or before.lines:
            lines = [line for one in self._heard.values() for line in one.lines]
            self.are_waiting = bool(lines)
            self._top_waiting = min([line.priority for line in lines], default=0)
            waiting = {(line.priority, line.is_late) for line in lines if line.backlogs}
            order.note_waiting_elsewhere(waiting, said.progress.arrivals)


def earmark(priority: int, rank: Rank) -> SaidLine:
    """Return a line that keeps this priority and lower ones from one seat."""
    return SaidLine(priority, tag_of(rank.endpoint), out_of_turn=(priority, 0))


def _out_of_turn(turn: Turn[Any]) -> tuple[int, int] | None:
    """Any other overdue turn goes to the tenant whose turn it is, which may wait elsewhere."""
    if not (turn.passes_higher or turn.is_neglected):
        return None
    return _ABOVE_ALL if turn.passes_higher else turn.line.priority, turn.line.first_due().number


def _backlog(line: Line[Any], share: Share) -> Backlog:
    oldest = list(itertools.islice(entries := line.by_share[share], _MOST_NUMBERS))
    is_charged = line.constraints.is_retry or line.constraints.is_part
    step = 0 if is_charged else share.estimate(oldest[0].demand)
    return Backlog(share.tenant, len(entries), [one.number for one in oldest], step)


def _tag_of(load: EndpointLoad[Rank]) -> bytes:
    return tag_of(load.ranks[0].endpoint)
