"""A tenant's rate over several workers, whichever of them its requests come to."""

from dataclasses import replace

import pytest

from pd_proxy.doors.touch import Touch
from pd_proxy.tenancy.limits import REQUESTS, Limits
from pd_proxy.tenancy.rates import Rates
from pd_proxy.tenancy.tenants import Tenant
from tests.support.doors import Network

UNLIMITED = Tenant("", None, lambda _, on_change: Limits(on_change)).settings


class Worker:
    """Does what `SharedLimits` does, without waiting."""

    def __init__(self, view, per_minute, admitted):
        self.view, self.admitted, self.asks = view, admitted, 0
        self.limits, self.rates = Limits(lambda: None), Rates(view, lambda: None)
        self.limits.configure(replace(UNLIMITED, requests_per_minute=per_minute), 0)
        self.rates.follow("t", self.limits)
        view.add(self.rates)

    def request(self, now):
        if self.view.touch(now) in (Touch.STARTING, Touch.WAKING) or self.left(now) < 1:
            return
        if not self.rates.must_ask("t", 0, now):
            self.begin(now)
            return
        self.asks += 1
        self.rates.ask("t", 0, self.decide)

    def decide(self, asked_for, now):
        if self.left(now) - asked_for[REQUESTS] >= 1:
            self.begin(now)

    def begin(self, now):
        assert not self.limits.begin(0, now)
        self.rates.note_spent("t", REQUESTS, 1, now)
        self.admitted.append(now)

    def left(self, now):
        return self.limits.levels(now)[REQUESTS].level


class Service(Network):
    def __init__(self, doors, per_minute, **faults):
        self.admitted = []
        super().__init__(lambda view: Worker(view, per_minute, self.admitted), **faults)
        for _ in range(doors):
            self.start()
        self.run(3)

    def send(self, seconds, each_step, nodes=None):
        """Return how many were let in."""

        def step():
            for _ in range(each_step):
                self.random.choice(nodes or self.nodes).state.request(self.now)

        before = len(self.admitted)
        self.run(seconds, step)
        return len(self.admitted) - before


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("doors", "per_minute"), [(2, 20), (8, 20), (4, 600)])
def test_a_burst_at_all_doors_gets_one_bucket_and_then_one_rate(seed, doors, per_minute):
    service = Service(doors, per_minute, seed=seed, delay=0.1, loss=0.1, repeats=0.1)
    due = per_minute * 63 / 60
    assert 0.9 * due <= service.send(3, 50) <= 1.1 * due
    assert 0.9 * per_minute <= service.send(60, 2) <= 1.1 * per_minute


def test_one_door_alone_can_use_the_whole_rate_and_far_from_it_never_asks():
    service = Service(4, 600)
    one = service.nodes[:1]
    assert (service.send(10, 1, one), one[0].state.asks) == (pytest.approx(200, abs=1), 0)
    assert 200 + service.send(50, 5, one) == pytest.approx(1200, rel=0.01)


def test_without_the_store_the_doors_together_keep_to_the_rate_and_afterwards_owe_nothing():
    service = Service(3, 60)
    for node in service.nodes:
        service.cut_off(node)
    assert service.send(120, 3) == pytest.approx(180, rel=0.05)
    for node in service.nodes:
        service.reconnect(node)
    assert service.send(60, 3, service.nodes[:1]) == pytest.approx(60, rel=0.1)


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_rolling_every_door_gives_no_new_bucket(how):
    service = Service(2, 60)
    assert service.send(1, 20) == pytest.approx(60, abs=1)
    for node in list(service.nodes):
        getattr(service, how)(node)
        service.start()
        service.run(1)
    assert service.send(1, 20) <= 4
