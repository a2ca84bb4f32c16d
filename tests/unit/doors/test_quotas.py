"""Limits divided among workers, under delay, loss, repeats and restarts."""

import random
from collections import Counter

import pytest
from msgspec import msgpack

from pd_proxy.doors.division import Stake, divide, places_of
from pd_proxy.doors.messages import Worker
from pd_proxy.doors.quotas import Quotas
from pd_proxy.doors.touch import LOST_AFTER, Touch
from tests.support.doors import Network, Node

HURRIED = 0.002  # the step of a network in which every worker speaks at once


class Holder:
    """One worker's quotas, and the slots that its requests have taken."""

    def __init__(self, view, limits, has_siblings):
        self.part, self.quotas, self.slots = Quotas(view, lambda: None, has_siblings), {}, []
        view.add(self.part)
        self.configure(limits)

    def configure(self, limits):
        for name, limit in limits.items():
            self.quotas[name] = self.part.of(name)
            self.quotas[name].set_limit(limit)

    def used(self, name):
        return sum(slot.count for its, slot in self.slots if its == name and slot.is_granted)

    def release(self, slot):
        self.slots = [pair for pair in self.slots if pair[1] is not slot]
        slot.release()

    def release_all(self):
        for _, slot in self.slots:
            self.release(slot)


class Service(Network):
    """Doors of so many `siblings` each, which hear each other even while they are cut off."""

    def __init__(self, doors, limits, siblings=1, **faults):
        super().__init__(lambda view: Holder(view, limits, siblings > 1), **faults)
        self.limits, self._has_siblings = limits, siblings > 1
        for _ in range(doors):
            first = self.start()
            for _ in range(siblings - 1):
                self.start_beside(first)
        self.run(1)

    def start_beside(self, sibling):
        self.nodes.append(
            node := Node(Worker(f"{sibling.view.me.door_id}{len(self.nodes):08}", ""))
        )
        node.state = self._set_up(node.view)
        self.reconnect(node)

    def _say(self, node, end=None):
        if node.is_connected or not self._has_siblings:
            super()._say(node, end)
        elif snapshot := node.view.say(node.number + 1, self.now):
            node.number += 1
            for one in self.nodes:
                if one.view.me.door_id == node.view.me.door_id:
                    one.inbox.append((self._arrival(), node.number, snapshot))

    def take(self, node, name="x", count=1):
        slot = node.state.quotas[name].take(count, self.now)
        node.state.slots.append((name, slot))
        return slot

    def gets(self, node, how_many, name="x", within=0.03):
        """Return how many of these requests have been granted after a few round trips."""
        slots = [self.take(node, name) for _ in range(how_many)]
        self.run(within, step=HURRIED if within < 1 else 0.05)
        return sum(slot.is_granted for slot in slots)

    def used(self, name="x"):
        return sum(node.state.used(name) for node in self.nodes)

    def usable(self, name="x"):
        return [node.state.quotas[name].usable for node in self.nodes]

    def traffic(self, busy=0.4):
        """Start and end some requests, as each worker's clients would."""
        for node in self.nodes:
            if node.is_frozen:
                continue
            if self.random.random() < busy:
                self.take(node, self.random.choice(list(self.limits)))
            for _, slot in node.state.slots:
                if not slot.is_waiting and self.random.random() < 0.15:
                    node.state.release(slot)

    def check(self):
        for name, limit in self.limits.items():
            assert self.used(name) <= limit
            quotas = [node.state.quotas[name] for node in self.nodes]
            assert sum(max(one.usable, one.used) for one in quotas) <= limit

    def run_checked(self, seconds, step=0.02):
        self.run(seconds, lambda: (self.traffic(), self.check()), step)


