"""What a real front door spends on hearing simulated ones, each with 100 agent requests a second.

The door serves nothing meanwhile. Each row is its CPU beyond that which it takes alone.
"""

import argparse
import asyncio
import shutil
import sys
import time

from benchmarks.doors.others import RATE, Agents, Listener, Other
from benchmarks.relay.report import print_table
from benchmarks.relay.subjects import STEP_TIME, Meter, Routing
from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port
from pd_proxy.doors.joining import common_key
from pd_proxy.doors.messages import Signer, new_door_id
from pd_proxy.doors.store import Store
from proxy_core.endpoints.endpoint import Rank
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.observe.series import DEFAULT_DEPLOYMENT
from proxy_core.scheduling.simple import RoundRobin
from proxy_core.tasks import running
from proxy_core.vllm.family import VLLM
from registry.access import ClusterKey
from registry.address import Address

_KEY = "the benchmark's cluster key"
_WARM_UP = 2.0


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("for `hearing`")
    group.add_argument("--others", type=int, nargs="+", default=[1, 3, 7, 15, 31])
    group.add_argument("--prefillers", type=int, default=16)
    group.add_argument("--decoders", type=int, default=64)
    group.add_argument("--seconds", type=float, default=20, help="for each row")


async def report(flags: argparse.Namespace) -> None:
    prefillers, decoders = _ranks("prefill", flags.prefillers), _ranks("decode", flags.decoders)
    signer, agents = Signer(common_key(ClusterKey.derive(_KEY))), Agents(prefillers, decoders)
    async with LocalCluster() as cluster, asyncio.TaskGroup() as group:
        door, server, url = await _start(cluster, [*prefillers, *decoders])
        store, real = Store(url, signer, new_door_id()), Listener(signer)
        meters, others, tasks, rows = (Meter(door), Meter(server)), list[Other](), [], []
        async with running(store.run(real)):
            await real.is_connected.wait()
            alone, _, _ = await _measure(meters, others, flags.seconds)
            for count in sorted(flags.others):
                new = [
                    Other(signer, store, real, agents, others) for _ in range(len(others), count)
                ]
                others += new
                tasks += [group.create_task(one.run()) for one in new]
                await asyncio.sleep(_WARM_UP)
                of_door, of_store, rate = await _measure(meters, others, flags.seconds)
                cost, memory = of_door - alone, meters[0].memory() / 2**20
                figures = (
                    f"{cost:.1%}",
                    f"{1e6 * cost / rate:.0f}",
                    f"{memory:.0f}",
                    f"{of_store:.1%}",
                )
                rows.append([str(count), f"{rate:,.0f}", *figures])
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        _check(door, len(others))
    title = f"Hearing other doors, with {len(prefillers)} prefillers and {len(decoders)} decoders"
    head = "Other doors", "Their requests a second", "Share of a core", "µs for each request"
    print_table(title, (*head, "The door's MiB", "The store's share of a core"), rows)


def _ranks(role: str, count: int) -> list[Rank]:
    pool = Pool(role, RoundRobin(), deployment=DEFAULT_DEPLOYMENT, family=VLLM)
    specs = (EndpointSpec(Address(LOOPBACK, free_port())) for _ in range(count))
    return [pool.add(spec, named=True).ranks[0] for spec in specs]


async def _start(cluster: LocalCluster, ranks: list[Rank]) -> tuple[Service, Service, str]:
    """Return the door, the store, and the store's URL."""
    if not (program := shutil.which("valkey-server") or shutil.which("redis-server")):
        raise SystemExit("this needs valkey-server or redis-server")
    url = f"valkey://{LOOPBACK}:{(port := free_port())}"
    server = cluster.start("store", (program, "--bind", LOOPBACK, "--port", port, "--save", ""))
    ports = [rank.endpoint.address.port for rank in ranks]
    command = (sys.executable, "-m", "benchmarks.relay.engine", STEP_TIME, *ports)
    await cluster.wait_until(cluster.start("engine", command, ports[-1]))
    members = [f"--{rank.endpoint.role}={rank.endpoint.address}" for rank in ranks]
    sharing = "--shared-state", url, "--cluster-key", _KEY
    door = cluster.pd_proxy(*Routing.BY_CACHE.our_flags, *sharing, *members)
    await cluster.wait_until(door)
    await cluster.wait_for_members(door, lambda every: all(one.state == "up" for one in every))
    return door, server, url


async def _measure(
    meters: tuple[Meter, Meter], others: list[Other], seconds: float
) -> tuple[float, float, float]:
    """Return the two shares of a core, and the others' requests a second."""

    def read() -> list[float]:
        requests = sum(one.requests for one in others)
        return [time.monotonic(), *(meter.cpu_seconds() for meter in meters), requests]

    before = read()
    await asyncio.sleep(seconds)
    elapsed, of_door, of_store, requests = (b - a for a, b in zip(before, read(), strict=True))
    if requests < 0.95 * RATE * len(others) * elapsed:
        raise RuntimeError("the simulated doors have fallen behind")
    return of_door / elapsed, of_store / elapsed, requests / elapsed


def _check(door: Service, others: int) -> None:
    """A door that has not understood the others would seem cheap."""
    log = door.log.read_text()
    if log.count("is in touch") != others or any(word in log for word in ("is ignored", "ERROR")):
        raise RuntimeError(f"the door has not heard all the others:\n{log[-3000:]}")
