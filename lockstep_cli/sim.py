"""Run simulated prefillers and decode ranks."""

import argparse
import asyncio
import dataclasses
import gc
import itertools
from contextlib import AsyncExitStack

from engine_sim.alarm import Alarm
from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.engine import Engine
from engine_sim.kv import DIALECTS
from engine_sim.parsers import PARSERS
from engine_sim.scheduler import Collective
from lockstep_cli.arguments import adder
from proxy_core.config.flags import explained
from proxy_core.config.help import introduce
from proxy_core.config.values import amount, count, one_of, port_number, positive_seconds, seconds
from proxy_core.errors import StartupError
from proxy_core.server import process
from registry.address import Address, parse_host

_INTRODUCTION = """\
Run simulated prefillers and one DP group of simulated decode ranks. They speak
the HTTP API of vLLM or SGLang, but no model runs, and their text means nothing.

Example, in which the default ports of the three commands match:
  pd-proxy & dp-proxy & lockstep sim --prefillers 2"""

_NAMED_AS_IN_CONFIG = (
    *("host", "model", "max_model_len", "root", "weights_version", "pooling", "adapters"),
    *("dp_size", "enable_prompt_token_ids", "tokens_per_step", "cache_tokens"),
    *("compute_time", "transfer_time", "tokenize_time", "connector", "kv_lease", "telemetry_url"),
    *("max_num_batched_tokens", "scheduling_policy", "request_log"),
    *("family", "api_key", "admin_api_key", "room_timeout"),
)
_SGLANG_SWITCHES = {
    "enable_lora": "let adapters be loaded and unloaded",
    "enable_priority_scheduling": "let the waiting request with the highest priority go first",
    "schedule_low_priority_values_first": "let the lowest priority go first instead",
    "abort_on_priority_when_disabled": "fail a request that has a priority, if none is obeyed",
    "incremental_streaming_output": "put only the new text and ids in each event of /generate",
    "header_overrides": "obey the x-override-* headers",
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    introduce(parser, "[--prefillers N] [--ranks N] [--stock] [FLAGS]", _INTRODUCTION)
    _add_engine_flags(parser.add_argument_group("Choose the engines"))
    _add_address_flags(parser.add_argument_group("Choose where to listen and register"))
    _add_hand_off_flags(parser.add_argument_group("Hand KV from prefiller to decoder"))
    _add_reply_flags(parser.add_argument_group("Choose what the replies look like"))
    _add_capacity_flags(parser.add_argument_group("Set the engines' speed and capacity"))
    _add_quirk_flags(parser.add_argument_group("Imitate the quirks of real engines"))
    _add_sglang_flags(parser.add_argument_group("Simulate SGLang"))


def _add_engine_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    add("--prefillers", amount, "1", "N", "number of prefillers")
    add("--ranks", amount, "2", "N", "number of decode ranks, which form one DP group")
    group.add_argument(
        "--stock",
        action="store_true",
        help="behave like current vLLM: do not register, announce steps or wait for other ranks. "
        "Without this flag, the engines behave like the original Ascend engines",
    )
    group.add_argument(
        "--dummy-steps",
        action="store_true",
        help="let the decode ranks wait for each other, and take dummy steps by themselves when "
        "they are empty, as vLLM's do with a mixture-of-experts model",
    )
    add("--dp-size", count, "1", "N", "with --stock, number of ranks behind each engine's port")
    add("--model", str, Config.model, "NAME", "name of the model that the engines serve")
    group.add_argument(
        "--root",
        default="",
        metavar="PATH",
        help="the model's root in /v1/models, which is otherwise its name. With nixl, a decoder "
        "fails a request whose prefiller has another root",
    )
    add("--weights-version", amount, "0", "N", "which weights to load; each gives other text")
    group.add_argument(
        "--pooling",
        action="store_true",
        help="simulate a pooling model, which serves embeddings and scores and does not generate",
    )
    group.add_argument(
        "--adapters",
        type=lambda text: tuple(filter(None, text.split(","))),
        default=(),
        metavar="NAMES",
        help="comma-separated LoRA adapters, each loaded by the first request that names it",
    )
    group.add_argument(
        "--request-log",
        default="",
        metavar="FILE",
        help="append each request's tokens and times to this file, as a line of JSON",
    )


def _add_address_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    add("--host", parse_host, "127.0.0.1", "HOST", "local address on which the engines listen")
    ports = "HTTP port of the first {}. The others take the next ports; 0 takes free ports"
    add("--prefill-port", port_number, "8100", "PORT", ports.format("prefiller"))
    add("--rank-port", port_number, "8200", "PORT", ports.format("decode rank"))
    add(
        "--pd-proxy",
        _authorities,
        "127.0.0.1:30002",
        "HOST:PORT",
        "the PD proxy's --register-port, to which the prefillers send heartbeats. For several "
        "PD proxies, give a comma-separated list",
    )
    add(
        "--dp-proxy",
        _authorities,
        "127.0.0.1:30006",
        "HOST:PORT",
        "the DP proxy's --register-port, at which the ranks register. To spread the ranks over "
        "several nodes, give a comma-separated list",
    )
    add(
        "--notify",
        _authorities,
        "127.0.0.1:30005",
        "HOST:PORT",
        "the DP proxy's --notify-port, at which the ranks announce their steps. Give one address "
        "for each address in --dp-proxy",
    )


def _add_hand_off_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    names = (*DIALECTS, "sglang")
    connectors = f"KV connector to simulate: {', '.join(names)}"
    add("--connector", one_of(*names), "nixl", "NAME", connectors)
    add("--kv-lease", positive_seconds, "30", "SECONDS", "how long a prefiller keeps unread KV")
    add(
        "--kv-port",
        port_number,
        "0",
        "PORT",
        "port of the first rank's KV side channel. The others take the next ports; 0 takes free "
        "ports",
    )
    add(
        "--telemetry-url",
        str,
        "http://127.0.0.1:5768/api/v1/telemetry",
        "URL",
        "where an lmcache prefiller reports that it has stored KV",
    )
    group.add_argument(
        "--kv-source",
        type=explained(_authority),
        action="append",
        default=[],
        metavar="HOST:PORT",
        help="a prefiller in another process, where the decoders also look for KV with the "
        "ascend-simple, lmcache and shared-storage connectors (repeatable)",
    )


def _add_reply_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    versions = [version for version in VERSIONS if version]
    group.add_argument(
        "--vllm-version",
        type=explained(one_of(*versions)),
        metavar="VERSION",
        help=f"imitate this vLLM's events and routes: {', '.join(versions)}. Without this flag, "
        "the engines reply as 0.32 does, but have no /version route",
    )
    group.add_argument(
        "--parser",
        type=explained(one_of(*PARSERS)),
        dest="reply_parser",
        metavar="NAME",
        help="let the model reason and call tools, and parse its output in this way: "
        f"{', '.join(PARSERS)}",
    )
    group.add_argument(
        "--enable-scale-out",
        action="store_true",
        help="serve /v1/messages/render and /v1/chat/completions/derender, as vLLM does with the "
        "same flag",
    )
    group.add_argument(
        "--enable-prompt-token-ids",
        action="store_true",
        help="obey a request's token ids with any connector, as vLLM 0.36 does with the same flag",
    )
    most = "most tokens in one step and one event, as under speculative decoding"
    add("--tokens-per-step", count, "1", "N", most)


def _add_capacity_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    add("--step-time", seconds, "0.02", "SECONDS", "base time of one step")
    add(
        "--time-per-token",
        seconds,
        "0",
        "SECONDS",
        "time added to a step for each token of context on the DP group's most loaded rank",
    )
    cost = "time added to a step for each prompt token that a rank computes, and has not cached"
    add("--compute-time", seconds, "0", "SECONDS", cost)
    cost = "time that a decoder takes to receive each token of KV that it has not cached"
    add("--transfer-time", seconds, "0", "SECONDS", cost)
    add("--tokenize-time", seconds, "0", "SECONDS", "time to tokenize each token of a prompt")
    size = "size of each rank's prefix cache, which /metrics then reports; 0 means about a million"
    add("--cache-tokens", amount, "0", "TOKENS", size)
    add("--load-time", seconds, "0", "SECONDS", "how long the engines take to load their model")
    longest = "longest context that a request may have"
    add("--max-model-len", count, str(Config.max_model_len), "TOKENS", longest)
    add(
        "--max-num-seqs",
        amount,
        "0",
        "N",
        "maximum number of sequences that a rank runs at once; 0 means no limit",
    )
    budget = "most tokens that a rank computes in one step, running ones first; 0 means no limit"
    add("--max-num-batched-tokens", amount, "0", "TOKENS", budget)
    order = "order of the sequences that wait: fcfs, or priority"
    add("--scheduling-policy", one_of("fcfs", "priority"), "fcfs", "NAME", order)
    add(
        "--max-num-queued-reqs",
        amount,
        "0",
        "N",
        "an engine answers 503 while it has this many unfinished sequences; 0 means no limit",
    )


def _add_quirk_flags(group: argparse._ArgumentGroup) -> None:
    repeats = "how many times a rank announces each step, as its tensor-parallel workers would"
    adder(group)("--notifies-per-step", amount, "1", "N", repeats)
    group.add_argument(
        "--step-numbers", action="store_true", help="put the step's number in each announcement"
    )
    group.add_argument(
        "--spare-step",
        action="store_true",
        help="take one extra step after a rank's requests end, as vLLM's V0 engine does",
    )
    group.add_argument(
        "--no-dev-mode",
        action="store_true",
        help="answer 404 on the pause and sleep routes, as vLLM does outside its dev mode",
    )


def _add_sglang_flags(group: argparse._ArgumentGroup) -> None:
    add = adder(group)
    family = "vllm or sglang. SGLang's engines are plain ones, unless --connector is sglang"
    add("--family", one_of("vllm", "sglang"), "vllm", "NAME", family)
    wait = "how long one leg of a hand-off waits for the other"
    add("--room-timeout", positive_seconds, "300", "SECONDS", wait)
    group.add_argument("--api-key", default="", metavar="KEY", help="key that requests must have")
    admin = "key for the admin routes. Without it, pauses, profiles and adapters get a 403"
    group.add_argument("--admin-api-key", default="", metavar="KEY", help=admin)
    for name, effect in _SGLANG_SWITCHES.items():
        group.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=effect)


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
            gc.freeze()  # or a full collection would stop every rank for longer than a step
            await stop.wait()