@pytest.mark.parametrize("seed", range(6))
def test_no_limit_is_ever_exceeded_and_each_can_be_used_whole_afterwards(seed):
    limits = {"x": 1, "y": 2, "z": 7}
    delay = (0.002, 0.06, 0.25)[seed % 3]
    service = Service(4, limits, seed=seed, delay=delay, loss=0.1, repeats=0.2)
    for _ in range(8):
        service.run_checked(service.random.uniform(0.1, 1))
        node = service.random.choice(service.nodes)
        match service.random.randrange(4):
            case 0:
                service.kill(node)
                service.start()
            case 1:
                node.state.release_all()
                service.stop(node)
                service.start()
            case 2:
                node.is_frozen = True
                service.run_checked(1.2)
                node.is_frozen = False
    for node in service.nodes:
        node.state.release_all()
    service.delay = service.loss = 0
    service.run(LOST_AFTER + 2)
    for name, limit in limits.items():
        assert service.gets(service.nodes[0], limit + 1, name) == limit


@pytest.mark.parametrize("seed", range(6))
def test_limits_are_kept_while_the_store_is_down_for_all(seed):
    service = Service(3, {"x": 2, "y": 9}, siblings=1 + seed % 2, seed=seed, delay=0.01)
    for _ in range(2):
        service.run_checked(service.random.uniform(0.5, 1.5))
        for node in service.nodes:
            service.cut_off(node)
        service.run_checked(2)
        for node in service.nodes:
            node.state.release_all()
        # A slot that was on its way from one door to another is lost until the store is back.
        assert 6 <= sum(service.gets(node, 9, "y", within=1) for node in service.nodes) <= 9
        for node in service.nodes:
            service.reconnect(node)


@pytest.mark.parametrize(("workers", "limit"), [(2, 1), (8, 1), (8, 2), (3, 4), (5, 64)])
def test_each_worker_in_turn_can_use_the_whole_limit_and_no_more(workers, limit):
    service = Service(workers, {"x": limit})
    for node in service.nodes:
        assert service.gets(node, limit) == limit
        extra = service.take(service.nodes[0])
        service.run(0.2)
        assert not extra.is_waiting
        assert not extra.is_granted
        node.state.release_all()


def test_a_slot_that_was_released_a_moment_ago_is_not_refused():
    service = Service(2, {"x": 1})
    for node in service.nodes * 3:
        assert service.gets(node, 1) == 1
        node.state.release_all()


def test_of_workers_that_all_ask_at_once_each_gets_its_turn():
    service, served = Service(4, {"x": 1}), Counter()

    def ask_again():
        for node in service.nodes:
            for _, slot in node.state.slots:
                served[node] += slot.is_granted
                if not slot.is_waiting:
                    node.state.release(slot)
            if not node.state.slots:
                service.take(node)

    service.run(1, ask_again, HURRIED)
    assert min(served.values()) >= max(served.values()) - 2 >= 5


def test_idle_slots_follow_demand_so_that_requests_need_not_wait():
    service = Service(4, {"x": 16})
    busy = service.nodes[0]
    assert service.gets(busy, 10) == 10
    busy.state.release_all()
    service.run(1)
    assert service.usable() == [13, 1, 1, 1]
    assert all(service.take(busy).is_granted for _ in range(13))
    busy.state.release_all()
    service.run(6)
    assert service.usable() == [4, 4, 4, 4]


def test_one_free_slot_admits_several_sequences_but_only_once():
    service = Service(2, {"x": 4})
    first, second = (service.take(node, count=8) for node in service.nodes)
    service.run(0.3, step=HURRIED)
    assert first.is_granted != second.is_granted


def test_thousands_of_idle_limits_are_spread_and_take_no_room_in_a_snapshot():
    service = Service(4, {f"rank {number}": 1 for number in range(2000)})
    assert all(sum(service.usable(name)) == 1 for name in service.limits)
    for node in service.nodes:
        assert 400 < sum(quota.usable for quota in node.state.quotas.values()) < 600
    service.start()
    for _ in range(10):
        service.run(0.05)
        assert all(len(msgpack.encode(kept[1])) < 200 for kept in service.kept.values())
    assert all(sum(service.usable(name)) == 1 for name in service.limits)


