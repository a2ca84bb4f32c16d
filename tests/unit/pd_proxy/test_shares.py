"""Tenants' shares, on a model of some slots whose replies take time."""

import random
from collections import Counter
from dataclasses import dataclass

import pytest

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.order import Entry, Order
from pd_proxy.scheduling.matching import Constraints
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.simple import LeastTokens

STEP, TOKENS_A_STEP = 0.1, 5


@dataclass(eq=False, kw_only=True)
class Request(Entry):
    length: int  # of each sequence, or where its client gives up
    cached: int = 0
    tokens: int = 0


class Slots:
    def __init__(self, count):
        self.count, self.order, self.now = count, Order(60), 0
        self.running, self.turns, self.work = [], [], Counter()

    def send(self, tenant, prompt=10, length=20, n=1, cached=0, **of_claim):
        claim, demand = Claim(tenant, since=self.now, **of_claim), Demand(prompt, sequences=n)
        self.order.shares.bring_up_to(self.now)
        self.order.add(Request(Constraints("m"), demand, claim, length=length, cached=cached))
        self._admit()

    def flood(self, *tenants, **keys):
        for tenant in tenants:
            for _ in range(200):
                self.send(tenant, **keys)

    def step(self):
        self.now += STEP
        for one in list(self.running):
            one.tokens += TOKENS_A_STEP * one.demand.sequences
            if one.tokens >= one.length * one.demand.sequences:
                self.running.remove(one)
                one.claim.settle(uncached := one.demand.tokens - one.cached, one.tokens)
                self.work[one.claim.tenant] += uncached + 2 * one.tokens
        if self.order.size:
            self.order.shares.bring_up_to(self.now)
        self._admit()

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.step()

    def next_turns(self, count=100):
        self.turns.clear()
        while len(self.turns) < count:
            self.step()
        return Counter(self.turns[:count])

    def _admit(self):
        while self.order.size and sum(one.demand.sequences for one in self.running) < self.count:
            one = self.order.take(self.order.turns(self.now)[0], LeastTokens(), (), self.now)
            one.claim.follow(one)
            self.running.append(one)
            self.turns.append(one.claim.tenant)


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("seconds", [39.7, 40.1, 45], ids=["nearly done", "just done", "long done"])
def test_long_requests_that_no_one_waited_for_leave_no_debt(slots, seconds):
    cluster = Slots(slots)
    for _ in range(4):
        cluster.send("a", prompt=100_000, length=500 * slots)
    cluster.run(seconds)
    cluster.flood("b", "a")
    assert cluster.next_turns()["a"] == pytest.approx(50, abs=8)


def test_a_debt_to_a_tenant_that_has_left_is_not_owed_to_the_next():
    cluster = Slots(1)
    cluster.send("a", length=2000)
    cluster.send("c")
    cluster.run(45)
    cluster.flood("b", "a")
    assert cluster.next_turns()["a"] == pytest.approx(50, abs=8)


def test_a_long_reply_counts_while_it_runs():
    cluster = Slots(4)
    for _ in range(2):
        cluster.send("a", length=10**6)
    cluster.flood("b", prompt=0)
    cluster.flood("b", prompt=0)
    cluster.run(10)
    cluster.flood("a")
    # Its two replies take half of the slots, which is its share.
    assert cluster.next_turns()["a"] < 5


def test_each_sequence_is_charged_from_the_admission():
    cluster = Slots(1)
    cluster.flood("a", n=16)
    cluster.flood("b")
    cluster.count = 16 + 64
    assert cluster.next_turns(34)["a"] <= 2


def test_a_split_request_is_charged_for_all_its_parts_at_once():
    order = Order(60)
    whole, split = Claim("a", since=0), Claim("b", since=0)
    split.note_split(16)
    order.add(Entry(Constraints("m"), Demand(), Claim("c", since=0)))
    order.note_admission(whole, Demand(10, sequences=16), 0)
    for _ in range(2):
        order.note_admission(split, Demand(10), 0)
        assert order.shares.of(split).served == order.shares.of(whole).served > 16 * 256


@pytest.mark.parametrize(("before", "after", "turns"), [(1, 3, 75), (0.001, 1, 50), (1000, 1, 50)])
def test_new_weights_hold_for_the_requests_that_wait(before, after, turns):
    cluster = Slots(4)
    cluster.flood("a", weight=before)
    cluster.flood("b")
    cluster.next_turns(20)
    cluster.order.shares.set_weights({"a": after, "b": 1})
    assert cluster.next_turns()["a"] == pytest.approx(turns, abs=8)


MIXES = {
    "a": [{"n": 16, "length": 200}, {"length": 1000}, {"length": 15}],
    "b": [{"prompt": 100_000, "cached": 98_000}, {"prompt": 3000, "length": 50}, {"n": 4}],
}


@pytest.mark.parametrize("seed", range(3))
def test_very_different_mixes_get_the_same_work_in_a_minute(seed):
    cluster, draw = Slots(64), random.Random(seed)
    for _ in range(600):
        waiting = Counter(one.claim.tenant for one in cluster.order)
        for tenant, mix in MIXES.items():
            for _ in range(10 - waiting[tenant]):
                cluster.send(tenant, **draw.choice(mix))
        cluster.step()
    for one in cluster.running:
        cluster.work[one.claim.tenant] += one.demand.tokens - one.cached + 2 * one.tokens
    assert cluster.work["a"] / cluster.work["b"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("slots", [1, 8])
def test_an_overdue_backlog_of_long_replies_does_not_pass_a_chat(slots):
    cluster = Slots(slots)
    cluster.flood("batch", length=1000, priority=Priority.LOW)
    for _ in range(3):
        cluster.run(21)
        cluster.send("chat", priority=Priority.HIGH)
        assert cluster.next_turns(1) == {"chat": 1}


def test_overdue_turns_leave_a_higher_priority_most_of_the_slots():
    cluster = Slots(16)
    cluster.flood("batch", length=1500, priority=Priority.LOW)
    for _ in range(1200):
        for _ in range(20 - sum(one.claim.tenant == "chat" for one in cluster.order)):
            cluster.send("chat", priority=Priority.HIGH)
        cluster.step()
        if cluster.now > 31:
            assert sum(one.claim.tenant == "batch" for one in cluster.running) <= 16 / 4 + 1
    assert cluster.turns.count("batch") > 16 + 8


def test_a_tenants_own_timeout_says_when_it_is_overdue():
    cluster = Slots(1)
    cluster.flood("chat", priority=Priority.HIGH)
    cluster.send("usual", priority=Priority.LOW)
    cluster.send("hasty", priority=Priority.LOW, timeout=8)
    cluster.run(1.9)
    assert set(cluster.turns) == {"chat"}
    cluster.run(10)
    assert set(cluster.turns) == {"chat", "hasty"}
