"""A chaos run warms up, injects overlapping faults under load, and then checks what is left.

The prefillers, the decoders and the front doors each have one fault at a time, though the faults of
the three overlap. A prefiller and a decoder are therefore always usable, so a request that a
front door refuses counts as lost. Reloads, and the faults of the store and of other deployments,
overlap with all.
"""

import asyncio
import contextlib
import itertools
import random
import shutil
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from lockstep_cli.local_cluster import LocalCluster
from tests.chaos import faults, sglang, stranded, usage
from tests.chaos.fleet import DECODE, FRONT_DOOR, KV_LEASE, PREFILL, SECOND, WORKERS, Fleet
from tests.chaos.limits import LIMITED, Limits
from tests.chaos.load import Load
from tests.chaos.store import STORE, Store, until_in_touch
from tests.support.doors import running_store
from tests.support.rig import nothing_is_open
from tests.support.waiting import until

_CLIENTS, _CLIENTS_OF_A_BRIEF_RUN = 36, 24
# A proxy needs thousands of requests to fill its bounded buffers and caches, and to reach its usual
# amount of uncollected garbage. Only growth after that shows a leak.
_SETTLING_REQUESTS = 5000
# The longest gap between two faults of a role, in seconds. The front doors' gap is long because
# most clients soon wait for one that is frozen.
_CALM = {PREFILL: 3, DECODE: 1, FRONT_DOOR: 25, SECOND: 15, faults.CONFIG: 8, faults.BOTH_ROLES: 90}
_CALM |= {STORE: 20, LIMITED: 60, sglang.ROOM_PREFILL: 15, sglang.ROOM_DECODE: 10, sglang.PLAIN: 20}


@dataclass
class Usage:
    """The memory and file descriptors that each proxy uses while it has no work."""

    memory: dict
    descriptors: dict  # several counts for each


@dataclass
class Result:
    """What a run has found. The run has passed if `problems` is empty."""

    load: Load
    faults: list
    overlaps: int  # faults that began during another
    recovery: Counter  # summed over all the front doors' processes, as is the next
    local_prefills: Counter
    kv: Counter  # the simulated prefillers' own counts
    findings: list  # about stranded KV, rooms, limits, drains, the usage logs and the store
    figures: dict  # about the limits and the store
    tracebacks: int
    still_holding: list  # the proxies that still count work as open
    warm: Usage
    settled: Usage  # once its buffers have filled
    end: Usage  # before the finale

    @property
    def problems(self):
        problems = [*self.load.complaints, *self.findings]
        problems += [f"the books of {name} are not at zero" for name in self.still_holding]
        if self.tracebacks:
            problems.append(f"the proxies logged {self.tracebacks} tracebacks")
        return problems


class Torment:
    """Injects faults, one at a time for each role and into all roles at once."""

    def __init__(self, fleet, load, limits, report):
        self.inflicted = []
        self.overlaps = 0
        self._fleet = fleet
        self._load = load
        self._limits = limits
        self._report = report
        self._active = 0
        self._turns = defaultdict(asyncio.Lock)  # by role

    async def run(self, deck, requests, seed, is_brief, needed):
        """Inject the faults in `deck`, until the requests are sent and those `needed` have struck.

        A brief run injects each one once, with only short gaps.
        """
        by_role = defaultdict(list)
        for fault in sorted(deck, key=self.inflicted.__contains__):
            by_role[faults.role_of(self._fleet, fault)].append(fault)
        is_enough = asyncio.Event()
        await self._fleet.until_all_are_used((PREFILL, DECODE, *sglang.EVERY_ROLE))

        async def keep_inflicting(role, own):
            rng = random.Random(f"{seed} {role}")
            for fault in own if is_brief else itertools.cycle(own):
                with contextlib.suppress(TimeoutError):
                    calm = 0.5 if is_brief else rng.uniform(0.2, 1) * _CALM[role]
                    await asyncio.wait_for(is_enough.wait(), calm)
                if is_enough.is_set():
                    return
                async with contextlib.AsyncExitStack() as turns:
                    for occupied in faults.roles_occupied_by(self._fleet, fault):
                        await turns.enter_async_context(self._turns[occupied])
                    await self._inflict(fault, rng)
                if (
                    not is_brief
                    and set(needed) <= set(self.inflicted)
                    and self._load.sent >= requests
                ):
                    is_enough.set()

        async with asyncio.TaskGroup() as group:
            for role, own in by_role.items():
                group.create_task(keep_inflicting(role, own))

    async def _inflict(self, fault, rng):
        self._report(f"{time.strftime('%X')} {self._load.sent:6} requests; {': '.join(fault)}")
        self.overlaps += self._active > 0
        self._active += 1
        with self._load.crashes.of(faults.sglang_cut_by(self._fleet, fault)):
            await faults.inflict(self._fleet, self._load, self._limits, rng, fault)
        self._active -= 1
        self.inflicted.append(fault)


async def run(
    seed,
    requests,
    only=None,
    report=lambda line: None,
    keep_logs=None,
    has_tenants=True,
    has_store=True,
):
    """Run until the requests are sent and every fault, or each one in `only`, has been injected."""
    # A deployment's processes would slow the start of a run that does not touch them.
    has_second = not only or any(fault in faults.OF_THE_SECOND for fault in only)
    has_sglang = not only or any(map(faults.is_of_sglang, only))
    async with contextlib.AsyncExitStack() as stack:
        store = Store(await stack.enter_async_context(running_store())) if has_store else None
        cluster = await stack.enter_async_context(LocalCluster())
        fleet = Fleet(cluster, has_second, has_sglang, has_tenants, store)
        try:
            async with store or contextlib.nullcontext(), fleet:
                return await _run(fleet, seed, requests, only, report)
        finally:
            if keep_logs:
                shutil.copytree(cluster.directory, keep_logs, dirs_exist_ok=True)


