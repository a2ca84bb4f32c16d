"""One run: a new cluster, its clients, an operator, and what each of them has recorded."""

import asyncio
import json
import re
import shutil
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import msgspec
import psutil

from benchmarks.store import start_store
from benchmarks.tenants.crowd import mix
from benchmarks.tenants.crowd.replies import ENGINE
from benchmarks.tenants.crowd.tries import Plan, Tries, Try
from benchmarks.tenants.crowd.usage import UsageLine
from engine_sim.request_log import Entry
from lockstep_cli.local_cluster import LocalCluster, Service, free_port
from proxy_core.status import PdStatus, Recovery

T = TypeVar("T")

PREFILLERS, DECODERS, SEATS = 2, 3, 32
STEP_TIME = 0.025
_ENGINE_FLAGS = (
    *("--stock", "--vllm-version", ENGINE.version, "--parser", ENGINE.parser),
    *("--step-time", STEP_TIME, "--compute-time", 2e-5, "--transfer-time", 1e-6),
)
_PREFILLER = ("--ranks", 0, "--max-num-seqs", 256, "--prefill-port")
_DECODER = ("--prefillers", 0, "--ranks", 1, "--max-num-seqs", SEATS, "--rank-port")
_RELOAD_AT, _PAUSE_AT = 0.3, 0.45  # as shares of the run
_PAUSED_FOR = 1.0
_CLIENTS_START_WITHIN = 2.0
_SAMPLE_EVERY = 0.1
_RUNNING = re.compile(r"^vllm:num_requests_running\S* (\S+)", re.MULTILINE)


@dataclass(frozen=True)
class Setup:
    seconds: float
    chats: dict[int, float]
    policy: str  # the engines' --scheduling-policy
    token_budget: int  # their --max-num-batched-tokens
    front_doors: int
    without: frozenset[str]  # some of `EXTRAS`
    logs: Path | None


EXTRAS = "batch", "long", "storm", "reload", "pause"


@dataclass
class Run:
    """All times are in seconds since 1970."""

    start: float
    end: float
    pause: tuple[float, float] | None = None  # from the call of /pause to the answer of /resume
    seats: dict[float, float] = field(default_factory=dict)  # the share in use, by time
    machine_cpu: list[float] = field(default_factory=list)  # the share in use, for each second
    cpu: Counter[str] = field(default_factory=Counter)  # percent of a core, by kind of process
    tries: list[Try] = field(default_factory=list)
    storm_refusals: int = 0
    recovery: Recovery = field(default_factory=Recovery)
    legs: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))  # by try
    usage: list[UsageLine] = field(default_factory=list)


async def run(setup: Setup) -> Run:
    async with LocalCluster() as cluster:
        try:
            return await _Stage(cluster, setup).run()
        finally:
            if setup.logs:
                shutil.copytree(cluster.directory, setup.logs, dirs_exist_ok=True)


