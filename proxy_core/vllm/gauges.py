"""Reading vLLM's `/metrics`."""

import re
from collections import Counter, defaultdict

from proxy_core.family.gauges import Expiries, Gauges, PromptTokens, WorkGauges

_MOST_TOKENS = 2**40
# The series that we read, without their prefix `vllm:`.
_MEANINGS = {
    b"num_requests_running": "running",
    b"num_requests_waiting": "waiting",
    b"num_requests_waiting_by_reason": "waiting by reason",
    b"kv_cache_usage_perc": "kv use",
    b"gpu_cache_usage_perc": "kv use",
    b"cache_config_info": "cache",
    b"generation_tokens_total": "generated",
    b"prompt_tokens_by_source_total": "prompt tokens",
    b"nixl_num_kv_expired_reqs_total": "run out",
    b"nixl_num_notifications_after_expiry_total": "late reads",
    b"engine_sleep_state": "sleep",
}
_SAMPLE = re.compile(rb"\nvllm:(%b)(?:\{(.*)\})? ([-+.\deE]+)" % b"|".join(_MEANINGS))
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')

_Labels = dict[bytes, bytes]


class VllmMetrics:
    """One page, parsed once."""

    role = ""

    def __init__(self, page: bytes) -> None:
        samples = self._samples = defaultdict[str, list[tuple[_Labels, float]]](list)
        for name, labels, value in _SAMPLE.findall(b"\n" + page):
            samples[_MEANINGS[name]].append((dict(_LABEL.findall(labels)), _number(value)))
        self.has_gauges = b"vllm:" in page
        self.is_asleep = any(
            labels.get(b"sleep_state") == b"awake" and not value
            for labels, value in samples["sleep"]
        )
        engines = {labels.get(b"engine", b"") for labels, _ in samples["running"]}
        self.rank_count = sum(engine.isdigit() for engine in engines)
        run_out, late = (self._sums(meaning, 1) for meaning in ("run out", "late reads"))
        self.expiries = Expiries(run_out.get(0, 0), late.get(0, 0)) if run_out or late else None

    def gauges(self, ranks: int) -> list[Gauges]:
        waiting = self._highest("waiting", ranks) | self._highest("waiting by reason", ranks)
        kv_use, running = self._highest("kv use", ranks), self._highest("running", ranks)
        capacity = [0.0] * ranks
        caches_prefixes = True
        for labels, _ in self._samples["cache"]:
            rank = _rank(labels, ranks)
            capacity[rank] = max(capacity[rank], _capacity(labels, ranks))
            caches_prefixes &= labels.get(b"enable_prefix_caching") != b"False"
        return [
            Gauges(
                waiting.get(rank, 0),
                kv_use.get(rank, 0),
                capacity[rank],
                running.get(rank, 0),
                rank in kv_use,
                caches_prefixes,
            )
            for rank in range(ranks)
        ]

    def work(self, ranks: int) -> list[WorkGauges]:
        series = [self._sums(meaning, ranks) for meaning in ("generated", "running", "waiting")]
        return [WorkGauges(*(sums.get(rank) for sums in series)) for rank in range(ranks)]

    def prompt_tokens(self, ranks: int) -> dict[int, PromptTokens]:
        sums: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
        for labels, value in self._samples["prompt tokens"]:
            sums[_rank(labels, ranks)][labels.get(b"source", b"")] += int(value)
        return {
            rank: PromptTokens(by_source[b"external_kv_transfer"], by_source[b"local_compute"])
            for rank, by_source in sums.items()
        }

    def _sums(self, meaning: str, ranks: int) -> dict[int, float]:
        sums: defaultdict[int, float] = defaultdict(float)
        for labels, value in self._samples[meaning]:
            sums[_rank(labels, ranks)] += value
        return sums

    def _highest(self, meaning: str, ranks: int) -> dict[int, float]:
        highest: dict[int, float] = {}
        for labels, value in self._samples[meaning]:
            # Other reasons to wait, such as for KV to arrive, say nothing of room.
            if labels.get(b"reason", b"capacity") == b"capacity":
                rank = _rank(labels, ranks)
                highest[rank] = max(highest.get(rank, 0), value)
        return highest


def _rank(labels: _Labels, ranks: int) -> int:
    # An engine that is one rank of a larger group is labelled with its number in that group.
    return int(_number(labels.get(b"engine", b"0"))) % ranks


def _capacity(labels: _Labels, ranks: int) -> float:
    tokens, blocks, block_size = (
        _number(labels.get(name, b""))
        for name in (b"kv_cache_size_tokens", b"num_gpu_blocks", b"block_size")
    )
    # The blocks are those of all the ranks behind the address.
    return min(_MOST_TOKENS, tokens or blocks * block_size / ranks)


def _number(text: bytes) -> float:
    try:
        number = float(text)
    except ValueError:
        return 0.0
    return number if 0 <= number < 2**53 else 0.0
