"""A rank's open requests, and the queue in which they wait for room to run."""

import asyncio
import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from engine_sim.api.validation import Job
from engine_sim.core import Core


class Aborted(Exception):
    """The engine has aborted the request, and must report that to the client."""


@dataclass(eq=False)
class Ticket:
    """One open request on a rank. Each of its sequences needs a seat of its own."""

    job: Job
    order: tuple[int, int]  # the lowest goes first
    abort: Callable[[], None]
    on_seat: Callable[[], None]
    is_renewed: bool = True  # whether the rank renews its KV lease while it waits
    seats_given: int = 0
    seats_held: int = 0


class Line:
    """Tracks a rank's open requests, and lets at most `max_num_seqs` sequences run at once."""

    def __init__(self, core: Core, max_num_seqs: int | None) -> None:
        self.tickets: set[Ticket] = set()
        self.waiting: set[Ticket] = set()  # requests that wait for a first seat or for their KV
        self._core = core
        self._limit = max_num_seqs or math.inf
        self._seated = 0
        self._queue: list[Ticket] = []  # those that need more seats, in order
        self._is_held_up = asyncio.Event()
        self._departure = asyncio.Event()
        self._arrival = asyncio.Event()

    def sequences_waiting(self) -> list[tuple[Job, int]]:
        """Return each request that has sequences without a seat or without KV, and how many."""
        begun = (one for one in self._queue if one not in self.waiting)
        return [
            *((one.job, one.job.sequences) for one in self.waiting),
            *((one.job, one.job.sequences - one.seats_given) for one in begun),
        ]

    def join(self, ticket: Ticket) -> None:
        self.tickets.add(ticket)
        self.waiting.add(ticket)
        self._arrival.set()

    def ask_for_seats(self, ticket: Ticket) -> None:
        bisect.insort(self._queue, ticket, key=lambda one: one.order)
        self._give_seats()

    def free_seats(self, ticket: Ticket, count: int) -> None:
        ticket.seats_held -= count
        self._seated -= count
        self._departure.set()
        self._give_seats()

    def leave(self, ticket: Ticket) -> None:
        self.tickets.remove(ticket)
        self.waiting.discard(ticket)
        if ticket in self._queue:
            self._queue.remove(ticket)
        self.free_seats(ticket, ticket.seats_held)

    async def keep_giving_seats(self) -> None:
        """Give out the seats that were asked for while the rank could not step."""
        while True:
            await self._is_held_up.wait()
            await self._core.until_it_can_step()
            self._is_held_up.clear()
            self._give_seats()

    async def until_none_is_seated(self) -> None:
        while self._seated:
            self._departure.clear()
            await self._departure.wait()

    async def until_someone_waits(self) -> None:
        while not self.waiting:
            self._arrival.clear()
            await self._arrival.wait()

    def _give_seats(self) -> None:
        if self._queue and not self._core.can_step:
            self._is_held_up.set()
            return
        while self._queue and self._seated < self._limit:
            ticket = self._queue[0]
            self._seated += 1
            ticket.seats_held += 1
            ticket.seats_given += 1
            if ticket.seats_given == ticket.job.sequences:
                del self._queue[0]
            ticket.on_seat()
