"""Starting real vLLM engines, and reading their metrics."""

import json
import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from lockstep_cli.local_cluster import free_port
from tests.support.rig import Client

MODEL = os.environ.get("VLLM_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENGINE_FLAGS = (
    "--served-model-name smol --host 127.0.0.1 --dtype float32 --enforce-eager "
    "--max-model-len 2048 --max-num-seqs 8 --kv-cache-memory-bytes 536870912 "
    "--enable-prompt-tokens-details"
)
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "VLLM_P2P_SIDE_CHANNEL_HOST": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "UCX_TLS": "tcp",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "",
}
PARSERS = os.environ.get("VLLM_TEST_PARSERS", "deepseek_r1 hermes").split()
PARSER_FLAGS = ["--reasoning-parser", PARSERS[0], "--tool-call-parser", PARSERS[1]]
PARSER_FLAGS += ["--enable-auto-tool-choice", "--enable-scale-out"]
STRIDE = 1 if os.environ.get("EVERY_CUT") else 3
START_SECONDS = 900
BLOCK_TOKENS = 128


@dataclass
class RealCluster:
    front_door: Client
    single: Client
    prefiller: Client
    decoders: list[Client]

    async def prompt_tokens(self):
        """How many prompt tokens the decoders have pulled, and how many they have computed."""
        return [
            await metric(self.decoders, "prompt_tokens_by_source_total", f'source="{source}"')
            for source in ("external_kv_transfer", "local_compute")
        ]

    async def check_hand_off(self, body, path):
        """The reply must equal a single engine's, and its decoder must compute none of the KV."""
        expected = await self.single.post(body, path)
        pulled, computed = await self.prompt_tokens()
        answer = await self.front_door.post(body, path)
        assert answer.texts == expected.texts
        assert prompt_length(answer) == prompt_length(expected)
        assert await self.prompt_tokens() == [pulled + prompt_length(expected), computed]


def vllm_command():
    if not (vllm := shutil.which(os.environ.get("VLLM") or "vllm")):
        pytest.exit("name a vllm executable: make test-vllm VLLM=/path/to/vllm", returncode=2)
    return Path(vllm)


def start_engine(cluster, name, kv_config=None, flags=(), env=None, model=MODEL):
    port = free_port()
    flags = [*shlex.split(f"{ENGINE_FLAGS} {os.environ.get('VLLM_TEST_FLAGS', '')}"), *flags]
    if kv_config:
        flags += ["--kv-transfer-config", json.dumps(kv_config)]
    env = {**ENVIRONMENT, "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()), **(env or {})}
    command = [vllm_command(), "serve", model, "--port", port, *flags]
    return cluster.start(name, command, port, env=env)


def nixl(role):
    return {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}


def join(cluster, role, engine, proxy):
    where = ("--engine", engine, "--proxy", f"127.0.0.1:{proxy.register_port}")
    command = (sys.executable, "-m", "lockstep_cli", "join", "--role", role, *where)
    return cluster.start("join", command)


def story(hero):
    """Several KV blocks long, and different for each hero, so that no cache has it."""
    days = " ".join(f"On day {day} the {hero} sold {day * 7 % 13} apples." for day in range(25))
    return f"The {hero}. {days} In summary,"


async def metric(engines, name, label=""):
    pattern = rf"^vllm:{name}{{[^}}]*{label}[^}}]*}} (\S+)"
    pages = [(await engine.get("/metrics")).body.decode() for engine in engines]
    values = [float(value) for page in pages for value in re.findall(pattern, page, re.M)]
    assert values, f"no such metric: {name}"
    return sum(values)


def prompt_length(answer):
    usage = answer.usage
    parts = (
        "prompt_tokens",
        "input_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
    )
    return sum(usage.get(part, 0) for part in parts)
