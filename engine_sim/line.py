"""A rank's open requests, and the queue in which they wait for room to run."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from engine_sim.api.validation import Job
from engine_sim.core import Core


class Aborted(Exception):
    """The engine has aborted the request, and must report that to the client."""


@dataclass(eq=False)
class Ticket:
    """One open request on a rank. `has_seats` is set once it counts against `max_num_seqs`."""

    job: Job
    abort: Callable[[], None]
    has_seats: bool = False
    is_renewed: bool = True  # whether the rank renews its KV lease while it waits


class Line:
    """Tracks a rank's open requests, and lets at most `max_num_seqs` sequences run at once."""

    def __init__(self, core: Core, max_num_seqs: int | None) -> None:
        self.tickets: set[Ticket] = set()
        self.waiting: set[Ticket] = set()  # requests that wait for room or for their KV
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
        """Wait for room, in order of arrival. A request that exceeds the limit runs alone."""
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
