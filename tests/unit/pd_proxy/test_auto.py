"""The `auto` policy, and the times that it learns."""

import random

import pytest

from lockstep_cli.replay.front_doors import Role
from pd_proxy.scheduling.auto import Auto
from pd_proxy.scheduling.matching import Constraints
from pd_proxy.scheduling.placement import Placer
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Estimate, Timings
from proxy_core.scheduling.load import Reservation
from tests.unit.pd_proxy.test_policies import node, send, text

HISTORY = ["history"] * 100  # about 100,000 tokens


def turn(*more, prefiller=0.3, may=True):
    return text(*HISTORY, *more)._replace(prefiller_seconds=prefiller, may_prefill_locally=may)


def place(policy, nodes, demand, seconds=None):
    with send(policy, nodes, demand) as reservation:
        is_local = policy.prefills_locally(reservation.rank, demand)
        policy.observe(reservation.rank, demand, is_local).note_output(seconds)
    return reservation.rank.name, is_local


@pytest.fixture
def begun():
    """A conversation has had its first turn on a0."""
    policy, nodes = Auto(Timings(), PrefixIndex()), [node("a", [], []), node("b", [], [])]
    assert place(policy, nodes, turn(prefiller=2)) == ("a0", False)
    return policy, nodes


def test_a_turn_stays_on_its_rank_and_is_prefilled_there(begun):
    assert place(*begun, turn("new")) == ("a0", True)


def test_a_long_addition_is_handed_off_to_the_same_rank(begun):
    assert place(*begun, turn(*["new"] * 30, prefiller=0.7)) == ("a0", False)


def test_a_decoder_that_may_not_prefill_never_does(begun):
    assert place(*begun, turn("new", prefiller=1000, may=False)) == ("a0", False)


def test_a_local_prefill_does_not_stall_many_streams_unless_the_prefillers_are_behind(begun):
    policy, nodes = begun
    for load in nodes:
        for _ in range(60):
            Reservation(load.ranks[1], 2000)
    assert place(policy, nodes, turn("new")) == ("a0", False)
    assert place(policy, nodes, turn("new", "more", prefiller=5)) == ("a0", True)


def test_a_conversation_moves_rather_than_slow_a_whole_group(begun):
    policy, nodes = begun
    for rank in (*nodes[0].ranks, nodes[1].ranks[1]):
        for _ in range(4):
            Reservation(rank, 30_000)
    assert place(policy, nodes, turn("new")) == ("b0", False)


def test_a_cache_that_keeps_missing_is_no_longer_counted_on(begun):
    # Each local prefill takes as long as the whole prompt would.
    ways = [place(*begun, turn("new"), seconds=10)[1] for _ in range(2)]
    ways += [place(*begun, turn("new"))[1] for _ in range(8)]
    assert (ways[0], any(ways[2:])) == (True, False)


@pytest.mark.parametrize("factor", [0.02, 1, 200])
def test_an_estimate_finds_engines_far_from_its_guess_despite_hold_ups(factor):
    draw, estimate = random.Random(0), Estimate(0.03, 3e-5)
    for _ in range(1000):
        tokens = draw.lognormvariate(7, 1.5)
        hold_up = 50 if draw.random() < 0.05 else draw.uniform(0.9, 1.1)
        estimate.learn(factor * (0.01 + 5e-5 * tokens) * hold_up, 1, tokens)
    for tokens in (100, 50_000):
        assert estimate.seconds(1, tokens) == pytest.approx(factor * (0.01 + 5e-5 * tokens), 0.3)


def test_the_prefillers_time_counts_its_cache_and_its_queue():
    policy, timings, nodes = Prefix(PrefixIndex()), Timings(), [node("a", [], slots=2)]

    def seconds(waiting=0):
        role = Role(policy, nodes, waiting)
        placer = Placer(role, role, timings, PrefixIndex())
        return placer.prefiller_seconds(turn("new"), Constraints(""))

    cold = seconds()
    send(policy, nodes, turn()).release()
    warm = seconds()
    send(policy, nodes, 50_000)
    queued = seconds()
    send(policy, nodes, 1)
    assert warm < cold / 10 < queued < cold < seconds() < seconds(waiting=9)


def test_among_very_many_engines_all_are_used_and_a_conversation_is_found():
    policy, nodes = (
        Auto(Timings(), PrefixIndex()),
        [node(f"{number}-", []) for number in range(500)],
    )
    home, _ = place(policy, nodes, turn())
    assert {place(policy, nodes, turn("new"))[0] for _ in range(5)} == {home}
    assert len({send(policy, nodes, 100).rank.name for _ in range(500)}) >= 495
