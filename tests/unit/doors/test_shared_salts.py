"""Workers agree on the decoders' secrets, and none trusts one that another may have poisoned."""

import math
import random
from collections import defaultdict

import pytest

from pd_proxy.kv.lease import KvLease, Terms
from pd_proxy.kv.shared_salts import SharedSalts
from tests.support.doors import Network

LEASE = 30
DECODERS = "d1", "d2"


def seed_origins(monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr("secrets.token_hex", lambda count: chance.randbytes(count).hex())


def network(lease=LEASE, **options):
    def set_up(view):
        view.add(salts := SharedSalts(view, b"k" * 32, lambda: lease, lambda: None))
        return salts

    return Network(set_up, **options)


def service(count=3):
    net = network()
    nodes = [net.start() for _ in range(count)]
    net.run(3)
    return net, *nodes


def keys(net, decoder="d1"):
    salts = (node.state.of(decoder, net.now) for node in net.nodes)
    return {salt and salt.secret.key for salt in salts}


def the_key(net, decoder="d1"):
    [key] = keys(net, decoder)
    assert key
    return key


def offer(salt, now, seconds=LEASE):
    lease = KvLease()
    lease.begin_prefill(Terms(seconds), now)
    lease.end_prefill(now)
    salt.expect(lease, now)
    return lease


@pytest.mark.parametrize("seed", range(40))
def test_no_worker_trusts_a_secret_under_which_kv_has_expired_unread(seed, monkeypatch):
    seed_origins(monkeypatch, seed)
    seconds = (4, 8, LEASE)[seed % 3]
    net = network(seconds, seed=seed, delay=(0.002, 0.3)[seed % 2], loss=0.05, repeats=0.05)
    chance, unread, held = net.random, [], defaultdict(list)
    poisoned_at, trusted = defaultdict(lambda: math.inf), 0

    def work(node):
        decoder = chance.choice(DECODERS)
        if salt := node.state.of(decoder, net.now):
            if salt not in held[node]:
                # None comes back.
                assert salt.secret.key not in {one.secret.key for one in held[node]}
                held[node].append(salt)
            if chance.random() < 0.2:
                left = chance.uniform(salt.margin + 0.01, seconds) / 0.97
                is_stuck = chance.random() < 0.02
                unread.append((node, salt, offer(salt, net.now, left), is_stuck))

    def settle(node, salt, lease, is_stuck):
        runs = node in net.nodes and not node.is_frozen
        if not lease.holds(net.now):
            poisoned_at[salt.secret.key] = net.now
            if runs:
                salt.retire_if_unread(lease)
            return runs or node not in net.nodes
        if runs and chance.random() < (0.01 if is_stuck else 0.5):
            if not is_stuck:
                salt.note_safe(lease, net.now)
                return True
            salt.retire_if_unread(lease)  # it is stranded, and may yet be read
        return False

    def step():
        nonlocal trusted
        unread[:] = [one for one in unread if not settle(*one)]
        for node in [one for one in net.nodes if not one.is_frozen]:
            work(node)
            for salt in held[node]:
                if salt.is_sound(net.now):
                    trusted += 1
                    assert net.now < poisoned_at[salt.secret.key]

    def strike(node):
        match chance.randrange(9):
            case 0 | 1 if len(net.nodes) < 5:
                net.start()
            case 2:
                net.kill(node)
            case 3 if not node.is_frozen:
                net.stop(node)
            case 4:
                node.is_frozen = True
            case 5:
                net.cut_off(node)
            case 6:
                net.empty_store()
            case _:
                mend()

    def mend():
        for node in net.nodes:
            node.is_frozen = False
            if not node.is_connected:
                net.reconnect(node)

    for _ in range(3):
        net.start()
    net.run(5, step, step=0.1)
    for _ in range(20):
        strike(chance.choice(net.nodes or [net.start()]))
        net.run(chance.choice((0.1, 1, 3, 8)), step, step=0.1)
    assert trusted
    mend()
    net.start()
    net.loss, net.delay, net.repeats = 0, 0.002, 0
    for _, salt, lease, _ in unread:
        salt.retire_if_unread(lease)
    net.run(10)
    for decoder in DECODERS:
        assert the_key(net, decoder) not in {
            key for key, at in poisoned_at.items() if at < math.inf
        }


def test_a_secret_outlasts_an_outage_and_an_orderly_roll():
    net, *old = service()
    key, open_request = the_key(net), old[0].state.of("d1", net.now)
    assert key != the_key(net, "d2")
    for node in old:
        net.cut_off(node)
    net.run(8)
    assert (keys(net), open_request.is_sound(net.now)) == ({None}, True)
    net.run(60)
    assert not open_request.is_sound(net.now)
    net.empty_store()
    for node in old:
        net.reconnect(node)
    net.run(4)
    assert the_key(net) == key
    uses = []
    for node in old:
        running = net.nodes[-1].state
        net.start()
        net.run(1, lambda running=running: uses.append(running.of("d1", net.now)))
        net.stop(node)
        net.run(1)
    assert {salt and salt.secret.key for salt in uses} == {the_key(net)} == {key}


def test_the_workers_of_a_door_can_leave_together():
    net, a, b, _ = service()
    key = the_key(net)
    net.stop(a)
    net.stop(b)
    net.run(1)
    assert the_key(net) == key


@pytest.mark.parametrize("how", ["killed", "left with unread KV", "all stopped", "all killed"])
def test_these_ends_cost_the_secrets(how):
    net, first, *others = service()
    key = the_key(net)
    if how == "left with unread KV":
        offer(first.state.of("d1", net.now), net.now)
    for node in [first, *others] if how.startswith("all") else [first]:
        (net.kill if how.endswith("killed") else net.stop)(node)
    net.start()
    net.run(8)
    assert the_key(net) != key


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_one_decoders_secret_is_retired_everywhere(is_spoilt):
    net, a, b, _ = service()
    before, theirs = [the_key(net, one) for one in DECODERS], b.state.of("d1", net.now)
    ours = a.state.of("d1", net.now)
    (ours.spoil if is_spoilt else ours.retire)()
    net.run(0.5)
    assert [the_key(net, one) in before for one in DECODERS] == [False, True]
    assert (theirs.is_spoilt, theirs.is_sound(net.now)) == (is_spoilt, not is_spoilt)


def test_what_is_said_stays_small_however_many_secrets_are_retired():
    net, a, _ = service(2)
    for number in range(1000):
        a.state.retire(f"decoder {number}")
    net.run(1)
    assert len(a.state.say(net.now).retired) <= 256
    assert the_key(net)
