"""The rules against a model of ranks behind a barrier, with messages in any order."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from dp_proxy.step_sync.rules import BUSY_GRACE, STALL, StepSync

GRACE = 0.0005


class World:
    """Everything that can happen next is a move, and the test chooses among them."""

    def __init__(self, size, requests, failures, losses=()):
        self.losses_left = list(losses)
        self.ranks = range(size)
        self.sync = StepSync(size, GRACE)
        self.sync.set_ranks(self.ranks)
        self.now = 0.0
        self.to_arrive = [(rank % size, tokens) for rank, tokens in requests]
        self.failures_left = failures
        self.work = {rank: [] for rank in self.ranks}  # tokens still to make, per request
        self.idles = {rank: [] for rank in self.ranks}  # received, waiting for a step
        self.in_barrier = {}  # rank: (how many requests, and which idles, its step runs)
        self.in_transit = []  # functions that deliver a message
        self.held, self.sent, self.failed = Counter(), Counter(), Counter()
        self.steps = 0
        self.slowest_message = STALL / 2

    def moves(self):
        moves = [lambda i=i: self.in_transit.pop(i)() for i in range(len(self.in_transit))]
        moves += [
            lambda rank=rank: self.begin_step(rank)
            for rank in self.ranks
            if rank not in self.in_barrier and (self.work[rank] or self.idles[rank])
        ]
        if len(self.in_barrier) == len(self.ranks):
            moves.append(self.finish_step)
        if self.to_arrive:
            moves.append(self.arrive)
        # A stall lasts far longer than any message takes.
        due = self.sync.next_due()
        if due is not None and (not moves or due - self.now < self.slowest_message):
            moves.append(self.let_time_pass)
        return moves

    def arrive(self):
        rank, tokens = self.to_arrive.pop()
        self.count_held(rank, +1)
        # Until this is delivered, the rank holds a request and does not step, as if waiting for KV.
        self.in_transit.append(lambda: self.work[rank].append(tokens))

    def count_held(self, rank, change):
        self.held[rank] += change
        self.sync.set_busy(rank, self.held[rank] > 0, self.now)

    def begin_step(self, rank):
        self.in_barrier[rank] = len(self.work[rank]), self.idles[rank]
        self.idles[rank] = []
        # The first announcement must arrive, or this could be a stock engine.
        if not (self.steps and self.losses_left and self.losses_left.pop()):
            self.in_transit.append(lambda: self.sync.announced(rank, self.now))

    def finish_step(self):
        self.steps += 1
        for rank, (batch, idles) in self.in_barrier.items():
            work = self.work[rank]
            self.work[rank] = [left - 1 for left in work[:batch] if left > 1] + work[batch:]
            for _ in range(work[:batch].count(1)):
                self.in_transit.append(lambda rank=rank: self.count_held(rank, -1))
            self.in_transit += [
                lambda idle=idle: self.sync.idle_answered(idle, self.now) for idle in idles
            ]
        self.in_barrier = {}

    def let_time_pass(self):
        self.now = max(self.now, self.sync.next_due())
        for idle in self.sync.take_due(self.now):
            self.sent[idle] += 1
            self.in_transit.append(lambda idle=idle: self.deliver(idle))

    def deliver(self, idle):
        if self.failures_left and self.failures_left.pop():
            self.failed[idle] += 1
            self.in_transit.append(lambda: self.sync.idle_failed(idle, self.now))
        else:
            self.idles[idle.rank].append(idle)

    def play(self, choose):
        for _ in range(20_000):
            if not (moves := self.moves()):
                return
            choose(moves)()
        raise AssertionError("the group never went quiet")


SIZES = st.integers(2, 5)
REQUESTS = st.lists(st.tuples(st.integers(0, 4), st.integers(1, 5)), min_size=1, max_size=5)
FAILURES = st.lists(st.booleans(), max_size=8)
LOSSES = st.lists(st.booleans(), max_size=7)


@settings(max_examples=400)
@given(SIZES, REQUESTS, FAILURES, st.randoms(use_true_random=True))
def test_in_any_order_the_group_finishes_and_goes_quiet(size, requests, failures, random):
    world = World(size, requests, failures)
    world.play(random.choice)
    assert not world.in_barrier, "ranks wait for a peer that no one will wake"
    assert not any(world.work.values())
    # Idle requests alone never keep the group going.
    assert world.steps <= sum(tokens for _, tokens in requests)
    for idle, times in world.sent.items():
        assert times <= 1 + world.failed[idle]


@settings(max_examples=200)
@given(SIZES, st.integers(1, 8), FAILURES, st.randoms(use_true_random=True))
def test_a_lone_request_costs_one_idle_per_missing_step(size, tokens, failures, random):
    world = World(size, [(0, tokens)], failures)
    world.play(random.choice)
    assert world.steps == tokens
    assert world.sent.total() - world.failed.total() == (size - 1) * tokens


@settings(max_examples=300)
@given(SIZES, REQUESTS, FAILURES, LOSSES, st.randoms(use_true_random=True))
def test_lost_announcements_hang_no_request(size, requests, failures, losses, random):
    world = World(size, requests, failures, losses)
    world.play(random.choice)
    assert not any(world.work.values())
    # Nor the next one, wherever it lands.
    world.to_arrive, world.losses_left = [(random.randrange(size), 2)], []
    world.play(random.choice)
    assert not any(world.work.values())


@given(SIZES, st.integers(0, 20), st.randoms(use_true_random=True))
def test_a_lost_announcement_costs_seconds_once_and_not_at_every_step(size, position, random):
    world = World(size, [(0, 30)], failures=[], losses=[True] + [False] * position)
    world.slowest_message = BUSY_GRACE / 2
    world.play(random.choice)
    assert not any(world.work.values())
    assert world.now < 4 * STALL
