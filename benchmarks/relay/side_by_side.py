"""Loading several subjects at once, so that the machine's changing speed affects all alike."""

import asyncio
import contextlib
import random
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from benchmarks.relay.cases import Case
from benchmarks.relay.client import Fetcher
from benchmarks.relay.http2 import Http2Fetcher
from benchmarks.relay.loads import CpuClock, PerProgram
from benchmarks.relay.requests import Request
from benchmarks.relay.subjects import STEP_TIME, Subject

_WARM_UP_TOKENS, _WARM_UP_REQUESTS = 25, 2
_LONGEST_RAMP = 1.0
_DEADLINE = 120
# What a program does just after a reply, such as logging it, counts too.
_AFTERMATH = 0.1


@dataclass(frozen=True)
class Side:
    """A subject, and the requests that it gets."""

    subject: Subject
    case: Case


class Load:
    """Each client sends a request to every side, and its next when all have answered rightly."""

    def __init__(self, sides: Sequence[Side]) -> None:
        self.sent = 0  # to each side
        self._sides, self._case = sides, sides[0].case
        self._rng = random.Random()
        # Sides with the same case get the very same requests.
        cases = {side.case for side in sides}
        self._askers = [
            {case: case.asker(self._rng) for case in cases} for _ in range(self._case.at_once)
        ]
        self._connections: dict[Side, list[Fetcher] | list[Http2Fetcher]] = {}

    @contextlib.asynccontextmanager
    async def warmed_up(self) -> AsyncIterator[None]:
        """Open the connections, fill the programs' pools, and show them each conversation."""
        try:
            for side in self._sides:
                self._connections[side] = await _connect(side)
            await self._send(min(self._case.tokens, _WARM_UP_TOKENS), _WARM_UP_REQUESTS, ramp=0)
            yield
        finally:
            for connections in self._connections.values():
                for connection in connections:
                    connection.close()

    async def round(self) -> list[PerProgram]:
        """Return each side's microseconds of CPU for a request."""
        case, clocks = self._case, [CpuClock(side.subject) for side in self._sides]
        # Long streams do not all begin in the same step.
        ramp = min(_LONGEST_RAMP, case.tokens * STEP_TIME / 6) if case.each == 1 else 0
        await self._send(case.tokens, case.each, ramp)
        await asyncio.sleep(_AFTERMATH)
        return [clock.microseconds_per(case.at_once * case.each) for clock in clocks]

    async def _send(self, tokens: int, each: int, ramp: float) -> None:
        async def client(number: int) -> None:
            await asyncio.sleep(self._rng.uniform(0, ramp))
            for _ in range(each):
                requests = {case: one.ask(tokens) for case, one in self._askers[number].items()}
                # The side that is asked first gets its tokens first, which affects its cost.
                sides = self._rng.sample(self._sides, len(self._sides))
                await asyncio.gather(*(self._fetch(s, number, requests[s.case]) for s in sides))
                self.sent += 1

        async with asyncio.timeout(_DEADLINE):
            await asyncio.gather(*map(client, range(self._case.at_once)))

    async def _fetch(self, side: Side, client: int, request: Request) -> None:
        reply = await self._connections[side][client].fetch(request)
        if not request.is_answered_by(reply):
            raise WrongReply(f"{side.subject.name}, for {side.case.title}: …{reply[-1000:]!r}")


class WrongReply(Exception):
    """A reply was not what the engine generated."""


async def _connect(side: Side) -> list[Fetcher] | list[Http2Fetcher]:
    port, door, clients = side.subject.port, side.subject.front_door, side.case.at_once
    tls = door.tls if door else None
    if side.case.transport == "http2" and tls:
        return [await Http2Fetcher.connect(port, tls)] * clients
    return [await Fetcher.connect(port, tls) for _ in range(clients)]
