"""The rules against a model of ranks behind a barrier, with messages in any order."""

import math
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dp_proxy.step_sync.counts import STALL
from tests.unit.dp_proxy.world import STUCK_AFTER, Setup, World

UNTIDY = {
    "copies": st.sampled_from([1, 3]),
    "numbers_steps": st.booleans(),
    "spare_step": st.sampled_from(["", "before", "after"]),
}
# With these timings a message can take several steps, so messages arrive in any order.
ANY_ORDER = {
    "step_time": st.sampled_from([0.001, 0.02]),
    "longest_delay": st.sampled_from([0.001, 0.008]),
}
TOKEN_MODE = {"filler_tokens": st.just(0)}
SEEDS = st.integers(0, 2**32).map(random.Random)
RANK = st.integers(0, 11)
LIMITS = st.sampled_from([None, math.inf])
REQUESTS = st.lists(
    st.tuples(RANK, st.integers(1, 40), LIMITS, st.floats(0, 0.5), st.sampled_from([0, 0, 0.3, 3])),
    min_size=1,
    max_size=5,
)
MISHAPS = st.lists(st.booleans(), max_size=8)
LOSSES = st.sets(st.integers(0, 80), max_size=5).map(lambda at: [n in at for n in range(81)])


def setups(**choices):
    usual = {
        "nodes": st.integers(1, 3),
        "ranks_each": st.integers(2, 4),
        "filler_tokens": st.sampled_from([0, 16]),
        "step_time": st.sampled_from([0.02, 0.1]),
    }
    return st.builds(Setup, **usual | choices)


def warmed_up(setup, seed):
    """Return a quiet world whose proxies already know that their ranks announce steps."""
    world = World(setup, seed)
    finish(world, [(0, 2)])
    world.run_for(3)
    world.steps_before, world.idles = world.steps, []
    return world


def finish(world, requests):
    done = len(world.took) + len(requests)
    for request in requests:
        world.request(*request)
    world.run_until(lambda: len(world.took) == done)
    return world.took[-1]


def goes_quiet(world, within):
    world.run_for(within)
    steps = world.steps
    world.run_for(3 * STALL)
    return world.is_at_rest() and world.steps == steps


def runs_at_full_pace(world, rank):
    steps = 30 + bool(world.setup.spare_step)
    return finish(world, [(rank, 30)]) < (steps + 1.5) * world.setup.step_time


@given(setups(**ANY_ORDER, copies=UNTIDY["copies"]), REQUESTS, MISHAPS, SEEDS)
def test_in_any_order_the_group_finishes_and_goes_quiet(setup, requests, failures, seed):
    world = World(setup, seed, failures)
    finish(world, requests)
    assert goes_quiet(world, within=5)


@given(
    setups(longest_delay=ANY_ORDER["longest_delay"], **TOKEN_MODE),
    RANK,
    st.integers(1, 8),
    MISHAPS,
    SEEDS,
)
def test_a_lone_request_costs_one_idle_per_missing_step(setup, rank, tokens, failures, seed):
    world = warmed_up(setup, seed)
    world.failures = failures[:2]
    finish(world, [(rank, tokens)])
    assert goes_quiet(world, within=0.5)
    assert world.steps - world.steps_before == tokens
    assert len(world.idles) - world.failed == (len(world.engines) - 1) * tokens


@given(setups(), RANK, st.integers(1, 40), SEEDS)
def test_a_request_that_ends_early_costs_one_step_more(setup, rank, tokens, seed):
    world = warmed_up(setup, seed)
    finish(world, [(rank, tokens, math.inf)])
    assert goes_quiet(world, within=0.5)
    # A filler's last announcement can cross with the idle request that replaces it.
    assert 1 <= world.steps - world.steps_before - tokens <= 1 + bool(setup.filler_tokens)


