"""The policies and the load that they choose by, with no I/O."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pd_proxy.scheduling.barrier import Barrier
from pd_proxy.scheduling.first_picks import stagger
from pd_proxy.scheduling.hashing import block_hashes
from pd_proxy.scheduling.policies import POLICIES, new_policy
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from proxy_core.scheduling.load import EndpointLoad, RankLoad, Reservation, summary_of
from proxy_core.scheduling.policy import Demand, Policy, with_room
from proxy_core.scheduling.simple import LeastRequests, LeastTokens

every_policy = pytest.mark.parametrize("name", POLICIES)


class NamedRank(RankLoad):
    def __init__(self, name):
        super().__init__()
        self.name = name


def node(name, *ranks, slots=0):
    """Each rank is a list of its requests' sizes."""
    load = EndpointLoad(slots)
    load.set_ranks([NamedRank(f"{name}{number}") for number in range(len(ranks))])
    for rank, sizes in zip(load.ranks, ranks, strict=True):
        for size in sizes:
            Reservation(rank, size)
    return load


def send(policy, nodes, demand):
    demand = Demand(demand) if isinstance(demand, int) else demand
    return policy.reserve(policy.pick(with_room(nodes), demand), demand)


def text(*parts):
    data = b"".join(part.encode().ljust(4096) for part in parts)
    return Demand(len(data) // 4, block_hashes(b"", data), len(data))


@every_policy
@pytest.mark.parametrize("stay", [True, False], ids=["a burst", "one by one"])
def test_equal_requests_go_round_and_nodes_get_their_share(name, stay):
    policy, nodes, places = (
        new_policy(name, Timings(), PrefixIndex()),
        [node("a", *[[]] * 6), node("b", [], [])],
        [],
    )
    for _ in range(64):
        places.append((reservation := send(policy, nodes, 100)).rank.name)
        if not stay:
            reservation.release()
    counts = Counter(places)
    assert len(counts) == 8
    # `barrier` prefers the group in which a request slows fewer streams.
    assert set(counts.values()) == {8} or (name in ("barrier", "auto") and stay)


def test_requests_and_tokens_are_different_measures():
    nodes = [node("a", [10_000], [1000, 1000])]
    assert LeastRequests().pick(nodes, Demand(1)).name == "a0"
    assert LeastTokens().pick(nodes, Demand(1)).name == "a1"


def test_a_policy_needs_only_its_costs():
    class FastestGroup(Policy):
        def costs(self, ranks, demand):
            return [summary_of(rank).heaviest + 0.1 * rank.tokens for rank in ranks]

    nodes = [node("a", [], [9000]), node("b", [500], [400])]
    assert send(FastestGroup(), nodes, 1).rank.name == "b1"


def test_barrier_gathers_long_contexts_and_keeps_a_fast_group():
    nodes = [node("slow", [50_000], [900] * 3), node("fast", [500] * 5, [500] * 5)]
    assert Barrier().pick(nodes, Demand(40_000)).name == "slow1"
    assert Barrier().pick(nodes, Demand(300)).name == "fast0"


def test_of_equal_costs_barrier_takes_the_lighter_rank():
    nodes = [node("a", [300], [10]), node("b", [240], [30])]
    nodes[0].ranks[1].take_turn(1)
    assert Barrier().pick(nodes, Demand(1)).name == "a1"


def test_barrier_knows_that_a_group_spans_nodes():
    heavy, its_peer, other = node("heavy", [50_000]), node("peer", []), node("other", [2000])
    assert Barrier().pick([heavy, its_peer, other], Demand(300)).name == "peer0"
    its_peer.join(heavy.group)
    assert Barrier().pick([heavy, its_peer, other], Demand(300)).name == "other0"


@every_policy
def test_a_nearly_full_rank_is_the_last_resort(name):
    policy, nodes = (
        new_policy(name, Timings(), PrefixIndex()),
        [node("a", [], [5000]), node("b", [])],
    )
    for rank, ceiling in zip((*nodes[0].ranks, *nodes[1].ranks), (0, 5300, 0), strict=True):
        rank.set_ceiling(ceiling)
    assert [send(policy, nodes, 100).rank.name for _ in range(3)] == ["a1"] * 3
    assert send(policy, nodes, 100).rank.name != "a1"


def test_a_report_erases_nothing_of_our_own():
    [rank] = node("a", [700]).ranks
    rank.set_load_of_strangers(3, 50)
    assert (rank.requests, rank.tokens) == (4, 750)
    rank.set_load_of_strangers(0, 0)
    assert (rank.requests, rank.tokens) == (1, 700)


@every_policy
@given(st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 30), st.booleans()), max_size=40))
def test_slots_hold_and_the_load_returns_to_zero(name, events):
    policy, nodes = (
        new_policy(name, Timings(), PrefixIndex()),
        [node("a", [], [], [], slots=2), node("b", [], slots=2)],
    )
    ranks, reservations = [rank for one in nodes for rank in one.ranks], []
    for tokens, which, ends in events:
        if with_room(nodes):
            reservations.append(send(policy, nodes, tokens))
        reservations[which % len(reservations)].grow(7)
        if ends:
            reservations[which % len(reservations)].release()
        assert max(rank.requests for rank in ranks) <= 2
        assert nodes[0].group.totals[0] == max(rank.tokens for rank in nodes[0].ranks)
    for reservation in reservations:
        reservation.release()
    assert {(rank.requests, rank.tokens) for rank in ranks} == {(0, 0)}


