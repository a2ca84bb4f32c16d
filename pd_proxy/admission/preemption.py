"""Taking a decode slot from one request for another that waits. These give way, in this order:

1. A request of a lower priority that is only waiting for a prefiller. It loses nothing.
2. With --preempt, a stream whose client has stopped reading, whatever its priority.
3. With --preempt, a request of a lower priority, which seating.py chooses.

A request can also find itself waiting inside an engine, as when the rank turns out to have fewer
seats than we thought. With --preempt, lower priorities then give way until it has its seats.
"""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from pd_proxy.admission.order import Line
from pd_proxy.admission.queue import Queue, Waiting
from pd_proxy.admission.seating import Occupant, Seating
from proxy_core.endpoints.endpoint import Endpoint, Rank
from proxy_core.errors import Reason
from proxy_core.tasks import spawn
from registry import clock

_MOST_AT_ONCE = 32
_MOST_DISPLACEMENTS = 3
# A search that has found no one is not repeated for this long.
_REST = 0.04
# If a request has not given way after this long, another is asked too.
_PROMPTLY = 0.1
_TICK = 0.05
_FOR_A_HIGHER_PRIORITY = "a request of a higher priority needed its slot"


class _Asking(NamedTuple):
    task: asyncio.Task[None]
    counts_until: float  # as a slot that is about to be free