@given(setups(**UNTIDY), RANK, SEEDS)
def test_no_step_of_a_lone_request_waits_for_the_proxy(setup, rank, seed):
    world = warmed_up(setup, seed)
    steps = 60 + (setup.spare_step == "after")
    assert finish(world, [(rank, 60)]) < steps * setup.step_time + 0.01


@given(setups(**UNTIDY), REQUESTS, RANK, SEEDS)
def test_spare_steps_die_down_and_the_next_request_is_not_slowed(setup, requests, rank, seed):
    world = World(setup, seed)
    finish(world, requests)
    assert goes_quiet(world, within=2)
    assert runs_at_full_pace(world, rank)


@given(setups(**ANY_ORDER, **UNTIDY | {"copies": st.just(1)}), REQUESTS, RANK, SEEDS)
def test_spare_steps_that_cannot_be_levelled_trickle(setup, requests, rank, seed):
    world = World(setup, seed)
    finish(world, requests)
    world.run_for(2)
    world.idles = []
    world.run_for(5)
    assert max(Counter(idle.rank for _, idle in world.idles).values(), default=0) <= 5
    assert finish(world, [(rank, 5)]) < 0.3


@given(setups(**UNTIDY), REQUESTS, MISHAPS, LOSSES, RANK, SEEDS)
def test_the_counts_recover_from_lost_announcements(setup, requests, failures, losses, rank, seed):
    world = World(setup, seed, failures, losses)
    finish(world, requests)
    world.losses, world.failures = [], []
    assert goes_quiet(world, within=12)
    assert runs_at_full_pace(world, rank)


@given(setups(), st.integers(0, 20), SEEDS)
def test_a_lost_announcement_costs_seconds_once_and_not_at_every_step(setup, position, seed):
    world = World(setup, seed, losses=[True] + [False] * position)
    assert finish(world, [(0, 60)]) < 61 * setup.step_time + 2.5 * STALL


@given(setups(**UNTIDY), REQUESTS, st.floats(0, 1), RANK, RANK, SEEDS)
def test_the_counts_recover_from_a_proxys_restart(setup, requests, after, node, rank, seed):
    world = warmed_up(setup, seed)
    for request in requests:
        world.request(*request)
    world.run_for(after)
    world.restart_proxy(node % setup.nodes)
    world.run_for(0.5)
    world.run_until(lambda: not world.has_requests())
    assert goes_quiet(world, within=12)
    assert runs_at_full_pace(world, rank)


@given(setups(**UNTIDY), SEEDS)
def test_a_rank_that_waits_for_kv_hardly_slows_the_others(setup, seed):
    world = warmed_up(setup, seed)
    world.request(-1, 1, kv_wait=50)
    assert finish(world, [(0, 100)]) < 1.1 * 101 * setup.step_time + 0.06


@given(setups(**UNTIDY), RANK, RANK, st.floats(0, 1), SEEDS)
def test_a_stuck_group_names_the_missing_rank_and_recovers(setup, busy, stuck, after, seed):
    world = warmed_up(setup, seed)
    engine = world.engines[stuck % len(world.engines)]
    world.request(busy, 60)
    world.run_for(after)
    engine.is_stuck = True

    def verdicts():
        found = (node.sync.counts.stuck_without(world.now) for node in world.nodes)
        return {tuple(missing) for missing in found if missing is not None}

    world.run_for(STUCK_AFTER - 1)
    assert verdicts() == set()
    world.run_for(2)
    assert verdicts() == {(str(engine.name),)}
    engine.is_stuck = False
    world.begin_step(engine)
    world.run_until(lambda: not world.has_requests())
    assert goes_quiet(world, within=12)
    assert verdicts() == set()


@settings(max_examples=20)
@given(setups(step_time=st.sampled_from([2, 5.5, 12])), RANK, SEEDS)
def test_very_slow_steps_do_not_keep_a_group_recounting(setup, rank, seed):
    world = World(setup, seed)
    finish(world, [(rank, 2)])
    world.run_for(8 * setup.step_time)
    assert world.is_at_rest()
