"""Real vLLM engines behind both proxies. Opt-in: see docs/testing.md."""

import asyncio
import json
import os
import shlex
import shutil
from dataclasses import dataclass

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.rig import Client

MODEL = os.environ.get("VLLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENGINE_FLAGS = (
    "--served-model-name smol --host 127.0.0.1 --dtype float32 --enforce-eager "
    "--max-model-len 2048 --max-num-seqs 8 --kv-cache-memory-bytes 536870912 "
    "--enable-prompt-tokens-details"
)
ENGINE_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}
START_SECONDS = 900


@dataclass
class RealCluster:
    front_door: Client
    single: Client
    prefiller: Client
    decoders: list[Client]


def start_engine(cluster, name, kv_role=None):
    vllm = shutil.which(os.environ.get("VLLM") or "vllm")
    if not vllm:
        pytest.exit("name a vllm executable: make test-vllm VLLM=/path/to/vllm", returncode=2)
    port = free_port()
    flags = shlex.split(f"{ENGINE_FLAGS} {os.environ.get('VLLM_TEST_FLAGS', '')}")
    if kv_role:
        config = {"kv_connector": "NixlConnector", "kv_role": kv_role, "kv_buffer_device": "cpu"}
        flags += ["--kv-transfer-config", json.dumps(config)]
    env = {**ENGINE_ENVIRONMENT, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
    return cluster.start(name, [vllm, "serve", MODEL, "--port", port, *flags], port, env=env)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def real():
    async with LocalCluster() as cluster:
        single = start_engine(cluster, "single")
        prefiller = start_engine(cluster, "prefiller", "kv_producer")
        decoders = [start_engine(cluster, "decoder", "kv_consumer") for _ in range(2)]
        # The proxies start first, as they would beside engines that take minutes to load.
        pd = cluster.pd_proxy("--prefill", prefiller.address)
        cluster.dp_proxy(pd, *(f"--rank={decoder.address}" for decoder in decoders))
        await asyncio.gather(*(cluster.wait_until(s, seconds=START_SECONDS) for s in (single, pd)))
        clients = [Client(cluster.http, s.port) for s in (pd, single, prefiller, *decoders)]
        await clients[0].until_decoders_use("link")
        yield RealCluster(*clients[:3], clients[3:])
