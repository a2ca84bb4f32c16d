"""The cluster that is tormented, and the faults that can befall each part of it."""

import asyncio
import signal
import sys
from dataclasses import dataclass

from lockstep_cli.local_cluster import Service, free_port
from tests.support.rig import Client
from tests.support.waiting import until

PROBES = ("--probe-interval", 0.2, "--probe-timeout", 0.8)
# Long enough for three silent probes, and for ZeroMQ to give up on a link.
FREEZE_SECONDS = 4.5
STEP_TIME = 0.004


@dataclass
class Part:
    name: str
    command: tuple
    port: int
    service: Service = None


class Fleet:
    """Two prefillers; a lockstep group on the link; a node of stock ranks, reached by HTTP."""

    def __init__(self, cluster):
        self._cluster = cluster
        self.parts = {}
        named, group_rank, node = free_port(), free_port(), free_port()
        stock = [free_port(), free_port()]
        self.front_door = pd = cluster.pd_proxy(
            *PROBES, "--prefill", f"127.0.0.1:{named}", "--decode", f"127.0.0.1:{node}"
        )
        self.client = Client(cluster.http, pd.port)
        register = f"127.0.0.1:{pd.register_port}"
        self._sim("named prefiller", "prefill", named, "--stock")
        self._sim("registered prefiller", "prefill", free_port(), "--pd-proxy", register)

        ranks_register, notify = free_port(), free_port()
        self._dp_proxy("linked node", free_port(), register, ranks_register, notify)
        self._add(
            "lockstep group",
            group_rank,
            *("lockstep_cli", "sim", "--prefillers", 0, "--ranks", 2, "--rank-port", group_rank),
            *("--dp-proxy", f"127.0.0.1:{ranks_register}", "--notify", f"127.0.0.1:{notify}"),
            *("--step-time", STEP_TIME),
        )
        free_port(group_rank + 1)
        for number, port in enumerate(stock):
            self._sim(f"stock rank {number}", "decode", port, "--stock")
        ranks = [f"--rank=127.0.0.1:{port}" for port in stock]
        self._dp_proxy("HTTP node", node, f"127.0.0.1:{free_port()}", 0, 0, *ranks)

    @property
    def proxies(self):
        nodes = [self.parts[name].service for name in ("linked node", "HTTP node")]
        return [self.front_door, *nodes]

    def all_faults(self):
        faults = [(kind, name) for name in self.parts for kind in ("kill", "freeze")]
        faults += [("drain", name) for name in self.parts if name.endswith("node")]
        return [*faults, ("evict", "lockstep group"), ("evict", "stock rank 0")]

    async def until_whole(self):
        async def is_whole():
            members = (await self.client.status())["members"]
            return [member["state"] in ("up", "ejected") for member in members] == [True] * 4

        for service in (*(part.service for part in self.parts.values()), self.front_door):
            await self._cluster.wait_until(service)
        await until(is_whole, seconds=60)

    async def inflict(self, kind, name):
        part = self.parts[name]
        process = part.service.process
        if kind == "evict":
            fault = {"kind": "recomputed", "after_tokens": 3, "times": 2}
            await Client(self._cluster.http, part.port).post(fault, "/sim/faults")
        elif kind == "freeze":
            process.send_signal(signal.SIGSTOP)
            try:
                await asyncio.sleep(FREEZE_SECONDS)
            finally:
                process.send_signal(signal.SIGCONT)
        else:
            process.send_signal(signal.SIGKILL if kind == "kill" else signal.SIGTERM)
            status = await asyncio.to_thread(process.wait, 60)
            assert kind == "kill" or status == 0, f"{name} drained, and exited with {status}"
            self._cluster.services.remove(part.service)
            self._start(part)
        await self.until_whole()

    def logs(self):
        return "".join(path.read_text() for path in self._cluster.directory.glob("*proxy*.log"))

    def _sim(self, name, role, port, *flags):
        count = ("--prefillers", 1, "--ranks", 0, "--prefill-port", port)
        if role == "decode":
            count = ("--prefillers", 0, "--ranks", 1, "--rank-port", port)
        self._add(name, port, "lockstep_cli", "sim", *count, "--step-time", STEP_TIME, *flags)

    def _dp_proxy(self, name, port, pd_proxy, register_port, notify_port, *flags):
        ports = ("--port", port, "--register-port", register_port, "--notify-port", notify_port)
        state = ("--state-dir", self._cluster.directory)
        self._add(name, port, "dp_proxy", *ports, "--pd-proxy", pd_proxy, *state, *PROBES, *flags)

    def _add(self, name, port, *arguments):
        self.parts[name] = Part(name, (sys.executable, "-m", *arguments), port)
        self._start(self.parts[name])

    def _start(self, part):
        kind = "proxy" if "dp_proxy" in part.command else "sim"
        name = f"{part.name} {kind} {part.service.process.pid if part.service else ''}"
        part.service = self._cluster.start(name.strip(), part.command, part.port)
