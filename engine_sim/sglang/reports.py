"""What an SGLang engine says of itself: its settings, its models and its load."""

import time
from datetime import UTC, datetime

from engine_sim.api.shapes import Json
from engine_sim.config import Config
from engine_sim.language import BLOCK_TOKENS
from engine_sim.rank import Rank

_VERSION = "1.0.1"
_USUAL_TOKENS, _USUAL_SEATS = 2**20, 4096
_FLAGS = (
    *("host", "port", "dp_size", "enable_priority_scheduling", "incremental_streaming_output"),
    *("schedule_low_priority_values_first", "abort_on_priority_when_disabled"),
)


def models(config: Config, adapters: dict[str, str]) -> Json:
    card = {"id": config.model, "object": "model", "created": int(time.time())}
    card |= {"owned_by": "sglang", "root": config.model, "parent": None}
    adapted = card | {"parent": config.model, "max_model_len": None}
    loaded = [adapted | {"id": name, "root": path} for name, path in adapters.items()]
    return {"object": "list", "data": [card | {"max_model_len": config.max_model_len}, *loaded]}


def model_info(config: Config) -> Json:
    return _identity(config) | {"is_generation": True, "has_image_understanding": False}


def server_info(config: Config, bootstrap_port: int) -> Json:
    settings = _identity(config) | {name: getattr(config, name) for name in _FLAGS}
    settings |= {
        "context_length": config.max_model_len,
        "max_running_requests": config.max_num_seqs,
        "max_queued_requests": config.max_num_queued_reqs,
        "page_size": BLOCK_TOKENS,
        "tp_size": 1,
        "attn_dp_size": 1,
        "enable_dp_attention": False,
        "load_balance_method": (
            "follow_bootstrap_room" if config.disaggregation_mode == "prefill" else "round_robin"
        ),
        "enable_lora": config.enable_lora or bool(config.adapters) or None,
        "enable_metrics": True,
        "enable_cache_report": True,
        "disable_radix_cache": config.disaggregation_mode == "decode",
        "disaggregation_transfer_backend": "mooncake",
        "disaggregation_bootstrap_port": bootstrap_port,
        "disaggregation_decode_enable_radix_cache": False,
    }
    seats = {"effective_max_running_requests_per_dp": config.max_num_seqs or _USUAL_SEATS}
    return settings | {
        "status": "ready",
        "max_total_num_tokens": _capacity(config),
        "internal_states": [settings | seats] * config.dp_size,
        "kv_events": None,
        "version": _VERSION,
    }


def loads(config: Config, ranks: list[Rank], started: float) -> Json:
    return {
        "timestamp": datetime.now(UTC).isoformat(),
        "version": _VERSION,
        "accelerator": None,
        "num_accelerators": len(ranks),
        "process_start_time": started,
        "loads": [_load(config, number, rank) for number, rank in enumerate(ranks)],
    }


def metrics(config: Config, ranks: list[Rank]) -> str:
    """A leg that waits for the other is in a queue of its own, and not in `num_queue_reqs`."""
    mode = config.disaggregation_mode
    kind = "unified" if mode == "null" else mode
    lines = ["# These figures are simulated."]
    for number, rank in enumerate(ranks):
        load, seated = _load(config, number, rank), [one.seats_held for one in rank.line.waiting]
        unseated = seated.count(0)
        queues = {
            "num_prefill_bootstrap_queue_reqs": unseated if mode == "prefill" else 0,
            "num_prefill_inflight_queue_reqs": 0,
            "num_decode_prealloc_queue_reqs": unseated if mode == "decode" else 0,
            "num_decode_transfer_queue_reqs": len(seated) - unseated if mode == "decode" else 0,
        }
        shared = ("num_running_reqs", "token_usage", "num_used_tokens", "max_total_num_tokens")
        values = queues | {name: load[name] for name in shared}
        values["num_queue_reqs"] = max(0, load["num_waiting_reqs"] - sum(queues.values()))
        labels = f'engine_type="{kind}",model_name="{config.model}"'
        labels += ',moe_ep_rank="0",pp_rank="0",tp_rank="0"'
        labels = f'dp_rank="{number}",{labels}' if len(ranks) > 1 else labels
        lines += (f"sglang:{name}{{{labels}}} {float(value)}" for name, value in values.items())
    labels = f'engine_type="{kind}",is_streaming="true",model_name="{config.model}"'
    made = sum(rank.scheduler.tokens for rank in ranks)
    return "\n".join([*lines, f"sglang:generation_tokens_total{{{labels}}} {float(made)}\n"])


def _load(config: Config, number: int, rank: Rank) -> Json:
    gauges = rank.gauges()
    used = sum(sequence.length for sequence in rank.scheduler.running)
    queued = sum(ticket.job.prompt_tokens for ticket in rank.line.waiting)
    return {
        "timestamp": time.time(),
        "dp_rank": number,
        "num_running_reqs": gauges.running,
        "num_waiting_reqs": gauges.waiting,
        "num_waiting_uncached_tokens": 0 if config.disaggregation_mode == "decode" else queued,
        "num_used_tokens": used,
        "num_total_tokens": used + queued,
        "max_total_num_tokens": _capacity(config),
        "max_running_requests": config.max_num_seqs or _USUAL_SEATS,
        "token_usage": min(1.0, used / _capacity(config)),
    }


def _identity(config: Config) -> Json:
    return {
        "model_path": config.weights,
        "served_model_name": config.model,
        "tokenizer_path": config.weights,
        "weight_version": "default",
        "reasoning_parser": "deepseek-r1" if config.parser else None,
        "tool_call_parser": "qwen" if config.parser else None,
        "disaggregation_mode": config.disaggregation_mode,
    }


def _capacity(config: Config) -> int:
    return config.cache_tokens or _USUAL_TOKENS
