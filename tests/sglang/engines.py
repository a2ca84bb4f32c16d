"""Starting real SGLang engines on a CPU."""

import os
import shlex
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from lockstep_cli.local_cluster import Service, free_port
from tests.support.rig import Client

MODEL = os.environ.get("SGLANG_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ADMIN_KEY, OPERATORS_KEY = "engine-key", "operators-key"
START_SECONDS = 600
_FLAGS = (
    "--served-model-name smol --host 127.0.0.1 --device cpu --dtype float32 --page-size 16 "
    "--attention-backend torch_native --disable-overlap-schedule --sleep-on-idle "
    "--context-length 2048 --max-total-tokens 8192 --max-running-requests 8 "
    "--reasoning-parser deepseek-r1 --tool-call-parser qwen "
    f"--enable-cache-report --enable-priority-scheduling --admin-api-key {ADMIN_KEY}"
)
_ENVIRONMENT = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MC_TCP_BIND_ADDRESS": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "PYTHONDONTWRITEBYTECODE": "",
}


@dataclass
class Engine:
    cluster: object
    service: Service
    client: Client

    @property
    def address(self):
        return self.service.address

    async def loads(self):
        return (await self.client.get("/v1/loads")).json["loads"]

    async def has_requests(self):
        return any(one["num_running_reqs"] + one["num_waiting_reqs"] for one in await self.loads())

    async def received(self):
        """How many requests each rank has had."""
        return [one["total_received_reqs"] for one in await self.loads()]

    def signal(self, number):
        os.killpg(self.service.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.cluster.services.remove(self.service)
        self.service.process.wait()


def sglang_python():
    if not (python := shutil.which(os.environ.get("SGLANG_PYTHON") or "")):
        why = "name the Python that has SGLang: make test-sglang SGLANG_PYTHON=/path/to/python"
        pytest.exit(why, returncode=2)
    return Path(python)


async def start_engines(cluster, model, *roles, ranks=1):
    """Each role is "prefill", "decode" or "plain"."""
    services = [_start(cluster, model, role, ranks) for role in roles]
    for service in services:
        await cluster.wait_until(service, "/ready", seconds=START_SECONDS)
    return [Engine(cluster, service, Client(cluster.http, service.port)) for service in services]


def _start(cluster, model, role, ranks):
    port, flags = free_port(), [*shlex.split(_FLAGS), "--dp-size", ranks]
    if role != "plain":
        flags += ["--disaggregation-mode", role]
        flags += ["--disaggregation-transfer-backend", "mooncake_tcp"]
        flags += ["--disaggregation-bootstrap-port", free_port()]
    if role == "decode":
        flags += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    command = [sglang_python(), "-m", "sglang.launch_server", "--model-path", model, "--port", port]
    # On a CPU, SGLang wants a core named for each of several ranks.
    cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(ranks)))} if ranks > 1 else {}
    return cluster.start(role, [*command, *flags], port, env=_ENVIRONMENT | cores)
