"""Workers come to one name for one set of weights, and rule out pauses that they have missed."""

import math
from types import SimpleNamespace

import pytest

from pd_proxy.doors.parts import Part
from pd_proxy.doors.touch import ALL_RETURN_WITHIN, Touch
from pd_proxy.kv.continuity import PAUSE_LASTS, Continuity, last_running
from pd_proxy.kv.weights_record import Said, WeightsRecord
from tests.support.doors import Network
from tests.unit.doors.test_shared_salts import seed_origins


class Worker(Part[Said]):
    name, schema = "weights", Said

    def __init__(self, view):
        self.view, self.record = view, WeightsRecord(view.me.id, b"k" * 32)
        self.continuity = Continuity(view.contact, self.note_missed_pause)
        self.halts = self.misses = 0
        self.running_at = -math.inf
        view.add(self)

    def note_missed_pause(self):
        self.misses += 1

    def see_halt(self):
        self.halts += 1
        self.record.note_halts(self.halts)

    @property
    def salt(self):
        return self.record.secret, self.record.halts

    def say(self, now):
        if not self.continuity.note_contact(now):
            self.continuity.note_running(self.running_at, now)
        return self.record.say(self.view.touch(now) is Touch.CURRENT, now)

    def hear(self, worker, said, now):
        self.record.hear(worker.id, said, now)

    def forget(self, worker, has_left, now):
        self.record.forget(worker.id)


def the_salt(net):
    [salt] = {node.state.salt for node in net.nodes}
    assert salt[0]
    return salt


def service(count=3, **options):
    net = Network(Worker, **options)
    nodes = [net.start() for _ in range(count)]
    net.run(3)
    return net, *nodes


@pytest.mark.parametrize("seed", range(30))
def test_a_worker_never_uses_a_salt_from_before_a_halt_that_it_has_seen(seed, monkeypatch):
    seed_origins(monkeypatch, seed)
    net, *_ = service(seed=seed, delay=0.2, loss=0.1, repeats=0.1)
    chance, first_used, saw_halt_at = net.random, {}, {}

    def step():
        for node in net.nodes:
            if node.state.record.secret:
                since = first_used.setdefault(node.state.salt, net.now)
                assert since >= saw_halt_at.get(node, 0)

    for _ in range(30):
        node = chance.choice(net.nodes or [net.start()])
        match chance.randrange(8):
            case 0 | 1:
                net.run(0.1)
                for one in chance.sample(net.nodes, chance.randint(1, len(net.nodes))):
                    one.state.see_halt()
                    saw_halt_at[one] = net.now
            case 2:
                net.start()
            case 3:
                chance.choice((net.kill, net.stop))(node)
            case 4:
                net.cut_off(node)
            case 5:
                net.empty_store()
            case _:
                net.reconnect(node)
        net.run(chance.choice((0.1, 0.5, 3)), step, step=0.1)
    net.start()
    net.repeats = 0  # a dead worker's snapshot makes it count as live for a while
    for node in net.nodes:
        net.reconnect(node)
    net.run(12, step, step=0.1)
    assert the_salt(net)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_the_salt_lasts_as_long_as_some_worker_runs(end):
    net, *old = service()
    salt = the_salt(net)
    assert not salt[1]
    for node in old:
        net.start()
        net.run(1)
        getattr(net, end)(node)
        net.empty_store()
        net.run(1)
    assert the_salt(net) == salt
    for node in list(net.nodes):
        getattr(net, end)(node)
    net.start()
    net.run(8)
    assert the_salt(net) != salt


def test_what_is_said_stays_small_however_many_workers_have_seen_halts():
    net, first, _ = service(2)
    salts = set()
    for _ in range(140):
        node = net.start()
        node.state.see_halt()
        net.run(0.6)
        net.stop(node)
        salts.add(first.state.salt)
    assert len(salts) == 140
    assert len(first.state.say(net.now).halts) < 128


def test_probes_vouch_for_the_weights_through_a_long_outage():
    net, node = service(1)
    worker = node.state

    def probe():
        worker.running_at = net.now - 2
        assert worker.continuity.is_sure(net.now)

    net.cut_off(node)
    net.run(100, probe)
    assert (worker.misses, worker.continuity.private_name) == (0, "")


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_worker_without_the_store_assumes_a_pause_that_it_cannot_rule_out(is_frozen):
    net, node = service(1)
    worker, continuity = node.state, node.state.continuity
    net.cut_off(node)
    worker.running_at, node.is_frozen = net.now, is_frozen
    net.run(PAUSE_LASTS - 1)
    assert not continuity.is_sure(net.now)
    worker.running_at, node.is_frozen = net.now, False
    net.run(3)
    assert (continuity.is_sure(net.now), worker.misses) == (True, 1)
    assert continuity.private_name
    net.reconnect(node)
    net.run(ALL_RETURN_WITHIN + 1)
    assert (worker.misses, continuity.private_name) == (1, "")


def test_a_pause_that_is_seen_counts_however_short_it_is():
    net, node = service(1)
    net.cut_off(node)
    node.state.continuity.note_paused(net.now)
    node.state.running_at = net.now
    net.run(0.1)
    assert node.state.misses == 1


def test_a_worker_that_wakes_with_the_store_leaves_the_question_to_its_gate():
    net, node = service(1)
    node.is_frozen = True
    net.run(60)
    node.is_frozen, node.state.running_at = False, net.now
    net.run(0.5)
    assert not node.state.continuity.is_sure(net.now)
    net.run(ALL_RETURN_WITHIN)
    assert (node.state.continuity.is_sure(net.now), node.state.misses) == (True, 0)


@pytest.mark.parametrize(
    ("states", "is_running"),
    [
        ("up", True),
        ("up paused", True),
        ("up dead dead", True),
        ("up long-paused long-paused", True),
        ("up paused paused", False),
        ("paused dead", False),
    ],
)
def test_one_running_member_does_not_outweigh_a_pause_of_the_rest(states, is_running):
    members = [
        SimpleNamespace(
            activity=SimpleNamespace(passed_probe_at=0 if state == "long-paused" else 99),
            lifecycle=SimpleNamespace(is_up=state == "up", answers=state != "dead"),
        )
        for state in states.split()
    ]
    assert last_running(members, 100) == (99 if is_running else -math.inf)