async def _run(fleet, seed, requests, only, report):
    load = Load(fleet.doors, fleet.weights, fleet.weights_of_sglang, seed, report)
    load.asks_second = SECOND in fleet.config.keys["deployments"]
    limits = Limits(fleet, load.complain) if fleet.has_limits else None
    torment = Torment(fleet, load, limits, report)
    every = faults.all_faults(fleet)
    deck = only or random.Random(seed).sample(every, len(every))

    async def under_load(is_enough):
        pressing = [limits.keep_pressing(is_enough)] if limits else []
        clients = range(_CLIENTS_OF_A_BRIEF_RUN if only else _CLIENTS)
        await asyncio.gather(*pressing, *(load.keep_asking(is_enough) for _ in clients))

    if limits:
        await limits.drain_reserve()
    await under_load(lambda: load.sent >= min(requests // 5, 1000))
    warm = None if only else await _usage_at_rest(fleet)

    async def under_faults(deck, until_sent, needed):
        async with asyncio.TaskGroup() as group:
            tormenting = group.create_task(torment.run(deck, until_sent, seed, bool(only), needed))
            await under_load(
                lambda: tormenting.done() and load.sent >= until_sent and not load.has_retries
            )

    settled = end = None
    if only:
        await under_faults(deck, requests, needed=deck)
    else:
        await under_faults(deck, max(requests // 4, _SETTLING_REQUESTS), needed=())
        settled = await _usage_at_rest(fleet)
        await under_faults(deck, requests * 9 // 10, needed=deck)
        end = await _usage_at_rest(fleet)
        await under_faults(finale := faults.finale(fleet), requests, needed=finale)
    findings, figures = await _sharing_at_rest(fleet, limits) if fleet.store else ([], {})
    holding = await _still_holding(fleet)
    kv, uncounted = await _kv_at_rest(fleet, load)
    findings += uncounted + await _usage_logs_at_rest(fleet) + await _rooms_at_rest(fleet)
    sums, status = (
        sum((await _last_counts(fleet)).values(), Counter()),
        await fleet.doors[0].status(),
    )
    recovery = Counter({name: sums[name] for name in status["recovery"]})
    prefills = Counter({cause: sums["local_prefills", cause] for cause in status["local_prefills"]})
    found = recovery, prefills, kv, findings, figures, fleet.logs().count("Traceback"), holding
    return Result(load, torment.inflicted, torment.overlaps, *found, warm, settled, end)


async def _last_counts(fleet):
    return {
        life: life.last_counts or await door.counts() for door in fleet.doors for life in door.lives
    }


async def _sharing_at_rest(fleet, limits):
    """Return what is wrong with the store and the limits, and some figures about them."""
    store = fleet.store
    await until_in_touch(fleet.doors)
    problems = await store.excess(workers=len(fleet.doors) - 1 + WORKERS)
    problems += await limits.problems() if limits else []
    figures = {"the store": f"{store.size} bytes at the end", **(limits.figures if limits else {})}
    return [*store.leaks, *problems], figures


async def _usage_logs_at_rest(fleet):
    def mismatches():
        return [one for door in fleet.doors for one in usage.mismatches(door)]

    with contextlib.suppress(AssertionError):
        await until(lambda: not mismatches(), seconds=3, longest_delay=1)
    return mismatches()


async def _rooms_at_rest(fleet):
    async def none_waits():
        return not (await fleet.rooms())[1].total()

    with contextlib.suppress(AssertionError):
        await until(none_waits, longest_delay=1)
    return sglang.misused_rooms(*await fleet.rooms())


async def _kv_at_rest(fleet, load):
    """Wait until all KV has been read, released or stranded. Return the counts, and any gaps."""

    async def none_is_held():
        await asyncio.sleep(0.05)
        return not (await fleet.kv())[0]["kv_held"]

    async def all_is_counted():
        uncounted[:] = stranded.uncounted(await _last_counts(fleet), load.life_of, expired)
        return not uncounted

    await until(none_is_held, seconds=10 * KV_LEASE)
    (kv, expired), uncounted = await fleet.kv(), []
    # A front door may give a lease up a little after its prefiller has.
    with contextlib.suppress(AssertionError):
        await until(all_is_counted, longest_delay=0.2)
    return kv, uncounted


async def _still_holding(fleet):
    names = []
    for proxy in fleet.proxies:
        try:
            await fleet.client_of(proxy).until_status(nothing_is_open)
        except AssertionError:
            names.append(proxy.name)
    return names


async def _usage_at_rest(fleet):
    await _still_holding(fleet)
    # Idle connections to engines close within 4 s, and those of probes come and go. Those of this
    # run's own clients stay open for longer, so they are not counted.
    await asyncio.sleep(5)
    counts = defaultdict(list)
    for _ in range(10):
        await asyncio.sleep(0.5)
        for proxy in fleet.proxies:
            counts[proxy.name].append(_descriptors(proxy))
    memory = {it.name: sum(one.memory_info().rss for one in it.processes) for it in fleet.proxies}
    return Usage(memory, counts)


def _descriptors(proxy):
    ports = [its.laddr.port for one in proxy.processes for its in one.net_connections()]
    return sum(one.num_fds() for one in proxy.processes) - ports.count(proxy.port)
