"""Merging operators' orders under delay, loss, repeats and restarts."""

import random

import pytest
from msgspec import json

from pd_proxy.fleet.orders import Count, Edition, Key, Kind, Order, Orders
from pd_proxy.shared_state.agreed import SharedOrders
from tests.support.doors import Network

KEYS = [Key(kind, f"e:{port}") for kind in (Kind.DRAIN, Kind.REMOVE) for port in range(3)]
DRAIN = KEYS[0]


def in_force(orders):
    return {order.key for order in orders.edition().orders if order.in_force}


def state_file(orders):
    return json.decode(json.encode(orders.edition()), type=Edition)


def churn(orders, count=300):
    """End more orders than are kept."""
    for number in range(count):
        orders.give([Order(Key(Kind.DRAIN, f"gone:{number}"), False)], 0)


class Service(Network):
    def __init__(self, seed):
        super().__init__(self._set_up_worker, seed, delay=0.1, loss=0.2, repeats=0.3)
        self._file = Edition()

    def _set_up_worker(self, view):
        orders = Orders(view.me.id)
        orders.merge(self._file)
        view.add(SharedOrders(orders, lambda: None))
        return orders

    def start_from(self, file):
        self._file = file
        return self.start()

    def mend(self):
        for node in self.nodes:
            node.is_frozen = False
            self.reconnect(node)
        self.run(4)


@pytest.mark.parametrize("seed", range(12))
def test_the_latest_order_holds_everywhere_whatever_befalls_the_rest(seed):
    service, chance = Service(seed), random.Random(seed)
    steady, *_ = [service.start_from(Edition()) for _ in range(4)]
    files, wanted, pauses = [Edition()], {}, 0
    for _ in range(60):
        other = chance.choice(service.nodes[1:])
        match chance.randrange(8):
            case 0:
                service.kill(other)
                service.start_from(chance.choice(files))
            case 1:
                service.cut_off(other)
            case 2:
                service.reconnect(other)
            case 3:
                other.is_frozen = not other.is_frozen
            case 4:
                service.empty_store()
            case 5:
                # However far a worker is behind, its next step cannot beat a later order.
                for order in other.state.edition().orders:
                    other.state.amend(order)
            case 6:
                pauses += 1
                steady.state.count_up_to("a", Count(pauses, pauses))
        wanted[key := chance.choice(KEYS)] = chance.random() < 0.5
        steady.state.give([Order(key, wanted[key])], chance.uniform(0, 100))
        files.append(state_file(other.state))
        service.run(0.15)
    service.mend()
    for node in service.nodes:
        assert in_force(node.state) == {key for key in wanted if wanted[key]}
        assert node.state.count("a") == (pauses, pauses)


@pytest.mark.parametrize("seed", range(8))
def test_workers_that_all_give_orders_end_alike_and_keep_few_that_have_ended(seed):
    service, chance = Service(seed), random.Random(seed)
    nodes = [service.start_from(Edition()) for _ in range(3)]
    for _ in range(25):
        node = chance.choice(nodes)
        keys = [*KEYS, *(Key(Kind.DRAIN, f"e:{chance.randrange(600)}") for _ in range(60))]
        orders = [Order(key, chance.random() < 0.1) for key in chance.sample(keys, 30)]
        node.state.give(orders, 0)
        chance.choice([service.cut_off, service.reconnect, service.reconnect])(node)
        service.run(0.1)
    service.mend()
    first, *rest = [node.state.edition() for node in nodes]
    assert rest == [first] * 2
    assert first.horizon
    assert sum(not order.in_force for order in first.orders) <= 256


@pytest.mark.parametrize("old_hears_first", [True, False])
def test_an_old_copy_brings_back_nothing_even_once_the_end_is_forgotten(old_hears_first):
    service, old = Orders("a"), Orders("b")
    service.give([Order(key, True) for key in KEYS[:2]], 0)
    old.merge(service.edition())
    service.give([Order(DRAIN, False)], 0)
    churn(service)
    assert service.get(DRAIN) is None
    for hearer, speaker in [(old, service), (service, old)][:: 1 if old_hears_first else -1]:
        hearer.merge(speaker.edition())
        assert in_force(hearer) == {KEYS[1]}


def test_an_exception_for_one_deployment_is_not_forgotten():
    orders, in_a = Orders("a"), DRAIN._replace(deployment="a")
    orders.give([Order(DRAIN, True)], 0)
    orders.give([Order(in_a, False)], 0)
    churn(orders)
    assert not orders.governing(in_a)
    assert orders.governing(DRAIN._replace(deployment="b"))


def test_what_had_no_stamp_survives_an_old_service_but_beats_no_order():
    service, newcomer = Orders("a"), Orders("b")
    churn(service)
    service.give([Order(DRAIN, False)], 0)
    newcomer.adopt(Order(key, True) for key in KEYS[:2])
    newcomer.merge(service.edition())
    newcomer.date_the_undated()
    service.merge(newcomer.edition())
    assert in_force(service) == in_force(newcomer) == {KEYS[1]}


def test_the_time_of_day_decides_between_writers_that_never_met():
    old, new = Orders("a"), Orders("b")
    for _ in range(5):
        old.give([Order(DRAIN, True)], 1000)
    new.give([Order(DRAIN, False)], 2000)
    new.merge(old.edition())
    assert not in_force(new)
