"""A rank's step loop, and the collective in which the ranks of a DP group meet at each step."""

import asyncio
import functools
from collections.abc import Callable
from dataclasses import dataclass

from engine_sim.alarm import Alarm
from engine_sim.core import Core
from engine_sim.faults import Script
from engine_sim.sampler import Sampled, Sampler

# vLLM's ranks ask each other whether any has work only this often (`dp_sync_interval`).
_STEPS_BETWEEN_CHECKS = 16


class Collective:
    """A barrier that keeps each rank in a step until all have arrived, then frees them together.

    With `dummy_steps`, the ranks work in waves, as vLLM's do. A rank that gets work starts a wave.
    Every rank then takes every step, with or without work, until a check finds them all empty.
    """

    def __init__(
        self,
        size: int,
        step_time: float,
        time_per_token: float = 0,
        dummy_steps: bool = False,
        alarm: Alarm | None = None,
    ) -> None:
        self._size = size
        self.step_time = step_time
        self.time_per_token = time_per_token
        self.dummy_steps = dummy_steps
        self.in_wave = False
        self._alarm = alarm
        self._steps = 0
        self._wake_ranks: list[Callable[[], None]] = []
        self._heaviest, self._longest_prefill = 0, 0.0
        self._waiting: list[asyncio.Future[None]] = []

    def call_at_each_wave(self, wake_rank: Callable[[], None]) -> None:
        self._wake_ranks.append(wake_rank)

    async def step(self, context_tokens: int, prefill_time: float) -> None:
        """`context_tokens` is 0 for a dummy step."""
        if self.dummy_steps and not self.in_wave:
            self.in_wave, self._steps = True, 0
            for wake_rank in self._wake_ranks:
                wake_rank()
        loop = asyncio.get_running_loop()
        done = loop.create_future()
        self._waiting = [*(peer for peer in self._waiting if not peer.cancelled()), done]
        self._heaviest = max(self._heaviest, context_tokens)
        self._longest_prefill = max(self._longest_prefill, prefill_time)
        if len(self._waiting) == self._size:
            duration = self.step_time + self.time_per_token * self._heaviest
            release = functools.partial(_release, self._waiting)
            (self._alarm or loop).call_later(duration + self._longest_prefill, release)
            self._steps += 1
            if self._steps % _STEPS_BETWEEN_CHECKS == 0 and not self._heaviest:
                self.in_wave = False
            self._waiting, self._heaviest, self._longest_prefill = [], 0, 0
        await done


def _release(ranks: list[asyncio.Future[None]]) -> None:
    for rank in ranks:
        if not rank.cancelled():
            rank.set_result(None)


@dataclass(eq=False)
class Sequence:
    """One choice of a request, while it is being generated."""

    sampler: Sampler
    length: int
    on_step: Callable[[Sampled], None]
    prefill_time: float = 0  # which its first step takes besides
    has_stepped: bool = False


class Scheduler:
    """A rank's step loop, which announces each step and gives every running sequence a token."""

    def __init__(
        self,
        collective: Collective,
        announce_step: Callable[[int], None],
        faults: Script,
        spare_step: bool,
    ) -> None:
        self.running: set[Sequence] = set()
        self.core = Core(faults)
        self.steps = 0
        self.tokens = 0
        self.probe_tokens = 0  # those of `tokens` that were made for probes
        self._collective = collective
        self._announce_step = announce_step
        self._faults = faults
        self._spare_step = spare_step
        self._has_work = asyncio.Event()
        collective.call_at_each_wave(self._has_work.set)

    def add(self, sequence: Sequence) -> None:
        self.running.add(sequence)
        self._has_work.set()

    def abort(self, sequence: Sequence) -> None:
        # A step that has begun still finishes, because the rank cannot leave the collective.
        self.running.discard(sequence)

    async def run(self, after_step: Callable[[], None]) -> None:
        while True:
            while not (self.running or self._collective.in_wave):
                self._has_work.clear()
                await self._has_work.wait()
            await self.core.until_running_work_may_go_on()
            if not (batch := list(self.running)) and not self._collective.in_wave:
                continue
            if not self._faults.loses_announcement():
                self._announce_step(self.steps)
            self.core.begin_step()
            prefill_time = sum(one.prefill_time for one in batch if not one.has_stepped)
            await self._collective.step(sum(sequence.length for sequence in batch), prefill_time)
            self.core.end_step()
            self.steps += 1
            for sequence in batch:
                if sequence in self.running:
                    self._advance(sequence)
            after_step()

    def _advance(self, sequence: Sequence) -> None:
        # Model the spare step by making no token in the first step, so every token is a step late.
        is_first, sequence.has_stepped = not sequence.has_stepped, True
        if self._spare_step and is_first:
            return
        sampled = sequence.sampler.step()
        sequence.length += len(sampled.tokens)
        if sampled.finish_reason:
            self.running.remove(sequence)
        self.tokens += len(sampled.tokens)
        if sequence.sampler.job.is_probe:
            self.probe_tokens += len(sampled.tokens)
        sequence.on_step(sampled)
