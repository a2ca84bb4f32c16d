"""What a worker knows of the others, under delay, loss, repeats and restarts."""

import pytest
from msgspec import Raw, msgpack

from pd_proxy.doors.messages import (
    Envelope,
    Letter,
    Signer,
    Snapshot,
    Unreadable,
    Worker,
    new_door_id,
)
from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import LOST_AFTER, Touch
from tests.support.doors import Network


class Count(Part[int]):
    name, schema = "count", int

    def __init__(self, view):
        self.own, self.heard, self.gone, self.back = 0, {}, [], []
        view.add(self)

    def say(self, now):
        return self.own

    def hear(self, worker, said, now):
        assert said >= self.heard.get(worker, 0), "an older snapshot has replaced a newer one"
        self.heard[worker] = said

    def hear_own(self, said, now):
        self.back.append((said, dict(self.heard)))

    def forget(self, worker, has_left, now):
        self.gone.append((worker, has_left))
        del self.heard[worker]


def started(count, **faults):
    network = Network(Count, **faults)
    nodes = [network.start() for _ in range(count)]
    network.run(1)
    return network, *nodes


@pytest.mark.parametrize("seed", range(10))
def test_once_the_faults_end_all_know_the_same_and_the_store_has_only_the_living(seed):
    network, *_ = started(4, seed=seed, delay=0.3, loss=0.2, repeats=0.2)
    pick = network.random.choice
    for _ in range(40):
        node = pick(network.nodes)
        node.state.own += 1
        match pick(["kill", "stop", "cut", "mend", "freeze", "wake", "empty"]):
            case "kill" | "stop" as how:
                getattr(network, how)(node)
                network.start(node.view.me.door)
            case "cut":
                network.cut_off(node)
            case "mend" if not node.is_frozen:
                network.reconnect(node)
            case "freeze" | "wake" as how:
                node.is_frozen = how == "freeze"
            case "empty":
                network.empty_store()
        network.run(pick([0.1, 1, 4]))
    network.delay = network.loss = network.repeats = 0
    for node in network.nodes:
        node.is_frozen = False
        network.reconnect(node)
    network.run(LOST_AFTER + 3)
    truth = {node.view.me: node.state.own for node in network.nodes}
    for node in network.nodes:
        assert node.state.heard | {node.view.me: node.state.own} == truth
        assert (node.view.touch(network.now), node.view.lost(network.now)) == (Touch.CURRENT, {})
    assert network.kept.keys() == {worker.id for worker in truth}


@pytest.mark.parametrize("seed", range(10))
def test_of_two_that_speak_at_once_one_has_heard_the_other_when_its_own_is_back(seed):
    network, a, b = started(2, seed=seed, delay=0.2, loss=0.2, repeats=0.2)
    a.state.own = b.state.own = 1
    network.run(3)
    first = [next(heard for said, heard in one.state.back if said) for one in (a, b)]
    assert first[0].get(b.view.me) or first[1].get(a.view.me)


def test_a_dead_worker_is_forgotten_within_ten_seconds_and_named_until_it_is_replaced():
    network, a, b = started(2)
    network.kill(b)
    network.run(8)
    assert (a.state.gone, list(a.view.lost(network.now))) == ([(b.view.me, False)], [b.view.me])
    late = network.start()
    assert list(late.view.lost(network.now)) == [b.view.me]
    network.start(b.view.me.door)
    network.run(1)
    assert a.view.lost(network.now) == late.view.lost(network.now) == {}


def test_a_door_that_starts_again_with_fewer_workers_has_replaced_them_all():
    network, a = started(1)
    second = Worker(f"{new_door_id()}1", "door", number=1)
    a.view.hear(1, Snapshot(second, {"count": Raw(msgpack.encode(0))}), network.now)
    network.run(8)
    assert list(a.view.lost(network.now)) == [second]
    network.start("door")
    network.run(1)
    assert a.view.lost(network.now) == {}


def test_no_one_is_forgotten_while_the_store_is_away_or_just_after():
    network, a, b = started(2)
    for node in a, b:
        network.cut_off(node)
    network.run(60)
    assert a.view.touch(network.now) is Touch.CUT_OFF
    network.reconnect(a)
    network.run(2)
    network.reconnect(b)
    network.run(10)
    assert a.state.gone == b.state.gone == []


def test_a_frozen_worker_is_waking_until_it_has_heard_what_it_missed():
    network, a, b = started(2, delay=0.2)
    a.is_frozen = True
    network.run(20)
    b.state.own = 7
    network.run(1)
    a.is_frozen = False
    assert a.view.touch(network.now) is Touch.WAKING

    def never_current_on_old_news():
        assert a.view.touch(network.now) is Touch.WAKING or a.state.heard == {b.view.me: 7}

    network.run(1, never_current_on_old_news)
    assert (a.view.touch(network.now), a.state.gone) == (Touch.CURRENT, [])


def test_no_byte_of_a_message_can_be_changed():
    signer, envelope = Signer(b"key"), Envelope("me", 1, "", Letter([]))
    message = signer.sign(envelope)
    assert signer.open(message) == envelope
    for at in range(len(message)):
        with pytest.raises(Unreadable):
            signer.open(message[:at] + bytes([message[at] ^ 1]) + message[at + 1 :])


def test_a_door_of_the_same_name_on_another_machine_does_not_replace_a_lost_one():
    network, a = started(1)
    namesake = Worker(f"{new_door_id()}0", a.view.me.door, host=a.view.me.host + 1)
    a.view.hear(1, Snapshot(namesake, {"count": Raw(msgpack.encode(0))}), network.now)
    network.run(8)
    assert list(a.view.lost(network.now)) == [namesake]
