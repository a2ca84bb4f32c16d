"""Keeping a number of workers running, and stopping them."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import AsyncIterator
from typing import Protocol

from pd_proxy.workers import messages
from pd_proxy.workers.child import Child, started
from pd_proxy.workers.connections import Dealer
from pd_proxy.workers.control import Gone
from proxy_core.endpoints.rhythm import until_multiple
from proxy_core.errors import describe
from proxy_core.tasks import running, spawn
from registry import clock

log = logging.getLogger(__name__)

_CHECK_INTERVAL = 0.5
# These count intervals and not seconds, so that our own freeze is not held against a worker.
_SILENT_AFTER, _HUNG_AFTER = 2, 60
_HUNG_WHILE_STARTING = 240
_MOST_FAILED_STARTS = 5
_FIRST_DELAY, _LONGEST_DELAY = 0.1, 5.0
# A worker that has lived this long is replaced at once.
_SETTLED = 10.0
_TIME_TO_STOP = 15.0
_POLL = 0.01


class Employer(Protocol):
    """What the workers are told, and what becomes of their messages."""

    def introduce(self, child: Child, is_replacement: bool) -> None: ...

    def handle(self, child: Child, message: object) -> object: ...

    async def carry(self, child: Child) -> None:
        """Carry what it shares with the other workers, until it ends."""

    async def check(self, child: Child) -> None:
        """Return once it has answered, or has gone."""


class Crew:
    """Each number has one process at a time, and the next starts only when that has gone."""

    def __init__(self, size: int, employer: Employer, http: Dealer, telemetry: Dealer | None):
        self.children: dict[int, Child] = {}
        self.failure = ""  # why we have given up
        self.is_ending = False
        self.has_started = asyncio.Event()
        self._size, self._employer, self._dealers = size, employer, (http, telemetry)

    @property
    def ready(self) -> list[Child]:
        return [child for child in self.children.values() if child.is_ready]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The block begins when all are ready, or there is a `failure`. Its end kills them."""
        async with running(*map(self._keep, range(self._size))):
            while len(self.ready) < self._size and not self.failure:
                await asyncio.sleep(_POLL)
            self.has_started.set()
            yield

    def replace_no_more(self) -> None:
        self.is_ending = True

    async def stop(self) -> None:
        self.replace_no_more()
        await asyncio.gather(*map(self.stop_one, self.children.values()))

    async def stop_one(self, child: Child) -> None:
        child.control.tell(messages.Stop())
        deadline = clock.now() + (
            _CHECK_INTERVAL if child.is_silent and child.is_ready else _TIME_TO_STOP
        )
        while self.children.get(child.number) is child:
            if clock.now() > deadline:
                child.kill()
            await asyncio.sleep(_POLL)

    async def _keep(self, number: int) -> None:
        failed_starts, delay = 0, 0.0
        while not self.is_ending:
            began = clock.now()
            was_ready, what_happened = await self._run_one(number)
            if self.is_ending:
                return
            failed_starts = 0 if was_ready else failed_starts + 1
            if not self.has_started.is_set() or failed_starts == _MOST_FAILED_STARTS:
                self._give_up(what_happened)
                return
            if was_ready and clock.now() > began + _SETTLED:
                delay = 0
            log.warning("%s; another takes its place", what_happened)
            await asyncio.sleep(delay)
            delay = min(max(2 * delay, _FIRST_DELAY), _LONGEST_DELAY)

    def _give_up(self, why: str) -> None:
        self.failure = why
        self.replace_no_more()
        if self.has_started.is_set():
            # Whatever has started us can do better than a door that is short of a worker for good.
            log.error("stopping, since %d workers in a row could not start", _MOST_FAILED_STARTS)
            signal.raise_signal(signal.SIGTERM)

    async def _run_one(self, number: int) -> tuple[bool, str]:
        async with contextlib.AsyncExitStack() as stack:
            try:
                child = await stack.enter_async_context(started(number, *self._dealers))
            except OSError as error:
                return False, f"cannot start worker {number}: {describe(error)}"
            self.children[number] = child
            stack.callback(self.children.pop, number)
            self._employer.introduce(child, is_replacement=self.has_started.is_set())
            carrying = spawn(self._employer.carry(child))
            async with running(self._prepare(child), self._watch(child)):
                await child.control.run(lambda message: self._employer.handle(child, message))
                child.retire()
                ending = await child.ending()
                await carrying
        return child.is_ready, child.why_not_started or f"{child} {ending}"

    async def _prepare(self, child: Child) -> None:
        try:
            await child.control.ask(messages.GetReady())
        except Gone:
            child.control.tell(messages.Stop())
            return
        await self._employer.check(child)
        if not self.is_ending:
            child.note_ready()
            if self.has_started.is_set():
                log.info("%s serves", child)

    async def _watch(self, child: Child) -> None:
        while True:
            # All are checked at one moment, which wakes us less often.
            await asyncio.sleep(until_multiple(_CHECK_INTERVAL, clock.now()))
            checking, missed = spawn(self._employer.check(child)), 0
            while not (await asyncio.wait([checking], timeout=_CHECK_INTERVAL))[0]:
                missed += 1
                child.note_silence(missed >= _SILENT_AFTER)
                if missed == (_HUNG_AFTER if child.is_ready else _HUNG_WHILE_STARTING):
                    seconds = missed * _CHECK_INTERVAL
                    log.warning("%s has not answered for %g s, so it is killed", child, seconds)
                    child.kill()
            child.note_silence(False)
