"""The front doors of a chaos run, as their clients and their operator see them."""

import asyncio
import contextlib
import random
import re
import time
from collections import Counter, deque
from dataclasses import dataclass, field

import aiohttp
import psutil

_PATIENCE = 90
# A request that has ended this recently may not be in the usage log yet.
_LOGGING_SECONDS = 1


@dataclass(eq=False)
class Life:
    """One run of a front door, from its start until it is killed or has drained."""

    name: str
    is_listed: bool = False  # whether the clients send it new requests
    is_draining: bool = False
    open: set = field(default_factory=set)  # requests, by their ids
    sent: set = field(default_factory=set)
    answered: set = field(default_factory=set)  # those that must be in the usage log
    # What a process takes with it when it ends: its requests, and its leases of other requests.
    unreported: set = field(default_factory=set)
    unreported_leases: int = 0
    is_doomed: bool = False  # one of its processes is about to end
    last_open: frozenset = frozenset()  # the requests that were open already when it was doomed
    last_counts: Counter = None  # its metrics, once it has ended
    is_missing_pause: bool = False
    missed_pause: set = field(default_factory=set)  # the requests that were open meanwhile
    _latest: deque = field(default_factory=lambda: deque(maxlen=1000))

    @contextlib.contextmanager
    def serving(self, request_id):
        self.open.add(request_id)
        self.sent.add(request_id)
        if self.is_doomed:
            self.unreported.add(request_id)
        if self.is_missing_pause:
            self.missed_pause.add(request_id)
        try:
            yield
        finally:
            self.open.remove(request_id)

    def note_answer(self, request_id):
        if not self.may_break(request_id):
            self.answered.add(request_id)
            self._latest.append((time.monotonic(), request_id))

    def may_break(self, request_id):
        return request_id in self.unreported and not self.is_draining

    def doom(self):
        self.is_doomed, self.last_open = True, frozenset(self.open)
        self.unreported |= self.open
        if not self.is_draining:
            since = time.monotonic() - _LOGGING_SECONDS
            self.answered -= {request_id for at, request_id in self._latest if at > since}


class Door:
    """A front door's address, with the processes that have had it."""

    def __init__(self, part, client, usage_log):
        self.part = part
        self.client = client
        self.usage_log = usage_log
        self.lives = []
        self.begin_life()

    @property
    def life(self):
        return self.lives[-1]

    @property
    def workers(self):
        return psutil.Process(self.part.service.process.pid).children()

    def begin_life(self):
        self.lives.append(Life(f"{self.part.name}, start {len(self.lives) + 1}"))

    def is_among(self, names):
        return any(name.endswith(f":{self.part.port}") for name in names)

    async def ask(self, method, path, body=None):
        """Call an admin route, and call it again if the door is killed or has only just started."""
        async with asyncio.timeout(_PATIENCE):
            while True:
                life, was_listed = self.life, self.life.is_listed
                try:
                    with life.serving(call := object()):
                        answer = await self.client.ask(method, path, json=body)
                    # The workers of a supervisor that was killed cut their calls short.
                    was_cut = answer.status >= 500 and call in life.unreported
                    # A new process may not have heard yet from the member that the call names.
                    if not was_cut and (was_listed or answer.status != 404):
                        return answer
                except aiohttp.ClientError:
                    if was_listed and call not in life.unreported:
                        raise
                await asyncio.sleep(0.1)

    async def status(self):
        return (await self.ask("GET", "/status")).json

    async def members(self):
        return (await self.status())["members"]

    async def samples(self, name):
        """Yield the labels and values of metrics. Unlike /status, they count this door alone."""
        page = (await self.ask("GET", "/metrics")).body.decode()
        found = re.findall(rf"^lockstep_({name})_total(\{{.*}})? (\S+)$", page, re.MULTILINE)
        return [
            (name, dict(re.findall(r'(\w+)="(.*?)"', labels)), int(float(value)))
            for name, labels, value in found
        ]

    async def counts(self):
        counts = Counter()
        for name, labels, value in await self.samples(r"\w+"):
            counts[(name, labels["cause"]) if name == "local_prefills" else name] += value
        return counts

    async def doom(self):
        """Call this before one of its processes ends. Return the counts that may die with it."""
        self.life.doom()
        self.life.unreported_leases += (await self.status())["kv_leases"]
        return await self.counts()


class Operator:
    """Sends an admin call to any one door, or to each if they share nothing."""

    def __init__(self, doors, are_joined):
        self._doors, self._are_joined = doors, are_joined
        self._rng = random.Random(0)

    def choose(self, but=None):
        if not self._are_joined:
            return self._doors
        listed = [door for door in self._doors if door.life.is_listed and door is not but]
        return [self._rng.choice(listed)]

    async def call(self, path, body=None, but=None):
        """Return the answers. A door that lacks the store refuses, and then another is tried."""
        async with asyncio.timeout(_PATIENCE):
            while True:
                answers = [await door.ask("POST", path, body) for door in self.choose(but)]
                if not (self._are_joined and answers[0].status == 503):
                    break
                await asyncio.sleep(0.3)
        for answer in answers:
            assert answer.status == 200, f"{path}: {answer.status} {answer.body}"
        return [answer.json for answer in answers]

    async def pause(self, query, but=None):
        if self._are_joined:
            return await self.call(f"/pause?{query}", but=but)
        *holding, telling = self._rng.sample(self._doors, len(self._doors))
        await Operator(holding, are_joined=False).call(f"/pause?{query}&hold_only=true")
        return await Operator([telling], are_joined=False).call(f"/pause?{query}")
