"""Run a whole simulated cluster on loopback, and show how a request passes through it."""

import argparse
import asyncio
import json
import shlex
import shutil
import sys
import time

import aiohttp

from engine_sim import language
from lockstep_cli import traffic
from lockstep_cli.local_cluster import LocalCluster, Service
from proxy_core.config.flags import explained
from proxy_core.config.help import introduce
from proxy_core.config.values import port_number
from proxy_core.errors import StartupError, describe
from proxy_core.server.process import on_stop_signal
from proxy_core.status import DpStatus, PdStatus

_NODES, _RANKS, _PREFILLERS = 2, 4, 2
_ENGINE_FLAGS = ("--vllm-version", "0.32", "--enable-scale-out")
_USUAL_PORT = 10001
_TOKENS = 12
_REQUEST_SECONDS = 30
_BEARER = f"Bearer {traffic.CHAT_KEY}"  # a proxy without tenants asks for no key, and takes any

_INTRODUCTION = """\
Run a whole cluster on loopback until Ctrl-C, and show how a request passes
through it. The engines are simulated, so no GPU is needed.

Example:
  lockstep demo --traffic"""

_TRAFFIC = """\
Two tenants are sending requests. `batch` fills every slot, and its streams are
suspended whenever `chat`, which has the higher priority, needs one."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[--once | --traffic] [--port PORT]", _INTRODUCTION)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--once", action="store_true", help="send sample requests, check the answers, and exit"
    )
    mode.add_argument(
        "--traffic",
        action="store_true",
        help="keep the requests of two tenants running until Ctrl-C: chats, and batch work that "
        "gives way to them",
    )
    parser.add_argument(
        "--port",
        type=explained(port_number),
        help="HTTP port of the PD proxy. If the port is busy, a free port is taken instead "
        f"(default: {_USUAL_PORT}, or a free port with --once)",
    )


async def run(arguments: argparse.Namespace) -> None:
    task = asyncio.current_task()
    assert task is not None
    on_stop_signal(task.cancel)
    port = arguments.port or (0 if arguments.once else _USUAL_PORT)
    try:
        async with LocalCluster() as cluster:
            front_door = await _demonstrate(cluster, port, arguments.once, arguments.traffic)
            if not arguments.once:
                await _stay_up(cluster, front_door, arguments.traffic)
    except asyncio.CancelledError:
        if arguments.once:
            raise StartupError("interrupted before the checks were done") from None
    _say("\nEvery process has stopped.")


async def _demonstrate(cluster: LocalCluster, port: int, once: bool, has_tenants: bool) -> Service:
    _say(
        f"Starting a PD proxy, {_NODES} DP proxies, {_PREFILLERS} prefillers and "
        f"{_NODES} groups of {_RANKS} decode ranks.\n"
        "The proxies are real. The engines are SIMULATED, and their text means nothing."
    )
    front_door = cluster.pd_proxy(*(_tenant_flags(cluster) if has_tenants else ()), port=port)
    cluster.simulated_prefillers(front_door, _PREFILLERS, *_ENGINE_FLAGS)
    nodes = [
        cluster.simulated_group(front_door, 1, _RANKS, sim_flags=_ENGINE_FLAGS)[0]
        for _ in range(_NODES)
    ]
    await cluster.wait_until(
        front_door,
        "/healthcheck",
        lambda up: (up["prefill_instances"], up["decode_instances"]) == (_PREFILLERS, _NODES),
    )
    await _show_one_request(cluster, front_door, nodes)
    if once:
        prompts = [f"Sample prompt number {number}" for number in range(2 * _NODES * _RANKS)]
        await asyncio.gather(
            *(_complete(cluster, front_door, text, i % 2 == 0) for i, text in enumerate(prompts))
        )
        _say(f"\n{len(prompts)} more requests at once, half of them streamed: every answer right.")
    example = {"messages": [{"role": "user", "content": "Hello"}], "stream": True}
    key = f"-H 'Authorization: {_BEARER}' " if has_tenants else ""
    _say(
        f"\n{'Without --once the cluster stays up, for' if once else 'Try it yourself'}:\n\n"
        f"  curl {front_door.url}/v1/chat/completions {key}-d '{json.dumps(example)}'\n"
        f"  {_own_command()} status {front_door.address} --watch\n\n"
        f"The live page {'would be' if once else 'is'} at {front_door.url}/"
    )
    if has_tenants:
        _say(f"It asks for the admin key, which is {cluster.admin_key()}")
    return front_door


def _tenant_flags(cluster: LocalCluster) -> tuple[object, ...]:
    config = cluster.directory / "pd-proxy.yaml"
    config.write_text(json.dumps(traffic.CONFIG, indent=2))
    return "--config", config


async def _stay_up(cluster: LocalCluster, door: Service, busy: bool) -> None:
    _say(_TRAFFIC if busy else "With --traffic it has more to show.")
    _say(f"\nLogs are in {cluster.directory} until Ctrl-C stops everything.")
    sending = asyncio.create_task(traffic.keep_sending(cluster.http, door.url)) if busy else None
    try:
        while True:
            await asyncio.sleep(1)
            cluster.check_running()
    finally:
        if sending:
            sending.cancel()
            await asyncio.wait([sending])
            # On SIGTERM the PD proxy would wait for a decoder to free the KV of the cancelled
            # requests, but the decoders are about to stop too.
            door.process.kill()


def _own_command() -> str:
    """How the user can run `lockstep`, which is not on the PATH under `make demo`."""
    if shutil.which("lockstep"):
        return "lockstep"
    program = sys.argv[0]
    return shlex.join(
        [program] if program.endswith("lockstep") else [sys.executable, "-m", "lockstep_cli"]
    )


async def _show_one_request(cluster: LocalCluster, door: Service, nodes: list[Service]) -> None:
    prompt = "Why do ranks step together?"
    started = time.monotonic()
    text = await _complete(cluster, door, prompt, stream=True)
    took = time.monotonic() - started
    used = _used_members(await cluster.status(door, PdStatus))
    node = next(node for node in nodes if node.address == used["decode"])
    node_status = await cluster.status(node, DpStatus)
    _say(
        f"\n  prompt   {prompt}\n  reply   {text}\n           ({_TOKENS} tokens, {took:.2f} s)\n\n"
        f"  PD proxy {door.address}\n"
        f"    1. prefill on {used['prefill']}\n"
        f"    2. decode through DP proxy {node.address}"
    )
    idles = node_status.step_sync.idle_requests_by_rank
    for rank in node_status.members:
        work = "the request" if rank.requests else f"{idles[rank.address]} idle requests"
        _say(f"         rank {rank.address} ran {work}")
    _say("\n  Each step needs all ranks, so the DP proxy gave the empty ones something to run.")


async def _complete(cluster: LocalCluster, door: Service, prompt: str, stream: bool) -> str:
    """Send a completion, check its text against the simulator's known answer, and return it."""
    body = {"prompt": prompt, "max_tokens": _TOKENS, "stream": stream}
    headers = {"Authorization": _BEARER}
    try:
        async with (
            asyncio.timeout(_REQUEST_SECONDS),
            cluster.http.post(f"{door.url}/v1/completions", json=body, headers=headers) as response,
        ):
            reply = await response.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise StartupError(f"a sample request failed: {describe(error)}") from None
    parts = [line.removeprefix("data: ") for line in reply.splitlines() if "choices" in line]
    text = "".join(json.loads(part)["choices"][0]["text"] for part in parts)
    if text != language.detokenize(language.continuation(language.tokenize(prompt), _TOKENS)):
        raise StartupError(f"a sample request got a wrong answer ({response.status}): {reply}")
    return text


def _used_members(status: PdStatus) -> dict[str, str]:
    return {member.role: member.address for member in status.members if member.requests}


def _say(text: str) -> None:
    print(text, flush=True)
