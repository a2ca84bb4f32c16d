"""Clients that press on every limit of a deployment of its own, at all doors, through all faults.

Its two engines have no faults, and its requests are never suspended or left. So what the engines
log is what the doors have let in. One of them is drained nearly all the time.
"""

import asyncio
import itertools
import json
import math
import random
import time

import aiohttp

from tests.chaos import excess
from tests.chaos.load import LOST, WRONG, is_shed, post
from tests.support.replies import Answer, question, right_text, words
from tests.support.rig import COMPLETIONS
from tests.support.waiting import until

LIMITED, ENGINE, RESERVE = "limited", "limited engine", "reserve engine"
PER_RANK, CONCURRENT, PER_MINUTE = 6, 3, 120
STEP_TIME = 0.05
_LONG, _SHORT, _PROMPT_TOKENS = 20, 1, 9
_DEADLINE = 60
_MOST_OPEN = 16
_LIMITS = {
    # Its weight would give it most of the slots, so that only its limit holds it back.
    "capped": {"max-concurrent": CONCURRENT, "weight": 8},
    "bulk": {},
    "rated": {"requests-per-minute": PER_MINUTE},
    "thrifty": {"tokens-per-minute": PER_MINUTE * (_PROMPT_TOKENS + _SHORT)},
}
TENANTS = {name: {"priority": "low", "queue-timeout": 120} | it for name, it in _LIMITS.items()}
_RATED = "rated", "thrifty"
_PROMPT = words(_PROMPT_TOKENS)


class Limits:
    """Sends those requests, and afterwards says which limit was not kept."""

    def __init__(self, fleet, complain):
        self.figures = {}
        self._fleet, self._complain = fleet, complain
        self._rng, self._numbers = random.Random(0), itertools.count()
        self._asked = {}  # by id
        self._drains = []
        self._have_been_refused = set()

    async def keep_pressing(self, is_enough):
        async def one_by_one(tenant):
            while not is_enough():
                if not await self._ask(tenant, _LONG):
                    await asyncio.sleep(0.5)

        async def at_twice_the_rate(tenant):
            # An open request is charged only an estimate, so many at once would blur the rate.
            room = asyncio.Semaphore(_MOST_OPEN)
            while not is_enough():
                await room.acquire()
                asking = group.create_task(self._ask(tenant, _SHORT))
                asking.add_done_callback(lambda _: room.release())
                # It first empties its bucket.
                await asyncio.sleep(30 / PER_MINUTE if tenant in self._have_been_refused else 0.05)

        async with asyncio.TaskGroup() as group:
            for tenant in ["capped"] * (CONCURRENT + 2) + ["bulk"] * PER_RANK:
                group.create_task(one_by_one(tenant))
            for tenant in _RATED:
                group.create_task(at_twice_the_rate(tenant))

    async def drain_reserve(self):
        body = {"instances": self._fleet.parts[RESERVE].address}
        await self._fleet.operator.call("/instances/drain", body)
        self._drains.append(excess.Drain(time.time()))

    async def use_reserve_briefly(self):
        reserve = self._fleet.parts[RESERVE]
        before, self._drains[-1].end = len(self._runs(RESERVE)), time.time()
        await self._fleet.operator.call("/instances/add", {"instances": reserve.address})
        await until(lambda: len(self._runs(RESERVE)) > before, _DEADLINE, longest_delay=0.5)
        await self.drain_reserve()

    async def problems(self):
        """Call this once all is calm."""
        absences, problems = self._fleet.store.absences, await self._lost_slots()
        runs = {name: self._runs(name) for name in (ENGINE, RESERVE)}
        capped = [run for its in runs.values() for run in its if run.tenant == "capped"]
        limited = {f"the {name}'s --max-per-rank": (its, PER_RANK) for name, its in runs.items()}
        for name, (its, limit) in (limited | {"max-concurrent": (capped, CONCURRENT)}).items():
            problems += [f"{name}: {one}" for one in excess.of_slots(its, limit, absences)]
            self.figures[name] = f"{limit}; at most {excess.peak(its)} at once, in {len(its)}"
        problems += excess.of_drains(runs[RESERVE], self._drains, absences)
        for tenant in _RATED:
            asked = [one for one in self._asked.values() if one.tenant == tenant]
            problems += [f"{tenant}: {one}" for one in excess.of_rate(asked, PER_MINUTE, absences)]
            served, due = sum(one.is_served for one in asked), excess.due(asked, PER_MINUTE)
            self.figures[f"the rate of {tenant}"] = f"{served} served, {due} due, of {len(asked)}"
        return problems

    async def _lost_slots(self):
        """Each door alone must be able to use both limits whole."""
        problems = []
        tenants = ["capped"] * CONCURRENT + ["bulk"] * (PER_RANK - CONCURRENT)
        for door in self._fleet.doors:
            started = time.time()
            await asyncio.gather(*(self._ask(tenant, 2 * _LONG, door) for tenant in tenants))
            runs = [run for run in self._runs(ENGINE) if run.start > started]
            if (most := excess.peak(runs)) < PER_RANK:
                problems.append(f"{door.life.name} alone could use only {most} of {PER_RANK} slots")
        return problems

    def _runs(self, engine):
        log = self._fleet.request_log(engine)
        entries = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else ())
        return [excess.Run.of(one, self._asked[one["tag"]]) for one in entries if one["tag"]]

    async def _ask(self, tenant, tokens, door=None):
        """Return whether it was served."""
        door = door or self._rng.choice([one for one in self._fleet.doors if one.life.is_listed])
        life, request_id = door.life, f"{tenant}-{next(self._numbers)}"
        asked = self._asked[request_id] = excess.Asked(
            tenant, door.part.name, time.time(), math.inf
        )
        body, answer = question(COMPLETIONS, _PROMPT, tokens, True, LIMITED), Answer(0, {}, b"")
        try:
            async with asyncio.timeout(_DEADLINE):
                await post(door, COMPLETIONS, body, request_id, tenant, answer)
        except (aiohttp.ClientError, TimeoutError) as error:
            is_unsent = life.is_draining and isinstance(error, aiohttp.ClientConnectorError)
            if not (is_unsent or life.may_break(request_id)):
                self._complain(f"{LOST}: {life.name}, {request_id}: {error!r}")
            return False
        if is_shed(answer):
            return False
        asked.answered = time.time()
        if answer.status == 429 and tenant != "bulk" and tenant.encode() in answer.body:
            self._have_been_refused.add(tenant)
        elif answer.status != 200 or b'"error"' in answer.body:
            self._complain(f"{LOST}: {life.name}, {request_id}: {answer.body[-400:]!r}")
        elif answer.texts != [right_text(_PROMPT, tokens)]:
            self._complain(f"{WRONG}: {life.name}, {request_id}: {answer.texts}")
        else:
            asked.is_served = True
        return asked.is_served
