"""Starting each subject of the benchmark in front of the same engine.

Lockstep and vllm-router use round-robin, and otherwise their defaults. nginx is set up to stream.
"""

import os
import shutil
import sys
import time
from dataclasses import dataclass

import psutil

from lockstep_cli.local_cluster import LOOPBACK, LocalCluster, Service, free_port

RANKS = 8
DIRECT = "no proxy"
OVER_LINK, BEHIND_LINK = "pd-proxy, over the link", "dp-proxy, over the link"
OVER_HTTP, NODE_HTTP = "pd-proxy, straight to engines", "dp-proxy, serving HTTP"
ROUTER, NGINX = "vllm-router, PD mode", "nginx, decode leg only"

_NGINX_CONFIG = """
daemon off; worker_processes 1; pid {dir}/nginx.pid; worker_rlimit_nofile 16384;
events {{ worker_connections 16000; }}
http {{
  access_log {dir}/access.log; client_max_body_size 128m; keepalive_requests 100000;
  client_body_temp_path {dir}; proxy_temp_path {dir}; fastcgi_temp_path {dir};
  uwsgi_temp_path {dir}; scgi_temp_path {dir}; client_body_buffer_size 32m;
  upstream ranks {{ {servers} keepalive 512; }}
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location / {{
      proxy_pass http://ranks; proxy_buffering off;
      proxy_http_version 1.1; proxy_set_header Connection "";
    }}
  }}
}}
"""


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


@dataclass
class Subject:
    """One path to the engine that is measured: its port, and a meter for each program on it."""

    name: str
    port: int
    meters: dict[str, Meter]


def find_peer(program: str) -> str | None:
    places = [os.path.dirname(sys.executable), os.environ.get("PATH", ""), "/usr/sbin"]
    return shutil.which(program, path=os.pathsep.join(places))


def take_reference(subjects: list[Subject]) -> Subject:
    """Remove and return the subject that the others are compared with."""
    reference = next((s for s in subjects if s.name == ROUTER), subjects[-1])
    subjects.remove(reference)
    return reference


async def start_all(cluster: LocalCluster, step_time: float) -> list[Subject]:
    ports = [free_port() for _ in range(1 + RANKS)]
    command = (sys.executable, "-m", "benchmarks.relay.engine", step_time, *ports)
    await cluster.wait_until(cluster.start("engine", command, ports[-1]))
    prefiller, *ranks = [f"{LOOPBACK}:{port}" for port in ports]

    front_door = cluster.pd_proxy("--prefill", prefiller)
    node = cluster.dp_proxy(front_door, *(f"--rank={rank}" for rank in ranks))
    alone = {
        OVER_HTTP: cluster.pd_proxy("--prefill", prefiller, *(f"--decode={r}" for r in ranks)),
        NODE_HTTP: cluster.dp_proxy(None, *(f"--rank={rank}" for rank in ranks)),
    }
    if router := find_peer("vllm-router"):
        alone[ROUTER] = _start_router(cluster, router, prefiller, ranks)
    if nginx := find_peer("nginx"):
        alone[NGINX] = _start_nginx(cluster, nginx, ranks)
    for service in (front_door, *alone.values()):
        await cluster.wait_until(service)
    await cluster.wait_for_members(front_door, lambda members: members[-1].transport == "link")
    both = {OVER_LINK: Meter(front_door), BEHIND_LINK: Meter(node)}
    return [
        Subject(DIRECT, ports[1], {}),
        Subject("both proxies, over the link", front_door.port, both),
        *(Subject(name, s.port, {name: Meter(s)}) for name, s in alone.items()),
    ]


def _start_router(cluster: LocalCluster, router: str, prefiller: str, ranks: list[str]) -> Service:
    port = free_port()
    command = [
        *(router, "--host", LOOPBACK, "--port", port, "--policy", "round_robin"),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", free_port()),
        *("--vllm-pd-disaggregation", "--prefill", f"http://{prefiller}"),
        *(f"--decode=http://{rank}" for rank in ranks),
    ]
    return cluster.start("vllm-router", command, port)


def _start_nginx(cluster: LocalCluster, nginx: str, ranks: list[str]) -> Service:
    port, config = free_port(), cluster.directory / "nginx.conf"
    servers = " ".join(f"server {rank};" for rank in ranks)
    config.write_text(_NGINX_CONFIG.format(dir=cluster.directory, port=port, servers=servers))
    return cluster.start("nginx", (nginx, "-e", "stderr", "-c", config), port)
