"""What an engine's `/metrics` says of how full and how busy its ranks are."""

import math
import re
from collections import defaultdict
from typing import NamedTuple

NEARLY_FULL = 0.9
# A snapshot can catch a few requests that have only just come.
_LONG_LINE = 4
_MOST_TOKENS = 2**40
_SERIES = re.compile(
    rb"\nvllm:(num_requests_waiting(?:_by_reason)?|(?:kv|gpu)_cache_usage_perc|cache_config_info)"
    rb"(?:\{(.*)\})? ([-+.\deE]+)"
)
_WORK = re.compile(
    rb"\nvllm:(generation_tokens_total|num_requests_running|num_requests_waiting)"
    rb"(?:\{(.*)\})? ([-+.\deE]+)"
)
_AWAKE = re.compile(rb'\nvllm:engine_sleep_state\{.*sleep_state="awake".*\} ([-+.\deE]+)')
_LABEL = re.compile(rb'(\w+)="((?:[^"\\]|\\.)*)"')


class Gauges(NamedTuple):
    waiting: float = 0
    kv_use: float = 0
    kv_capacity: float = 0  # in tokens; 0 if the engine does not say

    def ceiling(self, tokens: int, minds_the_line: bool) -> float:
        """For a rank whose books have these tokens now: at how many it is nearly full."""
        if minds_the_line and self.waiting >= _LONG_LINE:
            return 0
        if self.kv_capacity:
            return max(0, tokens + (NEARLY_FULL - self.kv_use) * self.kv_capacity)
        return 0 if self.kv_use >= NEARLY_FULL else math.inf


class Work(NamedTuple):
    """None is for a series that the engine does not have."""

    tokens: float | None  # generated since it started
    running: float | None
    waiting: float | None  # for room or for KV


def read_work(page: bytes, ranks: int) -> list[Work]:
    """One for each rank behind the address. Where we see several as one, it is their sum."""
    sums: defaultdict[tuple[int, bytes], float] = defaultdict(float)
    for name, labelling, value in _WORK.findall(b"\n" + page):
        sums[_rank(dict(_LABEL.findall(labelling)), ranks), name] += _number(value)
    names = (b"generation_tokens_total", b"num_requests_running", b"num_requests_waiting")
    return [Work(*(sums.get((rank, name)) for name in names)) for rank in range(ranks)]


def is_asleep(page: bytes) -> bool:
    return any(_number(value) == 0 for value in _AWAKE.findall(b"\n" + page))


def read_gauges(page: bytes, ranks: int) -> list[Gauges]:
    """One for each rank behind the address. Where we see several as one, it is the fullest."""
    found: defaultdict[tuple[int, bytes], float] = defaultdict(float)
    for name, labelling, value in _SERIES.findall(b"\n" + page):
        labels = dict(_LABEL.findall(labelling))
        if labels.get(b"reason", b"capacity") != b"capacity":
            continue  # such as waiting for KV to arrive, which says nothing of room
        number = _capacity(labels, ranks) if name == b"cache_config_info" else _number(value)
        key = _rank(labels, ranks), name.replace(b"gpu_", b"kv_")
        found[key] = max(found[key], number)
    return [
        Gauges(
            found.get(
                (rank, b"num_requests_waiting_by_reason"), found[rank, b"num_requests_waiting"]
            ),
            found[rank, b"kv_cache_usage_perc"],
            found[rank, b"cache_config_info"],
        )
        for rank in range(ranks)
    ]


def _rank(labels: dict[bytes, bytes], ranks: int) -> int:
    # An engine that is one rank of a larger group has that group's number for it.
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
