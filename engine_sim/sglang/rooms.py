"""The rooms in which the two legs of a hand-off meet, on the prefiller's bootstrap port.

- A room is known by its number and by the prefiller's rank. Nothing checks whose prompt it holds.
- A prefill starts only once a decoder has joined its room, and fails if that decoder has left.
- A prefill that leaves tells nobody, so its decoder goes on waiting.
"""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from aiohttp import web

from engine_sim.config import Config
from engine_sim.language import Context
from engine_sim.sglang.errors import Failed

JOIN = "/sim/rooms/join"
NO_TRANSFER = "2.2.2.2"  # as a bootstrap host


class Booking(NamedTuple):
    """Where a request says that one prompt's legs meet."""

    host: str | None
    port: int | None
    room: int
    prefill_rank: int | None

    @property
    def is_real(self) -> bool:
        return self.host not in (None, NO_TRANSFER)


class Kv(NamedTuple):
    context: Context
    cached_tokens: int


@dataclass
class Room:
    """One room on one rank of a prefiller."""

    number: int
    legs: int = 0
    joined: asyncio.Event = field(default_factory=asyncio.Event)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    kv: Kv | None = None
    is_deserted: bool = False  # whether its decoder has left without the KV

    def check(self, stage: str) -> None:
        if self.is_deserted:
            raise failure(stage, self.number, "Aborted by decode-side abort notification.")

    def fill(self, kv: Kv) -> None:
        self.check("Prefill transfer")
        self.kv = kv
        self.filled.set()


class Rooms:
    """An engine's account of its rooms. On a prefiller, it also holds the rooms themselves."""

    def __init__(self, config: Config) -> None:
        self.used: Counter[int] = Counter()  # the legs that each room has had on this engine
        self.waiting: list[int] = []  # the room of each leg that waits here for its other leg
        self.prefillers: set[str] = set()  # the bootstrap addresses that a decoder has reached
        self._config = config
        self._by_rank: defaultdict[int, dict[int, Room]] = defaultdict(dict)

    def routes(self) -> list[web.RouteDef]:
        return [web.post(JOIN, self._serve_join)]

    @contextlib.contextmanager
    def enter(self, number: int, rank: int | None) -> Iterator[Room]:
        rooms = self._by_rank[number % self._config.dp_size if rank is None else rank]
        room = rooms.setdefault(number, Room(number))
        room.legs += 1
        try:
            yield room
        finally:
            room.legs -= 1
            # A deserted room is kept, to fail a prefill that comes later.
            if not room.legs and not room.is_deserted:
                del rooms[number]

    @contextlib.asynccontextmanager
    async def wait(self, number: int, stage: str) -> AsyncIterator[None]:
        """Count a leg as waiting during the block, and fail it if that takes too long."""
        self.waiting.append(number)
        try:
            async with asyncio.timeout(seconds := self._config.room_timeout):
                yield
        except TimeoutError:
            raise failure(stage, number, f"Request {number} timed out after {seconds}s") from None
        finally:
            self.waiting.remove(number)

    async def _serve_join(self, request: web.Request) -> web.StreamResponse:
        """A decoder is in the room for as long as this request is open."""
        response = web.StreamResponse()
        with self.enter(*await request.json()) as room, contextlib.suppress(ConnectionError):
            room.joined.set()
            try:
                await response.prepare(request)
                await room.filled.wait()
            finally:
                room.is_deserted = room.kv is None
            await response.write_eof(msgspec.json.encode(room.kv))
        return response


def failure(stage: str, room: int, cause: str) -> Failed:
    error = f"KVTransferError(bootstrap_room={room}): {cause}"
    return Failed(f"{stage} failed for request with exception {error}", status=500)
