"""The time that the queue takes to admit one request, with many tenants and many waiting."""

import asyncio
import random
import time

from benchmarks.relay.report import percentile, print_table
from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.queue import Queue, QueueRules
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.load import Reservation
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.simple import LeastTokens
from proxy_core.vllm.family import VLLM
from registry import clock

_NODES, _RANKS, _SLOTS = 4, 8, 4
_ADMISSIONS = 5000


async def report() -> None:
    rows = []
    for tenants, waiting in ((10, 100), (1000, 10_000), (10_000, 100_000)):
        times = await _admit(tenants, waiting)
        figures = sum(times) / len(times), percentile(times, 99)
        rows.append([f"{tenants:,}", f"{waiting:,}", *(f"{one:.0f}" for one in figures)])
    title = "From one request's end to the next one's admission, with the policy's choice (µs)"
    print_table(title, ["Tenants", "Waiting", "Mean", "p99"], rows)


async def _admit(tenants: int, waiting: int) -> list[float]:
    pool, draw = Pool("decode", LeastTokens(), _SLOTS, family=VLLM), random.Random(0)
    for number in range(_NODES):
        pool.add(EndpointSpec.parse(f"node{number}:1,dp={_RANKS}"), True).lifecycle.probe_passed()
    queue = Queue(pool, Matching(pool, pool))
    queue.configure(QueueRules(2 * waiting, 3600, waits_from=Priority.NORMAL))
    running: list[tuple[Claim, Reservation[Rank]]] = []

    async def request() -> None:
        tenant = draw.randrange(tenants)
        claim = Claim(str(tenant), tenant % len(Priority), weight=1 + tenant % 4, since=clock.now())
        demand = Demand(draw.randrange(100, 100_000))
        running.append((claim, await queue.reserve(Constraints(""), demand, claim)))

    tasks = [asyncio.create_task(request()) for _ in range(_NODES * _RANKS * _SLOTS + waiting)]
    await asyncio.sleep(0)
    times = []
    for _ in range(_ADMISSIONS):
        claim, reservation = running.pop(draw.randrange(len(running)))
        started = time.perf_counter()
        reservation.release()
        claim.settle(reservation.tokens // 2, 300)
        times.append(1e6 * (time.perf_counter() - started))
        tasks.append(asyncio.create_task(request()))
        while len(queue) < waiting or len(running) < _NODES * _RANKS * _SLOTS:
            await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    return times
