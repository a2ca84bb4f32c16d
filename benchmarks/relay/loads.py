"""The loads that the benchmark sends through one subject, and the figures that they return."""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator

from benchmarks.relay.client import Client, Timings, request_bytes
from benchmarks.relay.subjects import Subject

PROMPT_BYTES = 4_000
_LONGEST_DELAY = 0.1
_OPENED_AT_ONCE = 100
_ENDLESS = 10**6
_DEADLINE = 300

PerProgram = dict[str, float]


class CpuClock:
    """Measures the CPU time that each of a subject's programs uses from now on."""

    def __init__(self, subject: Subject) -> None:
        self._meters = subject.meters
        self._start = {name: meter.cpu_seconds() for name, meter in self._meters.items()}

    def microseconds_per(self, count: int) -> PerProgram:
        return {
            name: (meter.cpu_seconds() - self._start[name]) * 1e6 / count
            for name, meter in self._meters.items()
        }


@contextlib.asynccontextmanager
async def connected(subject: Subject, count: int) -> AsyncIterator[list[Client]]:
    clients: list[Client] = []
    try:
        async with asyncio.timeout(_DEADLINE):
            for _ in range(count):
                clients.append(await Client.connect(subject.port))
            yield clients
    finally:
        for client in clients:
            client.close()


async def staggered(
    subject: Subject, clients: int, tokens: int, each: int, timings: Timings
) -> None:
    """Requests that arrive at random moments of the engine's step."""
    request, rng = request_bytes(PROMPT_BYTES, tokens), random.Random(0)

    async def repeat(client: Client) -> None:
        for _ in range(each):
            await asyncio.sleep(rng.uniform(0, _LONGEST_DELAY))
            await client.stream(request, tokens, timings)

    async with connected(subject, clients) as connections:
        await asyncio.gather(*map(repeat, connections))


async def one_at_a_time(
    subject: Subject, prompt_bytes: int, tokens: int, times: int, timings: Timings
) -> None:
    request = request_bytes(prompt_bytes, tokens)
    async with connected(subject, 1) as [client]:
        for _ in range(times):
            await client.stream(request, tokens, timings)


@contextlib.asynccontextmanager
async def open_streams(
    subject: Subject, count: int, timings: Timings | None = None
) -> AsyncIterator[list[Client]]:
    """Keep streams running for the length of the block. Raises if any of them ends."""
    request, tasks = request_bytes(PROMPT_BYTES, _ENDLESS), []
    async with connected(subject, count) as clients:
        try:
            for start in range(0, count, _OPENED_AT_ONCE):
                wave, clock = clients[start : start + _OPENED_AT_ONCE], CpuClock(subject)
                tasks += [asyncio.create_task(c.stream(request, _ENDLESS, timings)) for c in wave]
                await asyncio.gather(*(client.started.wait() for client in wave))
                # Rest, because a PD proxy refuses requests once its core has been full for seconds.
                await asyncio.sleep(max(clock.microseconds_per(10**6).values(), default=0))
            yield clients
            if ended := [task.exception() for task in tasks if task.done()]:
                raise RuntimeError(f"{len(ended)} of {count} streams failed: {ended[0]}")
        finally:
            for task in tasks:
                task.cancel()


async def steady_cpu(subject: Subject, clients: list[Client], seconds: float) -> PerProgram:
    """CPU per token of streams that are already open."""
    before, clock = sum(client.tokens for client in clients), CpuClock(subject)
    await asyncio.sleep(seconds)
    return clock.microseconds_per(sum(client.tokens for client in clients) - before)


async def until_at_rest(subject: Subject) -> None:
    """Wait until a subject is idle again, so that the next one has the machine to itself."""
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        clock = CpuClock(subject)
        await asyncio.sleep(0.2)
        if sum(clock.microseconds_per(1).values()) < 25_000:
            return