def test_prefix_follows_conversations_although_all_share_a_system_prompt():
    policy, nodes, places = Prefix(PrefixIndex()), [node(name, []) for name in "abcd"], {}
    moves = 0
    for turns in range(1, 4):
        for user in range(400):
            reservation = send(policy, nodes, text("system", *[f"user {user}"] * turns))
            moves += places.get(user, reservation.rank.name) != reservation.rank.name
            places[user] = reservation.rank.name
            reservation.release()
    assert moves < 80
    assert min(Counter(places.values())[f"{name}0"] for name in "abcd") > 50


def test_prefix_does_not_queue_behind_much_more_than_it_saves():
    policy, nodes = Prefix(PrefixIndex()), [node("a", []), node("b", [])]
    send(policy, nodes, text("x")).release()
    Reservation(nodes[0].ranks[0], 5_000)
    assert policy.pick(nodes, text("x")).name == "a0"
    Reservation(nodes[0].ranks[0], 50_000)
    assert policy.pick(nodes, text("x")).name == "b0"


def test_one_hot_prefix_is_spread():
    policy, nodes = Prefix(PrefixIndex()), [node(name, []) for name in "abcd"]
    for _ in range(40):
        send(policy, nodes, text(*["hot"] * 20))
    counts = [one.ranks[0].requests for one in nodes]
    assert max(counts) <= 2 * min(counts) + 5


def test_a_burst_of_questions_about_a_long_document_is_computed_once():
    policy, nodes = Prefix(PrefixIndex()), [node(name, []) for name in "abcd"]
    places = {send(policy, nodes, text(*["long"] * 60, str(n))).rank.name for n in range(16)}
    assert len(places) == 1


def test_a_new_prefiller_gets_only_its_share():
    policy, nodes = Prefix(PrefixIndex()), [node(name, []) for name in "abc"]
    for _ in range(90):
        send(policy, nodes, 10_000).release()
    nodes.append(node("new", []))
    places = Counter(send(policy, nodes, 500).rank.name for _ in range(64))
    assert 12 <= places["new0"] <= 20


def test_an_evicted_prompt_goes_back_to_its_rank_unless_that_is_busy():
    policy, nodes = Prefix(PrefixIndex()), [node(name, []) for name in "ab"]
    nodes[0].ranks[0].note_kv(0, None)
    send(policy, nodes, text("x")).release()
    assert policy.pick(nodes, text("x")).name == "a0"
    Reservation(nodes[0].ranks[0], 2000)
    assert policy.pick(nodes, text("x")).name == "b0"


def first_choices(prompts_by_worker, ranks):
    """Each worker places its prompts on three nodes, and hears nothing of the others."""
    for worker, prompts in enumerate(prompts_by_worker):
        policy, nodes = Barrier(), [node(name, *[[]] * ranks) for name in "abc"]
        stagger(nodes, worker, len(prompts_by_worker))
        yield {tokens: send(policy, nodes, tokens).rank.name for tokens in prompts}


def test_workers_that_begin_at_once_agree_on_groups_and_differ_in_ranks():
    short, medium, long = 10_000, 60_000, 400_000
    one, other = first_choices([(short, medium, long), (long, short, medium)], ranks=2)
    for tokens, group in zip((short, medium, long), "abc", strict=True):
        assert {one[tokens], other[tokens]} == {f"{group}0", f"{group}1"}


def test_more_workers_than_a_group_has_ranks_begin_in_different_groups():
    choices = first_choices([(400_000,)] * 3, ranks=1)
    assert {one[400_000] for one in choices} == {"a0", "b0", "c0"}
