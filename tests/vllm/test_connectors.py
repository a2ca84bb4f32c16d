"""The other connectors that run on a CPU. One whose package is missing is skipped."""

import itertools
import subprocess
from pathlib import Path

import pytest
import pytest_asyncio

from lockstep_cli.local_cluster import LocalCluster, free_port
from tests.support.replies import question
from tests.support.rig import COMPLETIONS, PATIENT, ROUTES, Client
from tests.vllm.engines import (
    BLOCK_TOKENS,
    ENVIRONMENT,
    START_SECONDS,
    RealCluster,
    prompt_length,
    start_engine,
    story,
    vllm_command,
)

pytestmark = pytest.mark.asyncio(loop_scope="session")


def require(module):
    python = vllm_command().with_name("python")
    if subprocess.run([python, "-c", f"import {module}"], capture_output=True).returncode:
        pytest.skip(f"vLLM's environment cannot import {module}")


def kv_config(connector, role="kv_both", **extra):
    return {"kv_connector": connector, "kv_role": role, "kv_connector_extra_config": extra}


async def shared_storage(cluster):
    config = kv_config("ExampleConnector", shared_storage_path=str(cluster.directory / "kv"))
    prefiller, decoder = (start_engine(cluster, name, config) for name in ("prefiller", "decoder"))
    return prefiller, decoder, [["--connector", "shared-storage", "--prefill", prefiller.address]]


async def lmcache(cluster):
    require("lmcache")
    port, http_port, telemetry_port = free_port(), free_port(), free_port()
    line = (
        f"server --host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {http_port} "
        f"--l1-size-gb 1 --no-l1-use-lazy --eviction-policy LRU --chunk-size {BLOCK_TOKENS} "
        "--disable-observability --supported-transfer-mode auto"
    )
    command = [vllm_command().with_name("lmcache"), *line.split()]
    server = cluster.start("lmcache", command, http_port, env=ENVIRONMENT)
    await cluster.wait_until(server, "/healthcheck", seconds=START_SECONDS)
    where = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port}
    config = kv_config("LMCacheMPConnector", **where)
    reports = {
        "LMCACHE_REQUEST_TELEMETRY_TYPE": "fastapi",
        "LMCACHE_REQUEST_TELEMETRY_ENDPOINT": f"http://127.0.0.1:{telemetry_port}/api/v1/telemetry",
    }
    prefiller = start_engine(cluster, "prefiller", config, env=reports)
    decoder = start_engine(cluster, "decoder", config)
    return (
        prefiller,
        decoder,
        [["--telemetry-port", telemetry_port, "--prefill", prefiller.address]],
    )


async def mooncake(cluster):
    require("mooncake.engine")
    port = free_port()
    env = {"VLLM_MOONCAKE_BOOTSTRAP_PORT": str(port), "MC_FORCE_TCP": "1"}
    prefiller, decoder = (
        start_engine(
            cluster, role, kv_config("MooncakeConnector", role, mooncake_protocol="tcp"), env=env
        )
        for role in ("kv_producer", "kv_consumer")
    )
    spec = f"{prefiller.address},kv=127.0.0.1:{port}"
    return prefiller, decoder, [["--connector", "mooncake", "--prefill", spec]]


async def offloading(cluster):
    config = kv_config(
        "OffloadingConnector",
        spec_name="CpuTieringSpec",
        spec_module_path="cpu_tiering",
        cpu_bytes_to_use=2**29,
        secondary_tiers=[{"type": "p2p"}],
    )
    ports, plugins = (free_port(), free_port()), str(Path(__file__).with_name("plugins"))
    prefiller, decoder = (
        start_engine(
            cluster,
            "engine",
            config,
            env={"VLLM_P2P_SIDE_CHANNEL_PORT": str(port), "PYTHONPATH": plugins},
        )
        for port in ports
    )
    # The flags of vLLM's own proxy for this connector.
    flags = ["--prefiller-ports", prefiller.port, "--p2p-connector-port", ports[0]]
    return prefiller, decoder, [flags, [*flags, "--decoder-first"], [*flags, "--p2p"]]


@pytest_asyncio.fixture(
    scope="module", loop_scope="session", params=[shared_storage, lmcache, mooncake, offloading]
)
async def clusters(request, single):
    """One pair of engines, behind a front door for each way of driving it."""
    async with LocalCluster() as cluster:
        prefiller, decoder, setups = await request.param(cluster)
        front_doors = [cluster.pd_proxy(*flags) for flags in setups]
        others = (f"--pd-proxy=127.0.0.1:{pd.register_port}" for pd in front_doors[1:])
        cluster.dp_proxy(front_doors[0], "--rank", decoder.address, *others)
        for pd in front_doors:
            await cluster.wait_until(pd, seconds=START_SECONDS)
            # The front door's own first requests must not count among a test's.
            assert (await Client(cluster.http, pd.port).post(b"", "/check", timeout=PATIENT)).json[
                "ok"
            ]
        engines = Client(cluster.http, prefiller.port), [Client(cluster.http, decoder.port)]
        yield [RealCluster(Client(cluster.http, pd.port), single, *engines) for pd in front_doors]


@pytest.mark.parametrize(("path", "stream"), list(itertools.product(ROUTES, (False, True))))
async def test_output_equals_a_single_engines_and_kv_moves(clusters, path, stream):
    for number, real in enumerate(clusters):
        body = question(path, story(f"{number} {stream} {path}"), 8, stream, "smol")
        expected = await real.single.post(body, path)
        pulled, computed = await real.prompt_tokens()
        answer = await real.front_door.post(body, path)
        assert answer.texts == expected.texts
        assert (answer.cached_tokens, prompt_length(answer)) == (0, prompt_length(expected))
        # Only whole blocks move, with most of these.
        now_pulled, now_computed = await real.prompt_tokens()
        assert now_pulled - pulled >= prompt_length(expected) - BLOCK_TOKENS
        assert now_computed - computed <= BLOCK_TOKENS


async def test_each_prompt_of_a_list_gets_its_own_answer(clusters):
    body = question(
        COMPLETIONS, ["The capital of Italy is", "The capital of Spain is"], model="smol"
    )
    for real in clusters:
        assert (await real.front_door.post(body)).texts == (await real.single.post(body)).texts


async def test_no_hand_off_was_missed(clusters):
    for real in clusters:
        counts = (await real.front_door.status())["local_prefills"]
        assert not any(count for cause, count in counts.items() if cause != "several_sequences")
