"""Taking a decode slot from one request for another that waits. These give way, in this order:

1. A request of a lower priority that is only waiting for a prefiller. It loses nothing.
2. With --preempt, a stream whose client has stopped reading, whatever its priority.
3. With --preempt, a request of a lower priority, which seating.py chooses.

A request can also find itself waiting inside an engine, as when the rank turns out to have fewer
seats than we thought. With --preempt, lower priorities then give way until it has its seats.

The request that gives way may be another worker's. offers.py asks for that, and giving_way.py
answers.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from pd_proxy.admission.claim import Priority
from pd_proxy.admission.offers import Choice, Offers
from pd_proxy.admission.order import Line
from pd_proxy.admission.queue import Queue, Waiting
from pd_proxy.admission.said import Cost, Loss
from pd_proxy.admission.seating import Occupant, Seating
from proxy_core.endpoints.endpoint import Endpoint, Rank, ranks_of
from proxy_core.errors import Reason
from proxy_core.tasks import spawn
from registry import clock

_MOST_AT_ONCE = 32
_MOST_DISPLACEMENTS = 3
# A search that has found no one is not repeated for this long.
_REST = 0.04
# If a request has not given way after this long, another is asked too.
PROMPTLY = 0.1
_TICK = 0.05
# By then we have heard of what others sent before a request, and it has shown output if it runs.
_RECOUNT_AFTER = 0.1
# An engine's gauges may not show a request until so long after we have sent it.
_GAUGES_LAG = 0.5
_FOR_A_HIGHER_PRIORITY = "a request of a higher priority needed its slot"


class _Asking(NamedTuple):
    task: asyncio.Task[None]
    counts_until: float  # as a slot that is about to be free


@dataclass(slots=True)
class _Unseated:
    """A request that may be waiting inside an engine."""

    reading: int  # the number of the rank's, when it was sent
    of_others: int  # how many sequences of others are ahead of it there
    recount_at: float  # other workers may have sent some just before, of which we had not heard

    def note_others(self, sent: int, running: int, now: float) -> None:
        if now >= self.recount_at:
            self.of_others, self.recount_at = sent, math.inf
        # Even the recount may go by old news, but those that run are ahead in any case.
        self.of_others = max(min(self.of_others, sent), running)


class Preemptor:
    """Asks one deployment's requests to give way."""

    def __init__(self, prefillers: Queue, decoders: Queue) -> None:
        self.suspensions = self.restarts = 0
        self.is_on = False  # by --preempt
        self._prefillers, self._decoders = prefillers, decoders
        self.seating = Seating()
        self._offers: Offers | None = None
        self._asked: dict[Occupant, _Asking] = {}
        self._found_no_one_at: dict[int, float] = {}  # by the priority for which we searched
        self._unseated: dict[Occupant, _Unseated] = {}
        self._ticker: asyncio.TimerHandle | None = None

    def configure(self, is_on: bool) -> None:
        self.is_on = is_on

    def share(self, offers: Offers) -> None:
        self._offers = offers

    def add(self, occupant: Occupant) -> None:
        self.seating.add(occupant)

    def note_sent(self, occupant: Occupant) -> None:
        """Its decoder has the request."""
        if not self.is_on:
            return
        rank, priority = occupant.reservation.rank, occupant.claim.priority
        may_have_lower = self.seating.has_lower(priority)
        if self._offers is not None:
            self._offers.note_sent(rank)
            may_have_lower = priority < Priority.LOW  # we may be about to hear of one
        if rank.has_gauges and may_have_lower:
            now, number = clock.now(), rank.seats.reading.number
            of_others = self.seating.sent_by_others(rank)
            self._unseated[occupant] = _Unseated(number, of_others, now + _RECOUNT_AFTER)
            self._seat(occupant, now)
            self._keep_ticking()

    def remove(self, occupant: Occupant) -> None:
        self.seating.remove(occupant)
        self._unseated.pop(occupant, None)
        if asking := self._asked.pop(occupant, None):
            asking.task.cancel()

    def look(self, now: float) -> None:
        on_their_way = sum(now < asking.counts_until for asking in self._asked.values())
        offers, priority = self._offers, None
        for line in self._decoders.order.lines():
            if offers is not None and line.priority != priority:
                on_their_way += offers.on_their_way(priority := line.priority, now)
            if now < self._found_no_one_at.get(line.priority, -math.inf) + _REST:
                continue
            endpoints = self._decoders.suitable(line.constraints)
            self._give_unused_slots(line, set(endpoints))
            wanted = self._decoders.without_room(line, now) - on_their_way
            on_their_way = max(0, -wanted)
            for _ in range(min(wanted, _MOST_AT_ONCE - self._askings)):
                occupant = self._next_to_give_way(self.seating.at(endpoints), line.priority, now)
                choice = self._cheaper_elsewhere(occupant, ranks_of(endpoints), line.priority, now)
                if offers is not None and choice:
                    offers.ask(choice, line.priority, now)
                elif occupant:
                    self._ask_for_the_queue(occupant, now)
                else:
                    self._found_no_one_at[line.priority] = now
                    break

    def look_again(self, now: float, are_offers_new: bool) -> None:
        """Another worker has said something new."""
        for occupant in [one for one in self._unseated if not one.has_output]:
            self._seat(occupant, now)
        if are_offers_new:
            self._found_no_one_at.clear()
            self.look(now)

    def can_make_room(self, endpoints: list[Endpoint], priority: int, now: float) -> bool:
        if not self.is_on:
            return False
        if any(one.claim.priority > priority for one in self._asked):
            return True
        if (offers := self._offers) is not None and (
            offers.on_their_way(priority, now) or offers.best(ranks_of(endpoints), priority, now)
        ):
            return True
        has_lower = any(self._below(self.seating.at(endpoints), priority, now))
        return has_lower or self.seating.free_seat(endpoints, priority) is not None

    def has(self, occupant: Occupant, rank: Rank) -> bool:
        return occupant in self.seating.on(rank)

    def is_asking(self, occupant: Occupant) -> bool:
        return occupant in self._asked

    def willing(self, now: float) -> Iterator[tuple[Occupant, Loss]]:
        """Yield those that would give way to some other request, if any could lack room."""
        if not self.is_on:
            return
        tight = [one for one in self.seating if _can_be_full(one.reservation.rank)]
        stalled = self._stalled(tight, now)
        if willing := {*stalled, *self._below(tight, Priority.HIGH, now)}:
            loss_of = self.seating.losses(now)
            yield from ((one, loss_of(one)) for one in willing)

    def next_on(self, rank: Rank, priority: int, is_in_engine: bool, now: float) -> Occupant | None:
        """Return the one that is to give way to another worker's request."""
        seating = self.seating
        if not (is_in_engine and self.is_on):
            return self._next_to_give_way(seating.on(rank), priority, now)
        sent = (one for one in seating.on(rank) if one.sent_at < math.inf)
        return self._next_in_engine(list(self._below(sent, priority, now)), now)

    def with_unused_slots(self, priority: int) -> Iterator[tuple[Waiting, Rank]]:
        """Yield the requests below this priority that keep a slot only to wait for a prefiller."""
        for line in reversed(self._prefillers.order.lines()):
            if line.priority <= priority:
                return
            for entry in list(reversed(line.entries)) if line.constraints.can_start_over else ():
                if entry.claim.times_displaced < _MOST_DISPLACEMENTS and entry.decoder:
                    yield entry, entry.decoder

    def free_unused_slot(self, rank: Rank, priority: int) -> bool:
        for entry, its_rank in self.with_unused_slots(priority):
            if its_rank is rank:
                self._displace(entry)
                return True
        return False

    def streams(self) -> list[Occupant]:
        """Return those that have shown output, and are not being asked to give way."""
        return [one for one in self.seating if one.has_output and one not in self._asked]

    def ask(
        self,
        occupant: Occupant,
        why: str,
        is_wanted: Callable[[], bool],
        if_not: Callable[[], None] | None = None,
        counts_until: float = 0,
    ) -> None:
        """Have it give way if it can, and if that is still wanted once it is ready to."""

        async def asking() -> None:
            had_output = occupant.has_output
            try:
                has_left = await occupant.give_way(why, is_wanted)
            finally:
                if (ours := self._asked.get(occupant)) and ours.task is task:
                    del self._asked[occupant]
            if has_left:
                self._count(had_output)
                self.remove(occupant)
            elif if_not:
                if_not()

        task = spawn(asking())
        self._asked[occupant] = _Asking(task, counts_until)

    @property
    def _askings(self) -> int:
        return len(self._asked) + len(self._offers or ())

    def _count(self, is_stream: bool) -> None:
        if is_stream:
            self.suspensions += 1
        else:
            self.restarts += 1

    def _give_unused_slots(self, line: Line[Waiting], endpoints: Collection[Endpoint]) -> None:
        for entry, rank in self.with_unused_slots(line.priority):
            if not line.entries:
                return
            if rank.endpoint in endpoints and self._decoders.admit_on(rank, entry.claim.priority):
                self._displace(entry)
        while self.is_on and line.entries and self.seating.has_lower(line.priority):
            free = self.seating.free_seat(endpoints, line.priority)
            if not (free and self._decoders.admit_on(free, above=line.priority + 1)):
                return

    def _displace(self, entry: Waiting) -> None:
        entry.claim.note_displaced()
        self._prefillers.send_one_back(entry, Reason.DISPLACED)

    def _next_to_give_way(
        self, occupants: Iterable[Occupant], priority: int, now: float
    ) -> Occupant | None:
        if not self.is_on:
            return None
        there = list(occupants)
        candidates = self._stalled(there, now) or list(self._below(there, priority, now))
        return self.seating.first_to_give_way(candidates, now)

    def _next_in_engine(self, lower: list[Occupant], now: float) -> Occupant | None:
        return self.seating.last_in_line(lower) or self.seating.first_to_give_way(lower, now)

    def _cheaper_elsewhere(
        self, ours: Occupant | None, ranks: Iterable[Rank], priority: int, now: float
    ) -> Choice | None:
        choice = None if self._offers is None else self._offers.best(ranks, priority, now)
        is_dearer = choice and ours and self.seating.losses(now)(ours) <= choice.loss
        return None if is_dearer else choice

    def _stalled(self, occupants: list[Occupant], now: float) -> list[Occupant]:
        return [one for one in occupants if one.is_stalled(now) and one not in self._asked]

    def _below(
        self, occupants: Iterable[Occupant], priority: int, now: float
    ) -> Iterator[Occupant]:
        for one in occupants:
            if one.claim.priority > priority and one not in self._asked and one.may_give_way(now):
                rank = one.reservation.rank
                # One that is still being prefilled has no seat to free, but only a slot.
                if one.sent_at < math.inf or rank.taken >= rank.endpoint_load.slots:
                    yield one

    def _ask_for_the_queue(self, occupant: Occupant, now: float) -> None:
        above = math.inf if occupant.is_stalled(now) else occupant.claim.priority
        is_wanted = partial(self._decoders.admit_on, occupant.reservation.rank, above)
        # If it declines, the next one is asked at once, so that it hides no one.
        why, until = why_of(occupant, now), now + PROMPTLY
        self.ask(occupant, why, is_wanted, lambda: self.look(clock.now()), until)

    def _seat(self, occupant: Occupant, now: float) -> None:
        """Ask those ahead of it in its engine to give way, as far as it lacks seats."""
        seating, offers, unseated = self.seating, self._offers, self._unseated[occupant]
        rank, priority = occupant.reservation.rank, occupant.claim.priority
        if not rank.seats.has_been_full:
            return
        unseated.note_others(seating.sent_by_others(rank), seating.running_for_others(rank), now)
        ahead = list(seating.ahead_of(occupant))
        leaving = sum(one.reservation.sequences for one in ahead if one in self._asked)
        leaving += 0 if offers is None else offers.leaving(rank, now)
        missing = seating.shortfall(occupant, unseated.of_others) - leaving
        lower = list(self._below(ahead, priority, now)) if missing > 0 else []

        def is_wanted() -> bool:
            is_waiting = occupant in self._unseated and not occupant.has_output
            return is_waiting and seating.shortfall(occupant, unseated.of_others) > 0

        while missing > 0 and self._askings < _MOST_AT_ONCE:
            if other := self._next_in_engine(lower, now):
                lower.remove(other)
                missing -= other.reservation.sequences
                self.ask(other, _FOR_A_HIGHER_PRIORITY, is_wanted)
            elif offers is not None and (choice := offers.best([rank], priority, now, Cost.WORK)):
                missing -= 1
                offers.ask(choice, priority, now, is_wanted)
            else:
                return

    def _is_running(self, occupant: Occupant, now: float) -> bool:
        """For one that has shown nothing, the gauges and our own count must agree."""
        unseated, reading = self._unseated[occupant], occupant.reservation.rank.seats.reading
        # The first reading after it was sent may have begun before that.
        is_new = reading.number > unseated.reading + 1 and now > occupant.sent_at + _GAUGES_LAG
        has_seat = self.seating.shortfall(occupant, unseated.of_others) <= 0
        return is_new and has_seat and not reading.waiting

    def _keep_ticking(self) -> None:
        if self._unseated and not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        for occupant in list(self._unseated):
            now = clock.now()
            if occupant.has_output or self._is_running(occupant, now):
                del self._unseated[occupant]
            else:
                self._seat(occupant, now)
        self._keep_ticking()


def why_of(occupant: Occupant, now: float) -> str:
    return "its client had stopped reading" if occupant.is_stalled(now) else _FOR_A_HIGHER_PRIORITY


def _can_be_full(rank: Rank) -> bool:
    return min(rank.seats.limit, rank.endpoint_load.slots, rank.ceiling) < math.inf
