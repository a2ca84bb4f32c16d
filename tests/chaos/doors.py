"""The front doors of a chaos run, as their clients and their operator see them."""

import asyncio
from dataclasses import dataclass, field

import aiohttp

_PATIENCE = 90


@dataclass(eq=False)
class Life:
    """One process of a front door, from its start until it is killed."""

    name: str
    is_listed: bool = False  # whether the clients send it new requests
    is_killed: bool = False
    open: set = field(default_factory=set)  # requests, by their number
    # Once it is to be killed: its last /status, and the requests that were open after we asked.
    last_status: dict = None
    unreported: set = None
    last_open: frozenset = frozenset()  # those of them that were open already when we asked

    def begin(self, number):
        self.open.add(number)
        if self.unreported is not None:
            self.unreported.add(number)


class Door:
    """A front door's address, with the processes that have had it."""

    def __init__(self, part, client):
        self.part = part
        self.client = client
        self.lives = []
        self.begin_life()

    @property
    def life(self):
        return self.lives[-1]

    def begin_life(self):
        self.lives.append(Life(f"{self.part.name}, start {len(self.lives) + 1}"))

    async def ask(self, method, path, body=None):
        """Call an admin route, and call it again if the door is killed or has only just started."""
        async with asyncio.timeout(_PATIENCE):
            while True:
                life, was_listed = self.life, self.life.is_listed
                try:
                    answer = await self.client.ask(method, path, json=body)
                    # A new process may not have heard yet from the member that the call names.
                    if was_listed or answer.status != 404:
                        return answer
                except aiohttp.ClientError:
                    if was_listed and not life.is_killed:
                        raise
                await asyncio.sleep(0.1)

    async def call(self, path, body=None):
        answer = await self.ask("POST", path, body)
        assert answer.status == 200, f"{self.life.name}: {path}: {answer.status} {answer.body}"
        return answer.json

    async def status(self):
        return (await self.ask("GET", "/status")).json

    async def members(self):
        return (await self.status())["members"]

    async def take_last_status(self):
        """Read the counts that will die with the process."""
        self.life.unreported, self.life.last_open = set(self.life.open), frozenset(self.life.open)
        self.life.last_status = await self.status()
