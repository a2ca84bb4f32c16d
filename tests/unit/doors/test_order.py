"""Real queues and pre-emption at several workers, with model requests on ranks of known seats."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.queue import QueueRules
from pd_proxy.admission.seat_watch import SeatWatch
from pd_proxy.doors.parts import Part
from pd_proxy.fleet.state import Summed
from pd_proxy.scheduling.matching import Constraints, Matching
from pd_proxy.shared_state.order import LAPSES_AFTER, OrderPart
from pd_proxy.shared_state.seats import SeatsPart
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.scheduling.load import Load
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.seats import Reading
from proxy_core.scheduling.simple import LeastTokens
from proxy_core.vllm.family import VLLM
from tests.support.doors import Network
from tests.unit.admission.model import Loop

STEP, RANKS, SEATS = 0.01, 2, 4
PRIORITIES = {"chat": Priority.HIGH, "app": Priority.NORMAL, "a": Priority.LOW, "b": Priority.LOW}
FOR_EVER = 10**6


class Sequences(Part[list[int]]):
    """As much of the ranks' load as the order needs."""

    name, schema = "sequences", list[int]

    def __init__(self, ranks):
        self.ranks, self.heard = ranks, {}

    def say(self, now):
        return [rank.own_sequences for rank in self.ranks]

    def hear(self, worker, said, now):
        self.heard[worker.id] = said
        for rank, counts in zip(self.ranks, zip(*self.heard.values(), strict=True), strict=True):
            rank.set_load_of_workers(Load(sum(counts), sum(counts), 0))

    def forget(self, worker, has_left, now):
        self.hear(worker, [0] * len(self.ranks), now)


class Door:
    def __init__(self, view, preempts, seats):
        pools = [Pool(role, LeastTokens(), family=VLLM) for role in ("prefill", "decode")]
        for port in range(1, RANKS + 1):
            pools[1].add(EndpointSpec.parse(f"d:{port}"), named=True).lifecycle.probe_passed()
        self.ranks, self.summed = pools[1].eligible_ranks(), Summed(pools, Matching(*pools))
        self.queue, self.preemptor = self.summed.decoders, Preemptor(*self.summed.queues)
        self.seat_watch = SeatWatch(pools[1], None)
        self.preemptor.configure(preempts)
        self.configure()
        for rank in self.ranks:
            rank.note_reading(Reading(1), 0)
            rank.expect_seats(seats)
        states = {"default": SimpleNamespace(summed=self.summed, local=self)}
        for part in Sequences(self.ranks), OrderPart(view, lambda: None, states), SeatsPart(states):
            view.add(part)

    def configure(self, size=1000, timeout=1000, **weights):
        weights = dict.fromkeys(PRIORITIES, 1) | weights
        rules = QueueRules(size, timeout, 1, Priority.NORMAL, weights=weights)
        self.queue.configure(rules, self.preemptor, self.summed.headroom)


class Request:
    """It makes a token in each step, and gives way whenever it is asked."""

    model, has_output, found_no_seat, tokens = "", False, False, 0

    def __init__(self, service, door, tenant, length, is_willing):
        self.service, self.door, self.length, self.is_willing = service, door, length, is_willing
        self.claim = Claim(tenant, PRIORITIES[tenant], since=service.loop.now)
        self.claim.commit()
        self.task = asyncio.create_task(self._serve())

    async def _serve(self):
        door, constraints = self.door, Constraints("")
        self.claim.follow(self)
        while self.tokens < self.length:
            if self.claim.priority < Priority.LOW:
                door.summed.headroom.note_arrival(self.claim.priority, self.service.loop.now)
            self.reservation = await door.queue.reserve(constraints, Demand(), self.claim)
            self.end, self.sent_at = asyncio.Future(), self.service.loop.now
            engine = self.service.engines[door.ranks.index(self.reservation.rank)]
            with self.reservation:
                self.found_no_seat = len(engine) >= self.service.seats
                engine.append(self)
                door.preemptor.add(self)
                door.preemptor.note_sent(self)
                try:
                    await self.end
                finally:
                    engine.remove(self)
                    door.preemptor.remove(self)
            constraints = Constraints("", is_retry=True, is_suspended=True)
        self.claim.settle(0, self.tokens)

    def step(self):
        self.has_output, self.tokens = True, self.tokens + 1
        self.service.work[self.claim.tenant] += 1
        if self.tokens >= self.length and not self.end.done():
            self.end.set_result(None)

    def is_stalled(self, now):
        return False

    def may_give_way(self, now):
        return self.is_willing is not None

    async def give_way(self, why, is_still_wanted):
        if not self.is_willing:
            self.is_willing = None
        elif not self.end.done() and is_still_wanted():
            self.service.gave_way += 1
            self.end.set_result(None)
            return True
        return False


