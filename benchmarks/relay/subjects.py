"""Starting each subject of the benchmark in front of the same engine."""

import asyncio
import os
import shutil
import ssl
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

import psutil

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port

STEP_TIME = 0.02
PREFILLERS, RANKS = 2, 8
DIRECT, ROUTER, SMG = "no proxy", "vllm-router", "smg"
STRAIGHT, OVER_LINK = "pd-proxy, straight to engines", "pd-proxy, over the link"
BEHIND_LINK = "dp-proxy, over the link"


class Routing(Enum):
    """Our flags, and vllm-router's for the same job. All other settings are the defaults."""

    IN_TURN = "", "--vllm-pd-disaggregation --policy round_robin"
    BY_CACHE = (
        "--prefill-policy prefix --decode-policy auto",
        "--vllm-pd-disaggregation --policy cache_aware",
    )
    ONE_LEG = "--connector none", "--policy round_robin"

    def __init__(self, ours: str, routers: str) -> None:
        self.our_flags, self.router_flags = ours.split(), routers.split()


class Meter:
    """One program's CPU time and memory, with all of its threads and children."""

    def __init__(self, service: Service) -> None:
        parent = psutil.Process(service.process.pid)
        self._processes = [parent, *parent.children(recursive=True)]

    def cpu_seconds(self) -> float:
        # This is the clock that clock_getcpuclockid(3) names. /proc counts only in 10 ms ticks.
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._processes)

    def memory(self) -> int:
        return sum(process.memory_info().rss for process in self._processes)

    def peak_memory(self) -> int:
        total = 0
        for process in self._processes:
            with open(f"/proc/{process.pid}/status") as status:
                total += next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024
        return total


@dataclass(eq=False)
class Subject:
    """One path to the engine that is measured: its port, and a meter for each program on it."""

    name: str
    port: int
    meters: dict[str, Meter]
    front_door: Service | None = None


def find_router(name: str = ROUTER) -> str | None:
    places = [os.path.dirname(sys.executable), os.environ.get("PATH", "")]
    return shutil.which(name, path=os.pathsep.join(places))


class Stage:
    """One engine, which acts as all the prefillers and ranks, and the subjects put before it."""

    sglang: "Stage"  # the same engine, on the ports where it acts as SGLang

    def __init__(self, cluster: LocalCluster, ports: list[int], connector: str) -> None:
        self.cluster, self._connector = cluster, connector
        self.no_proxy = Subject(DIRECT, ports[-1], {})
        addresses = [f"{LOOPBACK}:{port}" for port in ports]
        self.prefillers, self._ranks = addresses[:PREFILLERS], addresses[PREFILLERS:]

    @staticmethod
    async def start(cluster: LocalCluster, step_time: float = STEP_TIME) -> "Stage":
        vllm, sglang = ([free_port() for _ in range(PREFILLERS + RANKS)] for _ in range(2))
        command = [sys.executable, "-m", "benchmarks.relay.engine", step_time, *vllm]
        command += ["--sglang-prefill", *sglang[:PREFILLERS]]
        command += ["--sglang-decode", *sglang[PREFILLERS:]]
        await cluster.wait_until(cluster.start("engine", command, sglang[-1]))
        stage = Stage(cluster, vllm, "nixl")
        stage.sglang = Stage(cluster, sglang, "sglang")
        return stage

    async def every_subject(self) -> list[Subject]:
        starts = [self.front_door(over_link=True), self.front_door(over_link=False)]
        return await asyncio.gather(*starts, *([self.router()] if find_router() else []))

    async def front_door(
        self,
        *more_flags: object,
        over_link: bool,
        routing: Routing = Routing.IN_TURN,
        tls: ssl.SSLContext | None = None,
        source: Path | None = None,
    ) -> Subject:
        """`tls` trusts the certificate in the flags. `source` is another checkout to run."""
        cluster, flags = self.cluster, [*routing.our_flags, *more_flags]
        if routing is not Routing.ONE_LEG:
            flags += [f"--connector={self._connector}"]
            flags += [f"--prefill={address}" for address in self.prefillers]
        if not over_link:
            flags += [f"--decode={rank}" for rank in self._ranks]
        door = replace(cluster.pd_proxy(*flags, source=source), tls=tls)
        if not over_link:
            await cluster.wait_until(door)
            return Subject(STRAIGHT, door.port, {STRAIGHT: Meter(door)}, door)
        node = cluster.dp_proxy(door, *(f"--rank={rank}" for rank in self._ranks), source=source)
        await cluster.wait_until(door)
        await cluster.wait_for_members(door, lambda members: members[-1].transport == "link")
        meters = {OVER_LINK: Meter(door), BEHIND_LINK: Meter(node)}
        return Subject("both proxies, over the link", door.port, meters, door)

    async def router(self, routing: Routing = Routing.IN_TURN) -> Subject:
        command = [find_router(), *routing.router_flags]
        if routing is Routing.ONE_LEG:
            command += ["--worker-urls", *(f"http://{rank}" for rank in self._ranks)]
        else:
            command += [f"--prefill=http://{address}" for address in self.prefillers]
            command += [f"--decode=http://{rank}" for rank in self._ranks]
        return await self._other_router(ROUTER, command, "/health")

    async def smg(self) -> Subject:
        command = [find_router(SMG), "launch", "--pd-disaggregation", "--policy", "round_robin"]
        # It would ask Hugging Face for the model's tokenizer, which round robin does not use.
        command += ["--disable-tokenizer-autoload"]
        for address in self.prefillers:
            command += ["--prefill", f"http://{address}", address.rpartition(":")[2]]
        command += [f"--decode=http://{rank}" for rank in self._ranks]
        return await self._other_router(SMG, command, "/readiness")

    async def _other_router(self, name: str, command: Sequence[object], ready: str) -> Subject:
        port = free_port()
        command = [*command, "--host", LOOPBACK, "--port", port]
        command += ["--prometheus-host", LOOPBACK, "--prometheus-port", free_port()]
        await self.cluster.wait_until(router := self.cluster.start(name, command, port), ready)
        return Subject(name, port, {name: Meter(router)})
