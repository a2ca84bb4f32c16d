"""The estimate of a rank's prefix cache."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd_proxy.scheduling.hashing import block_hashes
from pd_proxy.scheduling.prefix_cache import PrefixCache, PrefixIndex
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.simple import RoundRobin
from proxy_core.vllm.family import VLLM
from tests.unit.pd_proxy.test_policies import node, text


def demand_of(data):
    """A byte is a token."""
    return Demand(len(data), block_hashes(b"", data), len(data))


@given(st.integers(0, 100_000), st.integers(0, 3000))
def test_the_shared_prefix_is_off_by_less_than_a_block(shared, rest):
    common, cache = bytes(range(256)) * 400, PrefixCache()
    cache.add(demand_of(common[:shared] + b"\xfea" * rest), 10**6, 100)
    found = cache.cached_tokens(demand_of(common[:shared] + b"\xffb" * rest))
    assert abs(found - shared) < max(64, min(shared / 8, 2048))


@given(st.integers(64, 100_000), st.integers(0, 5000))
def test_what_a_turn_adds_is_known_exactly(before, added):
    cache = PrefixCache()
    cache.add(demand_of(bytes(before)), 10**6, 100)
    assert round(cache.cached_tokens(demand_of(bytes(before + added)))) == before


@given(st.lists(st.text("ab", min_size=1, max_size=8), max_size=30), st.integers(0, 20))
def test_it_agrees_with_a_plain_list_of_blocks(prompts, capacity):
    cache, blocks = PrefixCache(), []  # the most recently used first
    for prompt in prompts:
        demand = demand_of(b"".join(letter.encode() * 64 for letter in prompt))
        own = [prompt[:end] for end in range(1, len(prompt) + 1)]
        assert cache.cached_tokens(demand) == 64 * len(set(own) & set(blocks))
        cache.add(demand, 64 * capacity, 100)
        blocks = [*own, *(block for block in blocks if block not in own)][:capacity]
        assert cache.tokens == 64 * len(blocks)


def test_many_short_prompts_take_bounded_memory():
    cache = PrefixCache()
    for number in range(500):
        cache.add(demand_of(b"%64d" % number), 10**9, 100)
    assert cache.entries == 100
    cache.add(demand_of(bytes(2**20))._replace(tokens=1), 10**9, 100)
    assert cache.tokens < 95 * 64


def test_a_rank_holds_as_much_as_its_metrics_say():
    index, ranks = PrefixIndex(), node("a", [], [], []).ranks
    for rank, tokens in zip(ranks, (None, 1024, 0), strict=True):
        rank.note_kv(tokens, None)
        index.add(rank, text("first"))
        index.add(rank, text("second"))
    lacking = [[index.uncached_tokens(r, text(one)) for one in ("first", "second")] for r in ranks]
    assert lacking == [[0, 0], [1024, 0], [1024, 1024]]


def test_the_ranks_of_a_conversations_earlier_turns_are_found():
    index, load = PrefixIndex(), node("a", [], [], [], [])
    index.add(load.ranks[3], text("system", *["other"] * 4))
    for turn, rank in enumerate(load.ranks[:3]):
        index.add(rank, text("system", *["ours"] * (4 + turn)))
    holders = index.holders([load], text("system", *["ours"] * 9))
    assert [rank.name for rank in holders] == ["a2", "a1", "a0"]


@pytest.mark.parametrize(
    "depart",
    [lambda engine: engine.leave("it said goodbye"), lambda engine: engine.note_ranks_found(1)],
    ids=["with its engine", "alone"],
)
def test_a_rank_that_is_gone_takes_its_cache_with_it(depart):
    pool, index = Pool("decode", RoundRobin(), family=VLLM), PrefixIndex()
    engine = pool.add(EndpointSpec.parse("127.0.0.1:8000,dp=2"), named=True)
    index.add(rank := engine.ranks[1], text("first"))
    assert index.uncached_tokens(rank, text("first")) == 0
    depart(engine)
    assert index.uncached_tokens(rank, text("first")) == 1024


def test_nothing_is_remembered_once_every_cache_was_emptied():
    index, load = PrefixIndex(), node("a", [], [])
    for rank in load.ranks:
        index.add(rank, text(rank.name))
    load.ranks[1].forget_cache()
    index.add(load.ranks[1], text("second"))
    assert index.last_sent(text("a0")) == (load.ranks[0], 1024)
    for rank in load.ranks:
        rank.forget_cache()
    index.add(load.ranks[0], text("third"))
    assert index.last_sent(text("a0")) == (None, 0)
    assert index.holders([load], text("a1")) == []
