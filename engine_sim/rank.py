"""One data-parallel rank of a simulated engine."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from engine_sim import request_log
from engine_sim.api.validation import Job
from engine_sim.kv.base import Dialect, Loaded, Params
from engine_sim.kv.prefix_cache import PrefixCache
from engine_sim.line import Aborted, Line, Ticket
from engine_sim.prefill import Prefill
from engine_sim.sampler import Sampled
from engine_sim.scheduler import Scheduler, Sequence

_RENEWALS_PER_LEASE = 6


class Gauges(NamedTuple):
    """The values that a rank shows in /metrics."""

    running: int = 0
    waiting: int = 0
    tokens: int = 0
    context: int = 0  # the tokens of the running sequences
    over_budget: int = 0  # those of `waiting` for which no step has had tokens left


class Rank:
    """Takes each request through one rank's queue, KV connector, prefix cache and step loop."""

    def __init__(self, scheduler: Scheduler, dialect: Dialect, stats: Counter[str]) -> None:
        self.scheduler = scheduler
        self.core = scheduler.core
        self.dialect = dialect
        self.stats = stats
        self.probe_stats: Counter[str] = Counter()
        self._config = dialect.channel.config
        self.cache = PrefixCache(self._config.cache_tokens, dialect.has_prefix_cache)
        self.line = Line(self.core, self._config.max_num_seqs)
        self._gauges = Gauges()
        self._arrivals = itertools.count()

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
        running, over_budget = scheduler.running, len(scheduler.waiting)
        waiting = over_budget + sum(count for _, count in self.line.sequences_waiting())
        context = sum(one.length for one in running) if self._config.cache_tokens else 0
        self._gauges = Gauges(len(running), waiting, scheduler.tokens, context, over_budget)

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
        sequences: list[Sequence] = []
        has_a_seat, running, arrived = asyncio.Event(), job.sequences, time.time()
        first_token_at: float | None = None
        params_as_sent = dict(job.kv_params)  # the front end has its own copy

        def on_seat() -> None:
            has_a_seat.set()
            if sequences:
                self.scheduler.add(sequences[ticket.seats_given - 1])

        def on_step(choice: int, sampled: Sampled) -> None:
            nonlocal running, first_token_at
            first_token_at = first_token_at or time.time()
            made.put_nowait((choice, sampled))
            # The last seat is freed with the request, so that a pause waits for its last event.
            if sampled.finish_reason and (running := running - 1):
                self.line.free_seats(ticket, 1)

        priority = job.priority if self._config.scheduling_policy == "priority" else 0
        place = priority if job.place is None else job.place
        order, is_renewed = (place, next(self._arrivals)), mishap != "late_read"
        ticket = Ticket(job, order, lambda: made.put_nowait(None), on_seat, is_renewed)
        self.line.join(ticket)
        self._publish_if_stepping()
        try:
            async with _abortable(ticket):
                await hold_up()
                prefills = await self._hashed(job)
                self.line.ask_for_seats(ticket)
                await has_a_seat.wait()
                loaded = await self._receive(job, mishap, prefills)
            for choice, context in enumerate(loaded):
                listener = functools.partial(on_step, choice)
                sequences.append(Sequence(job, order, prefills[choice // job.n], context, listener))
            for sequence in sequences[: ticket.seats_given]:
                self.scheduler.add(sequence)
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
            if not sequences and not (ticket.seats_given and self.dialect.outlasts_an_abort):
                self.release(job.kv_params)
            elif running and not job.stream and self.dialect.notifies_again:
                self.release(params_as_sent)
            if self._config.request_log and not job.is_probe:
                counts = [sequence.made for sequence in sequences]
                request_log.add(self._config, job, counts, not running, arrived, first_token_at)

    async def _hashed(self, job: Job) -> list[Prefill]:
        stats = self.stats_of(job.is_probe)
        prefills = [Prefill(job, prompt, self.cache, stats) for prompt in job.prompts]
        for prefill in prefills:
            await prefill.hash_blocks()
        return prefills

    async def _receive(self, job: Job, mishap: str, prefills: list[Prefill]) -> Loaded:
        loaded = await self.dialect.receive(job, mishap) or [None] * job.sequences
        firsts = zip(prefills, loaded[:: job.n], strict=True)
        moved = sum(prefill.receive(first) for prefill, first in firsts if first is not None)
        if moved and (passed_on := self.dialect.cached_tokens(job)) is not None:
            job.cached_tokens = passed_on
        self.stats_of(job.is_probe)["kv_moved"] += moved
        if seconds := self._config.transfer_time * moved:
            await asyncio.sleep(seconds)
        return loaded

    def _publish_if_stepping(self) -> None:
        # vLLM takes empty steps while requests are waiting, and those steps refresh its metrics.
        # The simulator takes no empty steps, so it refreshes the metrics here instead.
        if self.core.can_step:
            self.publish()


@contextlib.asynccontextmanager
async def _abortable(ticket: Ticket) -> AsyncIterator[None]:
    """Let the ticket's abort interrupt any wait in the block, by moving a deadline to the past."""
    abort_when_running = ticket.abort
    try:
        async with asyncio.timeout(None) as deadline:
            ticket.abort = lambda: None if deadline.expired() else deadline.reschedule(0)
            yield
    except TimeoutError:
        raise Aborted from None
    finally:
        ticket.abort = abort_when_running
