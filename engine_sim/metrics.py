"""The page that a simulated engine serves at /metrics."""

import math
from collections.abc import Iterator

from engine_sim.api.versions import VERSIONS
from engine_sim.config import Config
from engine_sim.rank import Rank

# A metric's name, its labels beside those of the rank, and its value.
Sample = tuple[str, str, float]


def page(config: Config, ranks: list[Rank], sleep_states: dict[str, bool]) -> str:
    lines = ["# These figures are simulated."]
    for number, rank in enumerate(ranks):
        labels = f'engine="{number}",model_name="{config.model}"'
        samples = _samples(config, rank, sleep_states)
        lines += (f"vllm:{name}{{{labels}{more}}} {value}" for name, more, value in samples)
        if size := config.cache_tokens:
            about = f'engine="{number}",kv_cache_size_tokens="{size}"'
            lines.append(f"vllm:cache_config_info{{{about}}} 1.0")
    return "\n".join(lines) + "\n"


def _samples(config: Config, rank: Rank, sleep_states: dict[str, bool]) -> Iterator[Sample]:
    gauges = rank.gauges()
    yield "num_requests_running", "", gauges.running
    yield "num_requests_waiting", "", gauges.waiting
    excess = gauges.running + gauges.waiting - (config.max_num_seqs or math.inf)
    for_room = max(gauges.over_budget, min(gauges.waiting, excess))
    yield "num_requests_waiting_by_reason", ',reason="capacity"', for_room
    yield "num_requests_waiting_by_reason", ',reason="deferred"', gauges.waiting - for_room
    if config.cache_tokens:
        yield "kv_cache_usage_perc", "", min(1, gauges.context / config.cache_tokens)
    yield "generation_tokens_total", "", gauges.tokens
    for state, holds in sleep_states.items():
        yield "engine_sleep_state", f',sleep_state="{state}"', float(holds)
    for source in ("local_compute", "external_kv_transfer"):
        tokens = rank.stats[source] + rank.probe_stats[source]
        yield "prompt_tokens_by_source_total", f',source="{source}"', tokens
    if config.connector == "nixl":
        yield "nixl_num_kv_expired_reqs_total", "", rank.stats["kv_expired"]
        if VERSIONS[config.version].counts_late_reads:
            notices = rank.dialect.channel.ledger.late_notices
            yield "nixl_num_notifications_after_expiry_total", "", notices