class Service:
    def __init__(self, loop, count, preempts=False, seats=SEATS, **faults):
        self.loop, self.seats, self.engines = loop, seats, [[] for _ in range(RANKS)]
        self.work, self.requests = Counter(), []
        self.gave_way = self.most_in_an_engine = 0
        self.network = Network(lambda view: Door(view, preempts, seats), **faults)
        loop.now = self.network.now
        self.nodes = [self.network.start() for _ in range(count)]
        self.run(0.1)

    def call(self, function):
        self.loop.call_soon(function)
        self.loop.run_until_idle()

    def send(self, door, tenant, count=1, length=FOR_EVER, is_willing=True):
        def start():
            for _ in range(count):
                tokens = length if isinstance(length, int) else self.network.random.randint(*length)
                request = Request(self, self.nodes[door].state, tenant, tokens, is_willing)
                self.requests.append(request)

        self.call(start)
        return self.requests[-count:]

    def run(self, seconds):
        for _ in range(round(seconds / STEP)):
            self.loop.now = self.network.now + STEP
            self.call(lambda: self.network.run(STEP, step=STEP))
            self.most_in_an_engine = max(self.most_in_an_engine, *map(len, self.engines))
            for engine in self.engines:
                for request in engine[: self.seats]:
                    request.step()
            self.loop.run_until_idle()

    def work_in(self, seconds):
        self.work.clear()
        self.run(seconds)
        return self.work


@pytest.fixture
def service():
    random.seed(0)
    loop, bugs = Loop(), []
    loop.set_exception_handler(lambda loop, context: bugs.append(context))
    with patch("registry.clock.now", loop.time):
        yield lambda *arguments, **keys: Service(loop, *arguments, **keys)
        for task in asyncio.all_tasks(loop):
            task.cancel()
        loop.run_until_idle()
    loop.close()
    assert not bugs


FAULTS = [{}, {"seed": 1, "delay": 0.03, "loss": 0.2, "repeats": 0.3}]


@pytest.mark.parametrize(("faults", "weight"), [(FAULTS[0], 1), (FAULTS[1], 3)])
def test_a_tenant_at_one_door_gets_its_share_beside_one_at_four(service, faults, weight):
    service = service(4, **faults)
    for door, node in enumerate(service.nodes):
        node.state.configure(b=weight)
        service.send(door, "a", 50, (20, 60))
    service.send(3, "b", 150, (10, 80))
    work = service.work_in(6)
    assert work["b"] / work["a"] == pytest.approx(weight, rel=0.15)
    assert work.total() > 0.85 * RANKS * SEATS * 6 / STEP


def test_workers_seldom_take_the_same_seat(service):
    service = service(4)
    service.send(0, "a", RANKS * SEATS, (20, 60))
    service.run(0.15)
    for door in range(4):
        service.send(door, "ab"[door % 2], 30, (20, 60))
    service.run(4)
    assert sum(one.found_no_seat for one in service.requests) < 0.05 * sum(
        one.has_output for one in service.requests
    )


def test_a_burst_at_every_door_at_once_hardly_overfills_the_engines(service):
    service = service(4, seats=32)
    for door in range(4):
        service.send(door, "a", 100)
    service.run(0.5)
    assert all(32 <= len(engine) <= 32 + 3 for engine in service.engines)


def test_one_door_can_fill_every_seat_at_once_with_no_queue(service):
    service = service(4, seats=32)
    service.nodes[0].state.configure(size=0)
    with patch.object(Claim, "commit"):
        requests = service.send(0, "a", 64)
    service.run(0.5)
    assert all(one.tokens for one in requests)


def test_a_tenants_requests_go_in_their_order_of_arrival_at_any_door(service):
    service = service(3)
    service.send(0, "a", RANKS * SEATS - 1)
    service.send(0, "a", length=100)
    service.run(0.2)
    requests = []
    for door in 2, 2, 0, 1, 2, 0, 0, 1:
        requests += service.send(door, "a", length=5)
        service.run(0.05)
    service.run(1.5)
    assert sorted(requests, key=lambda one: one.sent_at) == requests


@pytest.mark.parametrize("tenant", ["chat", "app"])
@pytest.mark.parametrize("faults", FAULTS)
def test_only_as_many_give_way_as_are_needed(service, faults, tenant):
    service = service(4, preempts=True, seats=20, **faults)
    for door in (0, 1):
        service.send(door, "a", 20)
        service.run(1)
    for door in (0, 1):
        service.send(door, "a", 10)
    service.run(0.5)
    higher = service.send(2, tenant, 3) + service.send(3, tenant, 2)
    service.run(0.5 if faults else 0.1)
    assert all(one.tokens for one in higher)
    service.run(1)
    assert (service.gave_way, service.most_in_an_engine) == (5, 20)


def test_the_lowest_priority_gives_way_at_whichever_door_it_is(service):
    service = service(2, preempts=True)
    own = service.send(0, "app", RANKS * SEATS - 1)
    service.run(0.2)
    service.send(1, "a", 1)
    service.run(0.5)
    [chat] = service.send(0, "chat")
    service.run(0.1)
    assert chat.tokens
    assert not any(one.claim.is_waiting for one in own)


def test_requests_that_decline_hide_no_one(service):
    service = service(3, preempts=True)
    service.send(0, "a", RANKS * SEATS - 1, is_willing=False)
    service.run(0.2)
    service.send(1, "b")
    service.run(0.5)
    [chat] = service.send(2, "chat")
    service.run(0.3)
    assert chat.tokens
    assert service.gave_way == 1