def test_a_request_waits_for_a_dead_workers_idle_slots_which_count_as_taken_meanwhile():
    service = Service(2, {"x": 4})
    alive, dead = service.nodes
    service.kill(dead)
    assert service.gets(alive, 3, within=1) == 2
    assert alive.state.quotas["x"].taken >= 4
    service.run(LOST_AFTER)
    assert service.used() == 3


def test_a_worker_that_wakes_does_not_use_the_quota_that_it_had():
    service = Service(2, {"x": 4})
    sleeper, other = service.nodes
    reserved = service.take(sleeper)
    service.run(LOST_AFTER)
    assert not reserved.may_be_lost(service.now)
    sleeper.is_frozen = True
    service.run(LOST_AFTER + 1)
    assert service.gets(other, 4) == 4
    sleeper.is_frozen = False
    assert reserved.may_be_lost(service.now)
    sleeper.state.release(reserved)
    assert service.gets(sleeper, 1, within=1) == 0
    other.state.release_all()
    assert service.gets(sleeper, 4) == 4


def test_a_door_that_is_cut_off_keeps_its_last_share_and_the_excess_drains_when_it_is_back():
    service = Service(2, {"x": 4})
    lonely, other = service.nodes
    service.cut_off(lonely)
    service.run(LOST_AFTER + 1)
    assert lonely.view.touch(service.now) is Touch.CUT_OFF
    assert service.gets(lonely, 4, within=1) == 2
    assert not any(slot.is_waiting for _, slot in lonely.state.slots)
    assert service.gets(other, 4) == 4
    service.reconnect(lonely)
    service.run(0.5)
    for node in service.nodes:
        node.state.release(node.state.slots[0][1])
        assert service.gets(node, 1, within=1) == 0
    other.state.release_all()
    assert service.gets(lonely, 4) == 3


def test_siblings_that_are_cut_off_pass_their_doors_share_among_themselves():
    service = Service(2, {"x": 6}, siblings=3)
    for node in (siblings := service.nodes[:3]):
        service.cut_off(node)
    for node in siblings:
        assert service.gets(node, 6, within=1) == 3
        node.state.release_all()


def test_a_reload_changes_the_limit_and_counts_the_requests_that_are_open():
    service = Service(2, {"x": 0})
    first, second = service.nodes
    assert service.gets(first, 3) == 3
    for limit, more in (4, 1), (2, 0), (9, 5):
        for node in service.nodes:
            node.state.configure({"x": limit})
        service.run(0.2)
        assert service.gets(second, 9, within=1) == more


@pytest.mark.parametrize("other_limit", [0, 2, 8])
def test_each_door_can_use_its_own_limit_where_configs_differ(other_limit):
    service = Service(2, {"x": 4})
    ours, other = service.nodes
    other.state.configure({"x": other_limit})
    for node, limit in (ours, 4), (other, other_limit or 10), (ours, 4):
        service.run(6)
        assert service.gets(node, 10, within=1) == limit
        node.state.release_all()


def test_a_division_gives_out_what_there_is_and_no_more():
    draw = random.Random(0)
    for _ in range(300):
        limit, turn = draw.randint(1, 20), draw.randrange(240)
        workers = {f"{draw.randrange(4):08x}{number:08x}" for number in range(draw.randint(1, 9))}
        even = {one: at.even_share(limit, turn) for one, at in places_of(workers).items()}
        assert sum(even.values()) == limit
        stakes = {
            one: Stake(limit, 0, draw.randint(0, limit), draw.randint(0, 2), draw.randint(0, 2))
            for one in draw.sample(sorted(workers), draw.randint(0, len(workers)))
        }
        shares = divide(limit, stakes, even, turn)
        assert sum(shares.values()) == max(limit, sum(one.used for one in stakes.values()))
        assert all(shares[one] >= stake.used for one, stake in stakes.items())
