"""One data-parallel rank of a simulated engine."""

import asyncio
import functools
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import NamedTuple

from engine_sim.api.validation import Job
from engine_sim.kv.base import Dialect, Params
from engine_sim.kv.prefix_cache import PrefixCache
from engine_sim.language import Context
from engine_sim.line import Aborted, Line, Ticket
from engine_sim.sampler import Sampled, Sampler
from engine_sim.scheduler import Scheduler, Sequence

_RENEWALS_PER_LEASE = 6


class Gauges(NamedTuple):
    """The values that a rank shows in /metrics."""

    running: int = 0
    waiting: int = 0
    tokens: int = 0
    context: int = 0  # the tokens of the running sequences


class Rank:
    """Takes each request through one rank's queue, KV connector, prefix cache and step loop."""

    def __init__(self, scheduler: Scheduler, dialect: Dialect, stats: Counter[str]) -> None:
        self.scheduler = scheduler
        self.core = scheduler.core
        self.dialect = dialect
        self.stats = stats
        self.probe_stats: Counter[str] = Counter()
        self._config = dialect.channel.config
        self.cache = PrefixCache(self._config.cache_tokens)
        self.line = Line(self.core, self._config.max_num_seqs)
        self._gauges = Gauges()

    def stats_of(self, is_probe: bool) -> Counter[str]:
        return self.probe_stats if is_probe else self.stats

    def after_step(self) -> None:
        self.dialect.channel.ledger.read_notices()
        self.publish()

    def gauges(self) -> Gauges:
        """Return the metrics. As in vLLM, they go stale while the rank cannot step."""
        self._publish_if_stepping()
        return self._gauges

    def publish(self) -> None:
        scheduler = self.scheduler
        running, waiting = scheduler.running, self.line.waiting
        context = sum(one.length for one in running) if self._config.cache_tokens else 0
        self._gauges = Gauges(len(running), len(waiting), scheduler.tokens, context)

    async def keep_renewing_leases(self) -> None:
        channel = self.dialect.channel
        while True:
            await self.line.until_someone_waits()
            await self.core.until_it_can_step()
            self.dialect.renew([one.job.kv_params for one in self.line.waiting if one.is_renewed])
            await asyncio.sleep(channel.config.kv_lease / _RENEWALS_PER_LEASE)

    def release(self, params: Params) -> None:
        """Tell the prefiller to free KV that will not be read, as soon as this rank can step."""

        async def at_the_next_step() -> None:
            await self.core.until_it_can_step()
            await self.dialect.release(params)

        if params.get("do_remote_prefill"):
            self.dialect.channel.in_background(at_the_next_step())

    async def tokens(
        self, job: Job, mishap: str, hold_up: Callable[[], Awaitable[None]]
    ) -> AsyncGenerator[tuple[int, Sampled], None]:
        """Run a request, and yield a choice's index and its new tokens after each step.

        `mishap` is the kind of the injected fault, if any. `hold_up` is awaited before the request
        is admitted, so that a fault can strike before the first token.
        """
        made: asyncio.Queue[tuple[int, Sampled] | None] = asyncio.Queue()

        def on_step(choice: int, sampled: Sampled) -> None:
            made.put_nowait((choice, sampled))

        ticket = Ticket(job, abort=lambda: made.put_nowait(None), is_renewed=mishap != "late_read")
        sequences: list[Sequence] = []
        self.line.join(ticket)
        self._publish_if_stepping()
        try:
            for choice, context in enumerate(await self._wait(ticket, mishap, hold_up)):
                prompt = job.prompt_of(choice)
                listener = functools.partial(on_step, choice)
                seconds = 0 if choice else self._config.compute_time * job.computed_tokens
                sampler = Sampler(job, prompt, context)
                sequences.append(Sequence(sampler, len(prompt), listener, seconds))
                self.scheduler.add(sequences[-1])
            self.line.waiting.remove(ticket)
            unfinished = len(sequences)
            while unfinished:
                if (step := await made.get()) is None:
                    raise Aborted
                unfinished -= bool(step[1].finish_reason)
                yield step
        finally:
            for sequence in sequences:
                self.scheduler.abort(sequence)
            self.line.leave(ticket)
            self._publish_if_stepping()
            if not sequences and not (ticket.has_seats and self.dialect.outlasts_an_abort):
                self.release(job.kv_params)

    async def _wait(
        self, ticket: Ticket, mishap: str, hold_up: Callable[[], Awaitable[None]]
    ) -> list[Context]:
        abort_when_running = ticket.abort
        try:
            # An abort moves the deadline into the past, which interrupts any of the waits below.
            async with asyncio.timeout(None) as deadline:
                ticket.abort = lambda: None if deadline.expired() else deadline.reschedule(0)
                await hold_up()
                await self.line.admit(ticket)
                return await self._contexts(ticket.job, mishap)
        except TimeoutError:
            raise Aborted from None
        finally:
            ticket.abort = abort_when_running

    async def _contexts(self, job: Job, mishap: str) -> list[Context]:
        loaded = await self.dialect.receive(job, mishap) or [None] * job.sequences
        contexts: list[Context] = []
        moved, stats = 0, self.stats_of(job.is_probe)
        for number, prompt in enumerate(job.prompts):
            samples = loaded[number * job.n : (number + 1) * job.n]
            cached, made = self.cache.admit(prompt, job.cache_salt, job.weights_version, samples)
            contexts += made
            if samples[0] is None:
                stats["local_compute"] += len(prompt) - cached
                job.computed_tokens += len(prompt) - cached
            else:
                moved += len(prompt) - cached
                stats["external_kv_transfer"] += len(prompt)
                # vLLM reports the tokens whose KV came from a prefiller as cached.
                cached = len(prompt) - 1
            job.cached_tokens += cached
        if (passed_on := self.dialect.cached_tokens(job)) is not None:
            job.cached_tokens = passed_on
        stats["kv_moved"] += moved
        if seconds := self._config.transfer_time * moved:
            await asyncio.sleep(seconds)
        return contexts

    def _publish_if_stepping(self) -> None:
        # vLLM takes empty steps while requests are waiting, and those steps refresh its metrics.
        # The simulator takes no empty steps, so it refreshes the metrics here instead.
        if self.core.can_step:
            self.publish()
