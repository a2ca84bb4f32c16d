"""The state of a rank's engine core. The HTTP server answers even when the core cannot step."""

import asyncio
import math

from engine_sim.faults import Script

# vLLM's engine core does nothing else during a step. The simulator blocks other work only once a
# step has lasted this many seconds, which keeps the timing of ordinary requests simple.
_LONG_STEP = 0.25


class Core:
    """Tracks whether a rank can step, or is paused, stuck or in the middle of a long step."""

    def __init__(self, faults: Script) -> None:
        self._not_stuck = faults.not_stuck
        self._takes_work = asyncio.Event()
        self._runs_work = asyncio.Event()
        self._step_ended = asyncio.Event()
        self._step_began = math.inf
        self.resume()

    @property
    def is_paused(self) -> bool:
        return not self._takes_work.is_set()

    @property
    def can_step(self) -> bool:
        return self._not_stuck.is_set() and not self.is_paused and not self._is_in_a_long_step()

    def pause(self, freeze_running: bool) -> None:
        self._takes_work.clear()
        if freeze_running:
            self._runs_work.clear()

    def resume(self) -> None:
        self._takes_work.set()
        self._runs_work.set()

    async def until_it_can_step(self) -> None:
        while not self.can_step:
            await self._not_stuck.wait()
            await self._takes_work.wait()
            if self._is_in_a_long_step():
                await self._step_ended.wait()

    async def until_running_work_may_go_on(self) -> None:
        while not (self._not_stuck.is_set() and self._runs_work.is_set()):
            await self._not_stuck.wait()
            await self._runs_work.wait()

    def begin_step(self) -> None:
        self._step_began = asyncio.get_running_loop().time()
        self._step_ended.clear()

    def end_step(self) -> None:
        self._step_began = math.inf
        self._step_ended.set()

    def _is_in_a_long_step(self) -> bool:
        return asyncio.get_running_loop().time() - self._step_began > _LONG_STEP