def test_a_chat_that_waits_inside_an_engine_gets_a_seat_from_another_door(service):
    service = service(2, preempts=True)
    service.send(0, "a", RANKS * SEATS - 1)
    service.run(0.5)
    service.send(0, "a", 3)
    [chat] = service.send(1, "chat")
    service.run(0.3)
    assert service.most_in_an_engine == SEATS + 1
    assert chat.tokens
    assert service.gave_way == 1


@pytest.mark.parametrize("heard_before", [0, 1])
def test_a_chat_gets_a_seat_from_batch_work_of_which_its_door_hears_late(service, heard_before):
    service = service(2, preempts=True)
    service.send(0, "a", heard_before)
    service.run(0.2)
    service.network.cut_off(service.nodes[1])
    service.send(0, "a", RANKS * SEATS - heard_before)
    service.run(0.2)
    [chat] = service.send(1, "chat")
    service.run(0.3)
    assert not chat.tokens
    service.network.reconnect(service.nodes[1])
    service.run(0.5)
    assert chat.tokens
    assert service.gave_way == 1


def test_batch_work_leaves_headroom_for_another_doors_chats(service):
    service = service(2, seats=20)
    service.send(0, "chat", 2, length=1)
    service.run(0.1)
    service.send(1, "a", 50)
    service.run(1)
    assert sum(map(len, service.engines)) == 38
    service.run(1.2)
    assert sum(map(len, service.engines)) == 40


def test_a_higher_priority_goes_first_but_starves_no_one_at_another_door(service):
    service = service(2)
    service.nodes[1].state.configure(timeout=8)
    service.send(0, "app", 300, (20, 40))
    service.run(0.2)
    service.send(1, "a", 100, (20, 40))
    assert not service.work_in(1.9)["a"]
    work = service.work_in(4)
    assert 0.1 < work["a"] / work.total() < 0.3


@pytest.mark.parametrize("fault", ["kill", "cut_off"])
def test_the_requests_of_a_silent_door_soon_hold_no_one_back(service, fault):
    service = service(2)
    service.send(0, "a", 200, 30)
    service.run(0.2)
    service.send(1, "app", 100)
    service.run(2 * STEP)
    getattr(service.network, fault)(service.nodes[1])
    service.run(LAPSES_AFTER + 0.1)
    assert service.work_in(1)["a"] > 0.9 * RANKS * SEATS / STEP


def test_a_door_that_wakes_does_not_act_on_what_it_knew(service):
    service = service(2, preempts=True)
    service.nodes[1].is_frozen = True
    service.send(0, "a", RANKS * SEATS)
    service.run(2)
    service.send(1, "a")
    service.nodes[1].is_frozen = False
    service.run(0.5)
    assert service.most_in_an_engine == SEATS


def test_doors_whose_weights_differ_do_not_wait_for_each_other_for_ever(service):
    service = service(2)
    service.nodes[0].state.configure(b=100)
    service.nodes[1].state.configure(a=100)
    requests = service.send(0, "a", 20, 10) + service.send(1, "b", 20, 10)
    service.run(4)
    assert all(one.task.done() for one in requests)


@pytest.mark.parametrize("way", ["starts late", "was cut off"])
def test_a_door_that_joins_brings_no_credit_and_no_debt(service, way):
    service = service(2)
    if way == "was cut off":
        service.network.cut_off(service.nodes[1])
        service.nodes[1].state.ranks[0].expect_seats(0)
        service.nodes[1].state.ranks[1].expect_seats(0)
        service.send(1, "b", 100, (20, 40))
    service.send(0, "a", 400, (20, 40))
    service.send(0, "b", 80, (20, 40))
    service.run(6.5)
    if way == "was cut off":
        service.network.reconnect(service.nodes[1])
        for rank in service.nodes[1].state.ranks:
            rank.expect_seats(SEATS)
    else:
        service.nodes[1] = service.network.start()
        service.run(STEP)
        service.send(1, "b", 100, (20, 40))
    service.run(0.5)
    work = service.work_in(4)
    assert work["b"] / work["a"] == pytest.approx(1, rel=0.3)


@pytest.mark.parametrize("faults", FAULTS)
def test_all_go_by_the_latest_estimate_of_a_ranks_seats(service, faults):
    service = service(3, **faults)
    ranks = [node.state.ranks[0] for node in service.nodes]
    for number, (door, seats) in enumerate([(0, 9), (2, 12), (1, 15)], start=2):
        ranks[door].seats.note_reading(Reading(number, 5, seats), seats + 5, service.loop.now)
        service.run(1.5)
        assert [rank.seats.limit for rank in ranks] == [seats] * 3
    late = service.network.start()
    service.run(0.5)
    assert late.state.ranks[0].seats.when_full == 15


def test_short_requests_do_not_wait_while_most_seats_are_free(service):
    service = service(4, seats=16)
    for _ in range(30):
        assert not any(one.claim.is_waiting for one in service.send(0, "a", 4, length=1))
        service.call(lambda: [one.step() for engine in service.engines for one in engine])
