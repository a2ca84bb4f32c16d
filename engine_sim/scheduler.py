"""A rank's step loop, and the collective in which the ranks of a DP group meet at each step."""

import asyncio
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass

from engine_sim.alarm import Alarm
from engine_sim.api.validation import Job
from engine_sim.config import Config
from engine_sim.core import Core
from engine_sim.faults import Script
from engine_sim.language import Context
from engine_sim.prefill import Prefill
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
    """One choice of a request, from when it has a seat."""

    job: Job
    order: tuple[int, int]  # among those that wait for the token budget; the lowest goes first
    prefill: Prefill
    loaded: Context | None  # its KV, if that came from a prefiller
    on_step: Callable[[Sampled], None]
    made: int = 0
    has_stepped: bool = False

    @property
    def length(self) -> int:
        return len(self.prefill.prompt) + self.made

    @functools.cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.job, self.prefill.prompt, self.prefill.context(self.loaded))


class Scheduler:
    """A rank's step loop, which announces each step and gives every running sequence a token."""

    def __init__(
        self,
        collective: Collective,
        announce_step: Callable[[int], None],
        faults: Script,
        config: Config,
    ) -> None:
        self.running: dict[Sequence, None] = {}  # in the order in which they began
        self.waiting: dict[Sequence, None] = {}  # for a step that has tokens left in its budget
        self.core = Core(faults)
        self.steps = 0
        self.tokens = 0
        self.probe_tokens = 0  # those of `tokens` that were made for probes
        self._collective = collective
        self._announce_step = announce_step
        self._faults = faults
        self._config = config
        self._has_work = asyncio.Event()
        collective.call_at_each_wave(self._has_work.set)

    def add(self, sequence: Sequence) -> None:
        place = self.waiting if self._config.max_num_batched_tokens else self.running
        place[sequence] = None
        self._has_work.set()

    def abort(self, sequence: Sequence) -> None:
        # A step that has begun still finishes, because the rank cannot leave the collective.
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)

    async def run(self, after_step: Callable[[], None]) -> None:
        while True:
            while not self._has_a_step_to_take():
                self._has_work.clear()
                await self._has_work.wait()
            await self.core.until_running_work_may_go_on()
            if not self._has_a_step_to_take():
                continue
            if not self._faults.loses_announcement():
                self._announce_step(self.steps)
            self.core.begin_step()
            batch, computed = self._schedule()
            prefill_time = self._config.compute_time * computed
            await self._collective.step(sum(sequence.length for sequence in batch), prefill_time)
            self.core.end_step()
            self.steps += 1
            for sequence in batch:
                if sequence in self.running and sequence.prefill.is_done:
                    self._advance(sequence)
            after_step()

    def _has_a_step_to_take(self) -> bool:
        return bool(self.running or self.waiting or self._collective.in_wave)

    def _schedule(self) -> tuple[list[Sequence], int]:
        """Return the next step's sequences, and how many prompt tokens it computes.

        As in vLLM, the running ones take what they need of the token budget first. A long prompt
        therefore holds up every later one, whatever its priority.
        """
        budget = self._config.max_num_batched_tokens or sys.maxsize
        batch, computed = [], 0
        for sequence in (*self.running, *sorted(self.waiting, key=lambda one: one.order)):
            if not budget:
                break
            self.waiting.pop(sequence, None)
            self.running[sequence] = None
            batch.append(sequence)
            chunk = sequence.prefill.compute(budget)
            budget, computed = budget - (chunk or 1), computed + chunk
        return batch, computed

    def _advance(self, sequence: Sequence) -> None:
        # Model the spare step by making no token in the first step, so every token is a step late.
        is_first, sequence.has_stepped = not sequence.has_stepped, True
        if self._config.spare_step and is_first:
            return
        sampled = sequence.sampler.step()
        sequence.made += len(sampled.tokens)
        if sampled.finish_reason:
            del self.running[sequence]
        self.tokens += len(sampled.tokens)
        if sequence.job.is_probe:
            self.probe_tokens += len(sampled.tokens)
        sequence.on_step(sampled)
