"""What an engine's `/metrics` says of how full and how busy its ranks are."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

NEARLY_FULL = 0.9
# Fewer waiting requests than this may just have arrived, and do not show that a rank is full.
_MANY_WAITING = 4
_MOST_TOKENS = 2**40
_SERIES = re.compile(
    rb"\nvllm:(num_requests_(?:running|waiting(?:_by_reason)?)"
    rb"|(?:kv|gpu)_cache_usage_perc|cache_config_info)"
    rb"(?:\{(.*)\})? ([-+.\deE]+)"
)
_WORK = re.compile(
    rb"\nvllm:(generation_tokens_total|num_requests_running|num_requests_waiting)"
    rb"(?:\{(.*)\})? ([-+.\deE]+)"
)
_PROMPT_TOKENS = re.compile(rb"\nvllm:prompt_tokens_by_source_total\{(.*)\} ([-+.\deE]+)")
_EXPIRIES = re.compile(
    rb"\nvllm:nixl_num_(kv_expired_reqs|notifications_after_expiry)_total(?:\{.*\})? ([-+.\deE]+)"
)
_ENGINE = re.compile(rb'\nvllm:num_requests_running\{(?:.*,)?engine="(\d+)"')
_AWAKE = re.compile(rb'\nvllm:engine_sleep_state\{.*sleep_state="awake".*\} ([-+.\deE]+)')
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')


class Gauges(NamedTuple):
    """How full one rank is."""

    waiting: float = 0
    kv_use: float = 0
    kv_capacity: float = 0  # in tokens; 0 if the engine does not say
    running: float = 0
    has_kv_use: bool = False
    caches_prefixes: bool = True

    @property
    def cache_tokens(self) -> int | None:
        """How many tokens its prefix cache holds, or None if it does not say."""
        return (round(self.kv_capacity) or None) if self.caches_prefixes else 0

    def ceiling(self, tokens: int, counts_waiting: bool) -> float:
        """Return the token count at which the rank is nearly full, if we count `tokens` now."""
        if counts_waiting and self.waiting >= _MANY_WAITING:
            return 0
        if self.kv_capacity:
            return max(0, tokens + (NEARLY_FULL - self.kv_use) * self.kv_capacity)
        return 0 if self.kv_use >= NEARLY_FULL else math.inf


class Work(NamedTuple):
    """How busy one rank is. A value is None if the engine has no such series."""

    tokens: float | None  # generated since it started
    running: float | None
    waiting: float | None  # for room or for KV


class PromptTokens(NamedTuple):
    """Where a rank has had its prompts' KV from, besides its own prefix cache."""

    pulled: int
    computed: int

    def since(self, earlier: "PromptTokens") -> "PromptTokens":
        return PromptTokens(self.pulled - earlier.pulled, self.computed - earlier.computed)


class Expiries(NamedTuple):
    """What has become of the KV leases that a NIXL prefiller has given."""

    run_out: float
    late_reads: float


def read_expiries(page: bytes) -> Expiries | None:
    """Return the sums over all ranks, or None if the engine has no such series."""
    sums: defaultdict[bytes, float] = defaultdict(float)
    for name, value in _EXPIRIES.findall(b"\n" + page):
        sums[name] += _number(value)
    return Expiries(sums[b"kv_expired_reqs"], sums[b"notifications_after_expiry"]) if sums else None


def count_ranks(page: bytes) -> int:
    """Return how many ranks are behind the engine's port, or 0 if its series do not say."""
    return len(set(_ENGINE.findall(b"\n" + page)))


def read_prompt_tokens(page: bytes, ranks: int) -> dict[int, PromptTokens]:
    """Return an entry for each rank that has the series. Older versions of vLLM lack it."""
    sums: defaultdict[int, Counter[bytes]] = defaultdict(Counter)
    for labelling, value in _PROMPT_TOKENS.findall(b"\n" + page):
        labels = dict(_LABEL.findall(labelling))
        sums[_rank(labels, ranks)][labels.get(b"source", b"")] += int(_number(value))
    return {
        rank: PromptTokens(by_source[b"external_kv_transfer"], by_source[b"local_compute"])
        for rank, by_source in sums.items()
    }


def read_work(page: bytes, ranks: int) -> list[Work]:
    """Return one entry for each rank. If we treat several ranks as one, it has their sum."""
    sums: defaultdict[tuple[int, bytes], float] = defaultdict(float)
    for name, labelling, value in _WORK.findall(b"\n" + page):
        sums[_rank(dict(_LABEL.findall(labelling)), ranks), name] += _number(value)
    names = (b"generation_tokens_total", b"num_requests_running", b"num_requests_waiting")
    return [Work(*(sums.get((rank, name)) for name in names)) for rank in range(ranks)]


def has_gauges(page: bytes) -> bool:
    return b"vllm:" in page


def is_asleep(page: bytes) -> bool:
    return any(_number(value) == 0 for value in _AWAKE.findall(b"\n" + page))


def read_gauges(page: bytes, ranks: int) -> list[Gauges]:
    """Return one entry for each rank. If we treat several ranks as one, it is the fullest."""
    found: defaultdict[tuple[int, bytes], float] = defaultdict(float)
    caches_prefixes = True
    for name, labelling, value in _SERIES.findall(b"\n" + page):
        labels = dict(_LABEL.findall(labelling))
        if labels.get(b"reason", b"capacity") != b"capacity":
            continue  # such as waiting for KV to arrive, which says nothing of room
        number = _capacity(labels, ranks) if name == b"cache_config_info" else _number(value)
        key = _rank(labels, ranks), name.replace(b"gpu_", b"kv_")
        found[key] = max(found[key], number)
        caches_prefixes &= labels.get(b"enable_prefix_caching") != b"False"
    with_kv_use = {rank for rank, name in found if name == b"kv_cache_usage_perc"}
    return [
        Gauges(
            found.get(
                (rank, b"num_requests_waiting_by_reason"), found[rank, b"num_requests_waiting"]
            ),
            found[rank, b"kv_cache_usage_perc"],
            found[rank, b"cache_config_info"],
            found[rank, b"num_requests_running"],
            rank in with_kv_use,
            caches_prefixes,
        )
        for rank in range(ranks)
    ]


def _rank(labels: dict[bytes, bytes], ranks: int) -> int:
    # An engine that is one rank of a larger group is labelled with its number in that group.
    return int(_number(labels.get(b"engine", b"0"))) % ranks


def _capacity(labels: dict[bytes, bytes], ranks: int) -> float:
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
