import math
from pathlib import Path

import pytest

from proxy_core.family.gauges import Gauges
from proxy_core.vllm.gauges import VllmMetrics

REAL = (Path(__file__).parents[2] / "fixtures" / "dp_metrics.txt").read_bytes()


def read_gauges(page, ranks):
    return VllmMetrics(page).gauges(ranks)


def with_value(page, series, value):
    assert page.count(series + b" 0.0") == 1
    return page.replace(series + b" 0.0", series + b" " + value)


def test_a_real_engines_page():
    waiting = b'vllm:num_requests_waiting_by_reason{engine="%d",model_name="smol",reason="%b"}'
    page = with_value(REAL, b'vllm:kv_cache_usage_perc{engine="1",model_name="smol"}', b"9.5e-1")
    page = with_value(page, waiting % (1, b"capacity"), b"7.0")
    # Those that wait for their KV to arrive say nothing of room.
    page = with_value(page, waiting % (0, b"deferred"), b"30.0")
    page = with_value(page, b'vllm:num_requests_waiting{engine="0",model_name="smol"}', b"30.0")
    assert read_gauges(page, 2) == [Gauges(0, 0, 11648, 0, True), Gauges(7, 0.95, 11648, 0, True)]
    assert read_gauges(page, 1) == [Gauges(7, 0.95, 11648, 0, True)]


def test_the_size_of_the_prefix_cache():
    without = REAL.replace(b'enable_prefix_caching="True"', b'enable_prefix_caching="False"')
    sizes = [read_gauges(page, 2)[0].cache_tokens for page in (REAL, without, b"")]
    assert sizes == [11648, 0, None]


def test_an_older_engines_page():
    page = (
        b'vllm:gpu_cache_usage_perc{model_name="a} \\"b"} 0.5\nvllm:num_requests_waiting 9\r\n'
        b'vllm:cache_config_info{block_size="16",num_gpu_blocks="100"} 1.0\n'
    )
    assert read_gauges(page, 1) == [Gauges(9, 0.5, 1600, 0, True)]


@pytest.mark.parametrize(
    "page", [b"", b"<html>", b"vllm:kv_cache_usage_perc NaN", b"vllm:num_requests_waiting 1e999"]
)
def test_nonsense_reads_as_nothing(page):
    assert read_gauges(page, 1) == [Gauges()]


@pytest.mark.parametrize(
    ("gauges", "ceiling"),
    [
        (Gauges(), math.inf),
        (Gauges(kv_use=0.95), 0),
        (Gauges(waiting=100), 0),
        (Gauges(kv_use=0.5, kv_capacity=10_000), 3000 + 4000),
        (Gauges(kv_use=1, kv_capacity=10_000), 3000 - 1000),
    ],
)
def test_the_ceiling(gauges, ceiling):
    assert gauges.ceiling(3000, counts_waiting=True) == pytest.approx(ceiling)
