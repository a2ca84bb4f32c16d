"""Run simulated prefillers and decode ranks."""

import argparse
import asyncio
import dataclasses
import itertools
from contextlib import AsyncExitStack

from engine_sim.config import Config
from engine_sim.engine import Engine
from engine_sim.kv import DIALECTS
from engine_sim.scheduler import Collective
from lockstep_cli.arguments import adder
from proxy_core.config import flags, values
from proxy_core.errors import StartupError
from proxy_core.server import process
from registry.address import Address, parse_host


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = adder(parser)
    add("--host", parse_host, "127.0.0.1", "where the engines listen")
    add("--prefillers", values.amount, "1", "how many prefillers")
    add("--prefill-port", values.port_number, "8100", "the first prefiller's port; 0 for free ones")
    add("--ranks", values.amount, "2", "how many decode ranks, all in one group")
    add("--rank-port", values.port_number, "8200", "the first rank's port; 0 for free ones")
    add("--pd-proxy", _authority, "127.0.0.1:30002", "where prefillers heartbeat")
    add("--dp-proxy", _authorities, "127.0.0.1:30006", "where ranks register; a,b for two nodes")
    add("--notify", _authorities, "127.0.0.1:30005", "where they announce steps, for each node")
    add("--notifies-per-step", values.count, "1", "how many workers of a rank announce a step")
    add("--connector", values.one_of(*DIALECTS), "nixl", f"one of: {', '.join(DIALECTS)}")
    add("--kv-port", values.port_number, "0", "the first KV side channel's port; 0 for free ones")
    add("--telemetry-url", str, "http://127.0.0.1:5768/api/v1/telemetry", "where lmcache reports")
    add("--dp-size", values.count, "1", "with --stock, ranks behind each engine's port")
    add("--kv-lease", values.positive_seconds, "30", "how long a prefiller holds KV")
    add("--model", str, Config.model, "the model name to serve")
    add("--max-model-len", values.count, str(Config.max_model_len), "the context limit")
    add("--max-num-seqs", values.amount, "0", "sequences that a rank runs at once; 0 for no limit")
    add("--max-num-queued-reqs", values.amount, "0", "unfinished ones before 503; 0 for no limit")
    add("--step-time", values.seconds, "0.02", "seconds per step")
    add("--time-per-token", values.seconds, "0", "and per token of context on the heaviest rank")
    add("--load-time", values.seconds, "0", "seconds between registering and serving")
    parser.add_argument(
        "--kv-source",
        type=flags.explained(_authority),
        action="append",
        default=[],
        help="another process's prefiller, for ascend-simple, lmcache, shared-storage; repeatable",
    )
    parser.add_argument(
        "--no-dev-mode", action="store_true", help="answer 404 to /pause, /sleep and their kin"
    )
    parser.add_argument("--step-numbers", action="store_true", help="number the announcements")
    parser.add_argument(
        "--spare-step", action="store_true", help="a rank's requests cost one step more, as on V0"
    )
    parser.add_argument(
        "--stock",
        action="store_true",
        help="behave like today's vLLM: register nowhere, announce nothing, wait for no one",
    )


async def run(arguments: argparse.Namespace) -> None:
    if not arguments.prefillers and not arguments.ranks:
        raise StartupError("nothing to simulate: --prefillers and --ranks are both 0")
    if arguments.dp_size > 1 and not arguments.stock:
        raise StartupError("--dp-size needs --stock: original ranks each have a port")
    nodes = len(arguments.dp_proxy)
    if len(arguments.notify) != nodes:
        raise StartupError("--dp-proxy and --notify must each name one address for every node")
    if arguments.ranks % nodes:
        raise StartupError(f"{arguments.ranks} ranks cannot be shared evenly by {nodes} nodes")
    stop = asyncio.Event()
    process.on_stop_signal(stop.set)
    process.raise_open_file_limit()
    async with AsyncExitStack() as stack:
        engines = _create_engines(arguments, stack)
        print("These engines are SIMULATED: no model runs, and their text means nothing.")
        try:
            await asyncio.wait_for(stop.wait(), arguments.load_time)
        except TimeoutError:
            for engine in engines:
                await engine.start()
                print(f"simulated {engine.config.role} engine on {_spec(engine)}", flush=True)
            await stop.wait()


def _create_engines(arguments: argparse.Namespace, stack: AsyncExitStack) -> list[Engine]:
    def create(config: Config, index: int, flag: str, group: Collective | None) -> Engine:
        port = config.port and config.port + index
        kv_port = next(kv_ports) if arguments.kv_port else 0
        if kv_port:
            flag += f", or port {kv_port} from --kv-port"
        with process.binding(flag, config.host, port):
            collective = group or Collective(1, *step_cost)
            engine = Engine(dataclasses.replace(config, port=port, kv_port=kv_port), collective)
        stack.push_async_callback(engine.stop)
        return engine

    step_cost = arguments.step_time, arguments.time_per_token
    kv_ports = itertools.count(arguments.kv_port, arguments.dp_size)
    original = not arguments.stock
    prefill = Config(
        "prefill",
        arguments.host,
        arguments.prefill_port,
        arguments.model,
        arguments.max_model_len,
        dp_size=arguments.dp_size,
        max_num_seqs=arguments.max_num_seqs or None,
        max_num_queued_reqs=arguments.max_num_queued_reqs or None,
        dev_mode=not arguments.no_dev_mode,
        connector=arguments.connector,
        kv_lease=arguments.kv_lease,
        telemetry_url=arguments.telemetry_url,
        pd_proxy=arguments.pd_proxy if original else "",
    )
    prefillers = [create(prefill, i, "--prefill-port", None) for i in range(arguments.prefillers)]
    decode = dataclasses.replace(
        prefill,
        role="decode",
        port=arguments.rank_port,
        kv_sources=(*(engine.address for engine in prefillers), *arguments.kv_source),
        pd_proxy="",
        notifies_per_step=arguments.notifies_per_step,
        numbers_steps=arguments.step_numbers,
        spare_step=arguments.spare_step,
    )
    nodes = [
        dataclasses.replace(decode, dp_proxy=dp_proxy, notify=notify) if original else decode
        for dp_proxy, notify in zip(arguments.dp_proxy, arguments.notify, strict=True)
    ]
    group = Collective(arguments.ranks, *step_cost) if original else None
    return prefillers + [
        create(nodes[i * len(nodes) // arguments.ranks], i, "--rank-port", group)
        for i in range(arguments.ranks)
    ]


def _spec(engine: Engine) -> str:
    """As the proxies' flags take it."""
    ranks = f",dp={size}" if (size := engine.config.dp_size) > 1 else ""
    return f"{engine.address}{ranks},kv={engine.kv_address}"


def _authority(text: str) -> str:
    return Address.parse(text).authority


def _authorities(text: str) -> list[str]:
    return [_authority(part) for part in text.split(",")]
