"""The queue's order, as a state machine that is checked against a plain list."""

import itertools
import random

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.order import ADMISSIONS_BETWEEN_OVERDUE, MOST_PASSES, Entry, Order
from pd_proxy.scheduling.barrier import Barrier
from pd_proxy.scheduling.matching import Constraints
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.simple import LeastTokens
from tests.unit.pd_proxy.test_policies import node

PATIENCE = 10
WEIGHTS = {"a": 1, "b": 1, "c": 4}


def entry(tenant, priority=Priority.NORMAL, tokens=10, now=0, model="m", is_retry=False, weight=0):
    claim = Claim(tenant, priority, weight or WEIGHTS[tenant], since=now)
    return Entry(Constraints(model, is_retry=is_retry), Demand(tokens), claim)


def admit(order, now=0, policy=None, nodes=()):
    """Do as the queue does when every line has room."""
    turn = order.turns(now)[0]
    return order.take(turn, policy or LeastTokens(), nodes, now), turn.is_overdue


class Queue(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.order, self.waiting, self.running, self.now = Order(4 * PATIENCE), [], [], 0
        self.in_turn_since_overdue, self.overdue_at = ADMISSIONS_BETWEEN_OVERDUE, -PATIENCE
        self.last_turns = {}

    @rule(
        tenant=st.sampled_from(list(WEIGHTS)),
        priority=st.sampled_from(Priority),
        tokens=st.integers(0, 5000),
        model=st.sampled_from("mn"),
        is_retry=st.booleans(),
    )
    def arrive(self, tenant, priority, tokens, model, is_retry):
        new = entry(tenant, priority, tokens, self.now, model, is_retry)
        self.order.add(new)
        self.waiting.append(new)

    @precondition(lambda self: self.waiting)
    @rule(data=st.data())
    def leave(self, data):
        self._take_out(self.waiting[data.draw(st.integers(0, len(self.waiting) - 1))])

    @precondition(lambda self: self.running)
    @rule(prompt=st.integers(0, 5000), output=st.integers(0, 5000))
    def finish(self, prompt, output):
        self.running.pop(0).claim.settle(prompt, output)

    @rule(seconds=st.integers(1, 8))
    def wait(self, seconds):
        self.now += seconds

    @precondition(lambda self: self.waiting)
    @rule()
    def admit_one(self):
        served = {
            one: share.served for line in self.order.lines() for one, share in line.entries.items()
        }
        is_any_overdue = any(one.due <= self.now for one in self.waiting)
        may_jump = self.in_turn_since_overdue >= ADMISSIONS_BETWEEN_OVERDUE
        may_jump |= self.now >= self.overdue_at + PATIENCE
        may_jump &= len({(e.claim.tenant, e.claim.priority) for e in self.waiting}) > 1
        chosen, was_overdue = admit(self.order, self.now)

        is_one_priority = len({e.claim.priority for e in self.waiting}) == 1
        assert was_overdue <= (is_any_overdue and may_jump)
        assert was_overdue == (is_any_overdue and may_jump) or not is_one_priority
        higher = [e for e in self.waiting if e.claim.priority < chosen.claim.priority]
        assert all(self.now < e.claim.since + 2 * PATIENCE for e in higher)
        assert not higher or self.in_turn_since_overdue >= ADMISSIONS_BETWEEN_OVERDUE
        line = [
            e
            for e in self.waiting
            if (e.constraints, e.claim.priority) == (chosen.constraints, chosen.claim.priority)
        ]
        assert chosen is next(one for one in line if one.claim.tenant == chosen.claim.tenant)
        last_turn = self.last_turns.get((line[0].claim.tenant, chosen.claim.priority), -PATIENCE)
        if was_overdue and last_turn + PATIENCE <= self.now:
            assert chosen is line[0]
        else:
            assert served[chosen] == min(served[one] for one in line)
        self.last_turns[chosen.claim.tenant, chosen.claim.priority] = self.now
        if was_overdue:
            assert line[0].due <= self.now
            self.in_turn_since_overdue, self.overdue_at = 0, self.now
        else:
            standing = {
                e: (e.claim.priority, not e.constraints.is_retry, served[e]) for e in self.waiting
            }
            assert standing[chosen] == min(standing.values())
            self.in_turn_since_overdue += 1
        self.waiting.remove(chosen)
        self.running.append(chosen)

    @invariant()
    def has_just_those_that_wait(self):
        assert self.order.size == len(list(self.order)) == len(self.waiting)
        assert set(self.order) == set(self.waiting)

    def _take_out(self, one):
        self.order.remove(one)
        self.waiting.remove(one)


TestQueue = Queue.TestCase
TestQueue.settings = settings(max_examples=60, stateful_step_count=50)


def serve(order, sizes, admissions, rng):
    """Keep two requests of each tenant waiting, and return the work done for each."""
    work = dict.fromkeys(sizes, 0)
    for tenant in [*sizes] * 2:
        order.add(entry(tenant, tokens=sizes[tenant][0]))
    for _ in range(admissions):
        claim = admit(order)[0].claim
        prompt, cached, output = sizes[claim.tenant]
        made = rng.randint(1, 2 * output)
        claim.settle(prompt - cached, made)
        work[claim.tenant] += prompt - cached + 2 * made
        order.add(entry(claim.tenant, tokens=prompt))
    while order.size:
        admit(order)[0].claim.settle(0, 0)
    return work


@pytest.mark.parametrize("seed", range(3))
def test_work_follows_the_weights_whatever_the_requests_are_like(seed):
    sizes = {"a": (100_000, 99_000, 50), "b": (20, 0, 900), "c": (3000, 0, 10)}
    work = serve(Order(4 * PATIENCE), sizes, 1500, random.Random(seed))
    assert [work[name] / work["a"] for name in "bc"] == pytest.approx([1, 4], rel=0.05)


def test_a_tenant_that_was_idle_has_no_hoard_and_a_busy_one_no_debt():
    order, rng = Order(4 * PATIENCE), random.Random(0)
    serve(order, {"a": (100, 0, 100)}, 2000, rng)
    work = serve(order, dict.fromkeys("ab", (100, 0, 100)), 200, rng)
    assert work["b"] / work["a"] == pytest.approx(1, rel=0.1)


def test_what_a_tenant_gets_back_for_cached_prompts_is_no_hoard():
    order = Order(4 * PATIENCE)
    for _ in range(9):
        order.add(entry("a", tokens=100_000))
    running = [admit(order)[0] for _ in range(8)]
    order.add(entry("b"))
    for one in running:
        one.claim.settle(100, 100)
    work = serve(order, dict.fromkeys("ab", (100, 0, 100)), 200, random.Random(0))
    assert work["b"] / work["a"] == pytest.approx(1, rel=0.15)


def test_a_tenant_in_debt_still_gets_a_turn_once_it_is_overdue():
    order = Order(4 * PATIENCE)
    order.add(entry("b"))
    order.add(starving := entry("b"))
    for _ in range(9):
        order.add(entry("a", now=1))
    admit(order)[0].claim.settle(10**6, 0)
    assert starving not in [admit(order, now=PATIENCE - 1)[0] for _ in range(4)]
    assert admit(order, now=PATIENCE) == (starving, True)


def test_each_overdue_priority_gets_turns_and_the_highest_keeps_most():
    order = Order(4 * PATIENCE)
    for priority, _ in itertools.product(Priority, range(100)):
        order.add(entry("a", priority))
    turns = [admit(order, now=PATIENCE)[0].claim.priority for _ in range(80)]
    assert [turns.count(priority) for priority in Priority] == pytest.approx([60, 10, 10], abs=1)


NODES = [node("a", [10_000] * 2, [11_000], slots=2)]


def order_of(*entries):
    order = Order(4 * PATIENCE)
    for one in entries:
        order.add(one)
    return order


@pytest.mark.parametrize(("policy", "first"), [(Barrier(), 8000), (LeastTokens(), 90_000)])
def test_the_policy_chooses_among_the_requests_of_the_tenant_whose_turn_it_is(policy, first):
    ours = [entry("a", tokens=tokens) for tokens in (90_000, 100, 8000, 3000)]
    order = order_of(*ours, best := entry("b", tokens=8900))
    assert admit(order, 0, policy, NODES)[0].demand.tokens == first
    assert admit(order, 0, policy, NODES)[0] is best


def test_a_request_is_passed_over_only_so_often():
    unwanted = entry("a", tokens=90_000)
    order = order_of(unwanted, *(entry("a", tokens=8000) for _ in range(40)))
    turns = [admit(order, 0, Barrier(), NODES)[0] for _ in range(MOST_PASSES + 1)]
    assert turns.index(unwanted) == MOST_PASSES


def test_an_overdue_request_is_not_passed_over():
    due, *wanted = (entry("a", tokens=tokens) for tokens in (90_000, 8000, 8000))
    order = order_of(due, *wanted)
    turns = [admit(order, now, Barrier(), NODES)[0] for now in (PATIENCE - 1, PATIENCE)]
    assert turns == [wanted[0], due]


def test_a_lone_tenants_retry_goes_before_its_overdue_request():
    order = order_of(entry("a"), retry := entry("a", now=PATIENCE, is_retry=True))
    assert admit(order, PATIENCE)[0] is retry


def test_requests_that_no_one_meters_leave_no_debt():
    order = order_of()
    for _ in range(100):
        order.note_admission(claim := entry("a").claim, Demand(100_000), 0)
        claim.settle()
    work = serve(order, dict.fromkeys("ab", (100, 0, 100)), 200, random.Random(0))
    assert work["b"] / work["a"] == pytest.approx(1, rel=0.1)
