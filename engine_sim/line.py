"""The requests that a rank has, from their arrival to their end, and their wait for room."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from engine_sim.api.validation import Job
from engine_sim.core import Core


class Aborted(Exception):
    """The engine has ended the request, and tells its client so."""


@dataclass(eq=False)
class Ticket:
    job: Job
    abort: Callable[[], None]
    has_seats: bool = False


class Line:
    def __init__(self, core: Core, max_num_seqs: int | None) -> None:
        self.tickets: set[Ticket] = set()
        self.waiting: set[Ticket] = set()  # for room, or for KV
        self._core = core
        self._limit = max_num_seqs
        self._seated = 0
        self._front = asyncio.Lock()
        self._departure = asyncio.Event()
        self._arrival = asyncio.Event()

    def join(self, ticket: Ticket) -> None:
        self.tickets.add(ticket)
        self.waiting.add(ticket)
        self._arrival.set()

    async def admit(self, ticket: Ticket) -> None:
        """First come, first served. A request too large for the limit runs alone."""
        seats = ticket.job.sequences
        async with self._front:
            while self._limit and self._seated and self._seated + seats > self._limit:
                await self._next_departure()
            await self._core.until_it_can_step()
            self._seated += seats
            ticket.has_seats = True

    def leave(self, ticket: Ticket) -> None:
        self.tickets.remove(ticket)
        self.waiting.discard(ticket)
        if ticket.has_seats:
            self._seated -= ticket.job.sequences
        self._departure.set()

    async def until_none_is_seated(self) -> None:
        while self._seated:
            await self._next_departure()

    async def until_someone_waits(self) -> None:
        while not self.waiting:
            self._arrival.clear()
            await self._arrival.wait()

    async def _next_departure(self) -> None:
        self._departure.clear()
        await self._departure.wait()