class _Stage:
    def __init__(self, cluster: LocalCluster, setup: Setup) -> None:
        self._cluster, self._setup, self._folder = cluster, setup, cluster.directory
        prefillers = [self._engine("prefiller", _PREFILLER) for _ in range(PREFILLERS)]
        self._decoders = [self._engine("decoder", _DECODER) for _ in range(DECODERS)]
        self._config: dict[str, object] = {
            "prefill": [engine.address for engine in prefillers],
            "decode": [engine.address for engine in self._decoders],
            "preempt": True,
            "sse-keep-alive-interval": 15,
        }
        flags: tuple[object, ...] = "--config", self._write_config(mix.TENANTS)
        flags += start_store(cluster) if setup.front_doors > 1 else ()
        self._usage_logs = [self._folder / f"usage-{n}.jsonl" for n in range(setup.front_doors)]
        self._doors = [cluster.pd_proxy(*flags, "--usage-log", log) for log in self._usage_logs]

    async def run(self) -> Run:
        cluster = self._cluster
        for door in self._doors:
            await cluster.wait_until(door)
            await cluster.wait_for_members(door, lambda all_: {m.state for m in all_} == {"up"})
        start = time.time() + _CLIENTS_START_WITHIN
        run = Run(start, start + self._setup.seconds)
        clients = [self._clients(name, plan) for name, plan in self._plans(run).items()]
        await _sleep_until(start)
        await asyncio.gather(self._operate(run), self._watch_seats(run), self._watch_cpu(run))
        for service in clients:
            if await asyncio.to_thread(service.process.wait):
                raise RuntimeError(service.log.read_text())
            told = msgspec.json.decode(self._tries_file(service.name).read_bytes(), type=Tries)
            run.tries += told.tries
            run.storm_refusals += told.storm_refusals
        run.recovery = (await cluster.status(self._doors[0], PdStatus)).recovery
        # A usage log is complete once its proxy has stopped.
        for door in self._doors:
            door.process.terminate()
        for door, log in zip(self._doors, self._usage_logs, strict=True):
            if await asyncio.to_thread(door.process.wait, 30):
                raise RuntimeError(door.log.read_text()[-2000:])
            run.usage += _lines(log, UsageLine)
        for leg in _lines(self._folder / "engines.jsonl", Entry):
            run.legs[leg.tag].append(leg)
        return run

    def _engine(self, name: str, role: tuple[object, ...]) -> Service:
        port, setup = free_port(), self._setup
        flags = (
            *("--scheduling-policy", setup.policy, "--max-num-batched-tokens", setup.token_budget),
            *("--request-log", self._folder / "engines.jsonl", *_ENGINE_FLAGS, *role, port),
        )
        return self._cluster.start(
            name, (sys.executable, "-m", "lockstep_cli", "sim", *flags), port
        )

    def _write_config(self, tenants: dict[str, dict[str, object]]) -> Path:
        with_keys = {name: {"keys": name, **tenant} for name, tenant in tenants.items()}
        path = self._folder / "lockstep.yaml"
        path.write_text(json.dumps(self._config | {"tenants": with_keys}))
        return path

    def _plans(self, run: Run) -> dict[str, Plan]:
        setup, ports = self._setup, [door.port for door in self._doors]
        basics = ports[:1], run.start, run.end
        long = mix.arrivals(mix.ARCHIVE, mix.LONG_PROMPTS_PER_SECOND, setup.seconds)
        plans = {
            "chats": Plan(ports, run.start, run.end, arrivals={mix.CHAT: setup.chats}),
            "batch": Plan(*basics, open_requests=mix.OPEN_REQUESTS),
            "long": Plan(*basics, arrivals={mix.ARCHIVE: long}),
            "storm": Plan(*basics, storm_connections=mix.STORM_CONNECTIONS),
        }
        return {name: plan for name, plan in plans.items() if name not in setup.without}

    def _clients(self, name: str, plan: Plan) -> Service:
        (plan_file := self._folder / f"{name}.plan.json").write_bytes(msgspec.json.encode(plan))
        command = (
            sys.executable,
            "-m",
            f"{__package__}.clients",
            plan_file,
            self._tries_file(name),
        )
        return self._cluster.start(name, command)

    def _tries_file(self, name: str) -> Path:
        return self._folder / f"{name}.tries.json"

    async def _operate(self, run: Run) -> None:
        if "reload" not in self._setup.without:
            await _sleep_until(run.start + _RELOAD_AT * self._setup.seconds)
            self._write_config(mix.TENANTS | {"newcomer": {"priority": "low"}})
            for door in self._doors:
                await self._call(door, "/reload")
        if "pause" not in self._setup.without:
            await _sleep_until(run.start + _PAUSE_AT * self._setup.seconds)
            began = time.time()
            await self._call(self._doors[-1], "/pause")
            await asyncio.sleep(_PAUSED_FOR)
            await self._call(self._doors[-1], "/resume")
            run.pause = began, time.time()

    async def _call(self, door: Service, path: str) -> None:
        key = {"authorization": f"Bearer {self._cluster.admin_key()}"}
        async with self._cluster.http.post(door.url + path, headers=key) as response:
            if not response.ok:
                raise RuntimeError(f"{path}: {response.status} {await response.text()}")

    async def _watch_seats(self, run: Run) -> None:
        while (now := time.time()) < run.end:
            running = 0.0
            for decoder in self._decoders:
                async with self._cluster.http.get(f"{decoder.url}/metrics") as response:
                    running += sum(map(float, _RUNNING.findall(await response.text())))
            run.seats[now] = running / (DECODERS * SEATS)
            await _sleep_until(now + _SAMPLE_EVERY)

    async def _watch_cpu(self, run: Run) -> None:
        services = [(one.name, psutil.Process(one.process.pid)) for one in self._cluster.services]
        before = [sum(process.cpu_times()[:2]) for _, process in services]
        psutil.cpu_percent()
        while time.time() + 1 < run.end:
            await asyncio.sleep(1)
            run.machine_cpu.append(psutil.cpu_percent() / 100)
        for (name, process), earlier in zip(services, before, strict=True):
            used = sum(process.cpu_times()[:2]) - earlier
            run.cpu[name] += round(100 * used / (time.time() - run.start))


async def _sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - time.time())


def _lines(path: Path, kind: type[T]) -> list[T]:
    return msgspec.json.Decoder(kind).decode_lines(path.read_bytes())
