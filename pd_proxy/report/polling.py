"""Asking other workers on behalf of callers who may be many, and who must not wait long."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from pd_proxy.doors.messages import Worker
from proxy_core.tasks import spawn
from registry import clock

A = TypeVar("A")

PATIENCE = 1.0
# Between two rounds. So even if every worker is flooded, each is asked only 50 times a second.
_GAP_PER_WORKER = 0.02
_SHORTEST_GAP = 0.1


class Poll(Generic[A]):
    """Callers share the next round, so that no answer is older than their call.

    A worker that has not answered in time is neither asked nor waited for again until it has.
    """

    def __init__(
        self, workers: Callable[[], list[Worker]], ask: Callable[[Worker], Awaitable[A | None]]
    ) -> None:
        """`ask` must give up in the end, and then returns None."""
        self._workers, self._ask = workers, ask
        self._asking: dict[Worker, asyncio.Task[A | None]] = {}
        self._next: asyncio.Task[dict[Worker, A]] | None = None
        self._rounds = asyncio.Lock()
        self._free_at = -math.inf

    async def answers(self) -> dict[Worker, A]:
        self._next = self._next or spawn(self._round())
        return await asyncio.shield(self._next)

    def close(self) -> None:
        for task in filter(None, (self._next, *self._asking.values())):
            task.cancel()

    async def _round(self) -> dict[Worker, A]:
        async with self._rounds:
            await asyncio.sleep(max(0, self._free_at - clock.now()))
            self._next, workers = None, self._workers()
            self._free_at = clock.now() + max(_SHORTEST_GAP, _GAP_PER_WORKER * len(workers))
            asked = {one: spawn(self._ask_one(one)) for one in workers if one not in self._asking}
            if not asked:
                return {}
            self._asking |= asked
            done, _ = await asyncio.wait(asked.values(), timeout=PATIENCE)
        results = {one: task.result() for one, task in asked.items() if task in done}
        return {one: answer for one, answer in results.items() if answer is not None}

    async def _ask_one(self, worker: Worker) -> A | None:
        try:
            return await self._ask(worker)
        finally:
            del self._asking[worker]
