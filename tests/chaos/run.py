"""One run: warm up, inflict the faults one after another under load, and look at what is left."""

import asyncio
import itertools
import random
from dataclasses import dataclass

import psutil

from lockstep_cli.local_cluster import LocalCluster
from tests.chaos.fleet import Fleet
from tests.chaos.load import Load
from tests.support.rig import Client, nothing_is_held
from tests.support.waiting import until

_CLIENTS = 24
_CALM_SECONDS = 0.5


@dataclass
class Usage:
    """Of each proxy at rest."""

    memory: list
    descriptors: list


@dataclass
class Result:
    load: Load
    faults: list
    recovery: dict
    tracebacks: int
    warm: Usage
    end: Usage


async def run(seed, requests, only=None, report=lambda line: None):
    """Goes on until the requests have been sent and every fault, or `only` these, inflicted."""
    async with LocalCluster() as cluster:
        fleet = Fleet(cluster)
        await fleet.until_whole()
        load, inflicted = Load(fleet.client, seed), []
        deck = only or random.Random(seed).sample(fleet.all_faults(), len(fleet.all_faults()))

        async def under_load(is_enough):
            await asyncio.gather(*(load.keep_asking(is_enough) for _ in range(_CLIENTS)))

        async def torment():
            for fault in itertools.cycle(deck):
                if len(inflicted) >= len(deck) and load.sent >= requests:
                    return
                await asyncio.sleep(_CALM_SECONDS)
                await fleet.inflict(*fault)
                inflicted.append(fault)
                report(f"{load.sent:6} requests; {' '.join(fault)}")

        await under_load(lambda: load.sent >= requests // 5)
        warm = None if only else await _usage_at_rest(cluster, fleet)
        tormenting = asyncio.create_task(torment())
        await asyncio.gather(tormenting, under_load(tormenting.done))
        await _until_books_at_zero(cluster, fleet)
        end = None if only else await _usage_at_rest(cluster, fleet)
        recovery = (await fleet.client.status())["recovery"]
        return Result(load, inflicted, recovery, fleet.logs().count("Traceback"), warm, end)


async def _until_books_at_zero(cluster, fleet):
    for proxy in fleet.proxies:
        await Client(cluster.http, proxy.port).until_status(nothing_is_held)


async def _usage_at_rest(cluster, fleet):
    await _until_books_at_zero(cluster, fleet)
    processes = [psutil.Process(proxy.process.pid) for proxy in fleet.proxies]
    counts = []

    async def has_settled():
        # Connections to engines are kept for up to 4 s, and our own to the proxies for longer.
        counts.append(
            [_descriptors(p, s.port) for p, s in zip(processes, fleet.proxies, strict=True)]
        )
        await asyncio.sleep(0.5)
        return counts[-10:] == [counts[-1]] * 10

    await until(has_settled, seconds=60)
    return Usage([process.memory_info().rss for process in processes], counts[-1])


def _descriptors(process, port):
    clients = sum(connection.laddr.port == port for connection in process.net_connections())
    return process.num_fds() - clients