def _create_engines(arguments: argparse.Namespace, stack: AsyncExitStack) -> list[Engine]:
    def create(config: Config, index: int, flag: str, group: Collective | None) -> Engine:
        # Port 0 stays 0 for every engine, so that each takes a free port.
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
    group = None
    if original or arguments.dummy_steps:
        size, alarm = arguments.ranks * arguments.dp_size, Alarm()
        stack.callback(alarm.close)
        group = Collective(size, *step_cost, arguments.dummy_steps, alarm)
    prefill = Config(
        "prefill",
        port=arguments.prefill_port,
        max_num_seqs=arguments.max_num_seqs or None,
        max_num_queued_reqs=arguments.max_num_queued_reqs or None,
        dev_mode=not arguments.no_dev_mode,
        version=arguments.vllm_version or "",
        parser=arguments.reply_parser or "",
        scale_out=arguments.enable_scale_out,
        pd_proxy=",".join(arguments.pd_proxy) if original else "",
        **{name: getattr(arguments, name) for name in (*_NAMED_AS_IN_CONFIG, *_SGLANG_SWITCHES)},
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
    return prefillers + [
        create(nodes[i * len(nodes) // arguments.ranks], i, "--rank-port", group)
        for i in range(arguments.ranks)
    ]


def _spec(engine: Engine) -> str:
    """The engine's ADDRESS with its options, ready to paste into a proxy's flag."""
    ranks = f",dp={size}" if (size := engine.config.dp_size) > 1 else ""
    return f"{engine.address}{ranks},kv={engine.kv_address}"


def _authority(text: str) -> str:
    return Address.parse(text).authority


def _authorities(text: str) -> list[str]:
    return [_authority(part) for part in text.split(",")]