class Preemptor:
    """Asks one deployment's requests to give way."""

    def __init__(self, prefillers: Queue, decoders: Queue) -> None:
        self.suspensions = self.restarts = 0
        self.is_on = False  # by --preempt
        self._prefillers, self._decoders = prefillers, decoders
        self._seating = Seating()
        self._asked: dict[Occupant, _Asking] = {}
        self._found_no_one_at: dict[int, float] = {}  # by the priority for which we searched
        # Those that may be waiting in an engine, each with the number of the reading at its start.
        self._unseated: dict[Occupant, int] = {}
        self._ticker: asyncio.TimerHandle | None = None

    def configure(self, is_on: bool) -> None:
        self.is_on = is_on

    def add(self, occupant: Occupant) -> None:
        self._seating.add(occupant)

    def note_sent(self, occupant: Occupant) -> None:
        """Its decoder has the request."""
        rank = occupant.reservation.rank
        if self.is_on and rank.has_gauges and self._seating.has_lower(occupant.claim.priority):
            self._unseated[occupant] = rank.seats.reading.number
            self._seat(occupant, clock.now())
            self._keep_ticking()

    def remove(self, occupant: Occupant) -> None:
        self._seating.remove(occupant)
        self._unseated.pop(occupant, None)
        if asking := self._asked.pop(occupant, None):
            asking.task.cancel()

    def look(self, now: float) -> None:
        on_their_way = sum(now < asking.counts_until for asking in self._asked.values())
        for line in self._decoders.order.lines():
            if now < self._found_no_one_at.get(line.priority, -math.inf) + _REST:
                continue
            endpoints = self._decoders.suitable(line.constraints)
            self._give_unused_slots(line, set(endpoints))
            wanted = len(line.entries) - on_their_way
            on_their_way = max(0, -wanted)
            for _ in range(min(wanted, _MOST_AT_ONCE - len(self._asked))):
                if not (occupant := self._next_to_give_way(endpoints, line.priority, now)):
                    self._found_no_one_at[line.priority] = now
                    break
                self._ask_for_the_queue(occupant, now)

    def can_make_room(self, endpoints: list[Endpoint], priority: int, now: float) -> bool:
        if not self.is_on:
            return False
        if any(one.claim.priority > priority for one in self._asked):
            return True
        has_lower = any(self._below(self._seating.at(endpoints), priority, now))
        return has_lower or self._seating.free_seat(endpoints, priority) is not None

    def streams(self) -> list[Occupant]:
        """Return those that have shown output, and are not being asked to give way."""
        return [one for one in self._seating if one.has_output and one not in self._asked]

    def ask(
        self, occupant: Occupant, why: str, is_wanted: Callable[[], bool], counts_until: float = 0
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
            elif counts_until:
                # The next one is asked at once, so that those which decline hide no one.
                self.look(clock.now())

        task = spawn(asking())
        self._asked[occupant] = _Asking(task, counts_until)

    def _count(self, is_stream: bool) -> None:
        if is_stream:
            self.suspensions += 1
        else:
            self.restarts += 1

    def _give_unused_slots(self, line: Line[Waiting], endpoints: Collection[Endpoint]) -> None:
        for entry, rank in self._waiting_for_prefillers(endpoints, line.priority):
            if not line.entries:
                return
            if self._decoders.admit_on(rank, above=entry.claim.priority):
                entry.claim.note_displaced()
                self._prefillers.send_one_back(entry, Reason.DISPLACED)
        while self.is_on and line.entries and self._seating.has_lower(line.priority):
            free = self._seating.free_seat(endpoints, line.priority)
            if not (free and self._decoders.admit_on(free, above=line.priority + 1)):
                return

    def _waiting_for_prefillers(
        self, endpoints: Collection[Endpoint], priority: int
    ) -> Iterator[tuple[Waiting, Rank]]:
        for line in reversed(self._prefillers.order.lines()):
            if line.priority <= priority:
                return
            for entry in list(reversed(line.entries)) if line.constraints.can_start_over else ():
                can_lose_slot = entry.claim.times_displaced < _MOST_DISPLACEMENTS
                if can_lose_slot and entry.decoder and entry.decoder.endpoint in endpoints:
                    yield entry, entry.decoder

    def _next_to_give_way(
        self, endpoints: list[Endpoint], priority: int, now: float
    ) -> Occupant | None:
        if not self.is_on:
            return None
        there = list(self._seating.at(endpoints))
        stalled = [one for one in there if one.is_stalled(now) and one not in self._asked]
        return self._seating.first_to_give_way(stalled or list(self._below(there, priority, now)))

    def _below(
        self, occupants: Iterable[Occupant], priority: int, now: float
    ) -> Iterator[Occupant]:
        for one in occupants:
            if one.claim.priority > priority and one not in self._asked and one.may_give_way(now):
                rank = one.reservation.rank
                # One that is still being prefilled has no seat to free, but only a slot.
                if one.sent_at < math.inf or rank.own_sequences >= rank.endpoint_load.slots:
                    yield one

    def _ask_for_the_queue(self, occupant: Occupant, now: float) -> None:
        above: float = occupant.claim.priority
        rank, why = occupant.reservation.rank, _FOR_A_HIGHER_PRIORITY
        if occupant.is_stalled(now):
            above, why = math.inf, "its client had stopped reading"
        self.ask(occupant, why, lambda: self._decoders.admit_on(rank, above), now + _PROMPTLY)

    def _seat(self, occupant: Occupant, now: float) -> None:
        """Ask those ahead of it in its engine to give way, as far as it lacks seats."""
        seating = self._seating
        if not occupant.reservation.rank.seats.has_been_full:
            return
        ahead = list(seating.ahead_of(occupant))
        leaving = [one for one in ahead if one in self._asked]
        missing = seating.shortfall(occupant) - sum(one.reservation.sequences for one in leaving)
        lower = list(self._below(ahead, occupant.claim.priority, now)) if missing > 0 else []

        def is_wanted() -> bool:
            is_waiting = occupant in self._unseated and not occupant.has_output
            return is_waiting and seating.shortfall(occupant) > 0

        while missing > 0 and len(self._asked) < _MOST_AT_ONCE:
            if not (other := seating.last_in_line(lower) or seating.first_to_give_way(lower)):
                return
            lower.remove(other)
            missing -= other.reservation.sequences
            self.ask(other, _FOR_A_HIGHER_PRIORITY, is_wanted)

    def _keep_ticking(self) -> None:
        if self._unseated and not self._ticker:
            self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticker = None
        for occupant, number in list(self._unseated.items()):
            rank = occupant.reservation.rank
            # The first reading after it was sent may have begun before that.
            is_running = rank.seats.reading.number > number + 1 and not rank.seats.reading.waiting
            if occupant.has_output or is_running:
                del self._unseated[occupant]
            else:
                self._seat(occupant, clock.now())
        self._keep_ticking()
