"""Merging operators' directives under delay, loss, repeats and restarts."""

import random

import pytest
from msgspec import json

from pd_proxy.fleet.directives import Count, Directive, Directives, Edition, Key, Kind
from pd_proxy.shared_state.agreed import SharedDirectives
from tests.support.doors import Network

KEYS = [Key(kind, f"e:{port}") for kind in (Kind.DRAIN, Kind.REMOVE) for port in range(3)]
DRAIN = KEYS[0]


def in_force(directives):
    return {directive.key for directive in directives.edition().directives if directive.in_force}


def state_file(directives):
    return json.decode(json.encode(directives.edition()), type=Edition)


def churn(directives, count=300):
    """End more directives than are kept."""
    for number in range(count):
        directives.give([Directive(Key(Kind.DRAIN, f"gone:{number}"), False)], 0)


class Service(Network):
    def __init__(self, seed):
        super().__init__(self._set_up_worker, seed, delay=0.1, loss=0.2, repeats=0.3)
        self._file = Edition()

    def _set_up_worker(self, view):
        directives = Directives(view.me.id)
        directives.merge(self._file)
        view.add(SharedDirectives(directives, lambda: None))
        return directives

    def start_from(self, file):
        self._file = file
        return self.start()

    def mend(self):
        for node in self.nodes:
            node.is_frozen = False
            self.reconnect(node)
        self.run(4)


@pytest.mark.parametrize("seed", range(12))
def test_the_latest_directive_holds_everywhere_whatever_befalls_the_rest(seed):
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
                # However far a worker is behind, its next step cannot beat a later directive.
                for directive in other.state.edition().directives:
                    other.state.amend(directive)
            case 6:
                pauses += 1
                steady.state.count_up_to("a", Count(pauses, pauses))
        wanted[key := chance.choice(KEYS)] = chance.random() < 0.5
        steady.state.give([Directive(key, wanted[key])], chance.uniform(0, 100))
        files.append(state_file(other.state))
        service.run(0.15)
    service.mend()
    for node in service.nodes:
        assert in_force(node.state) == {key for key in wanted if wanted[key]}
        assert node.state.count("a") == (pauses, pauses)


@pytest.mark.parametrize("seed", range(8))
def test_workers_that_all_give_directives_end_alike_and_keep_few_that_have_ended(seed):
    service, chance = Service(seed), random.Random(seed)
    nodes = [service.start_from(Edition()) for _ in range(3)]
    for _ in range(25):
        node = chance.choice(nodes)
        keys = [*KEYS, *(Key(Kind.DRAIN, f"e:{chance.randrange(600)}") for _ in range(60))]
        directives = [Directive(key, chance.random() < 0.1) for key in chance.sample(keys, 30)]
        node.state.give(directives, 0)
        chance.choice([service.cut_off, service.reconnect, service.reconnect])(node)
        service.run(0.1)
    service.mend()
    first, *rest = [node.state.edition() for node in nodes]
    assert rest == [first] * 2
    assert first.horizon
    assert sum(not directive.in_force for directive in first.directives) <= 256


@pytest.mark.parametrize("old_hears_first", [True, False])
def test_an_old_copy_brings_back_nothing_even_once_the_end_is_forgotten(old_hears_first):
    service, old = Directives("a"), Directives("b")
    service.give([Directive(key, True) for key in KEYS[:2]], 0)
    old.merge(service.edition())
    service.give([Directive(DRAIN, False)], 0)
    churn(service)
    assert service.get(DRAIN) is None
    for hearer, speaker in [(old, service), (service, old)][:: 1 if old_hears_first else -1]:
        hearer.merge(speaker.edition())
        assert in_force(hearer) == {KEYS[1]}


def test_an_exception_for_one_deployment_is_not_forgotten():
    directives, in_a = Directives("a"), DRAIN._replace(deployment="a")
    directives.give([Directive(DRAIN, True)], 0)
    directives.give([Directive(in_a, False)], 0)
    churn(directives)
    assert not directives.governing(in_a)
    assert directives.governing(DRAIN._replace(deployment="b"))


def test_what_had_no_stamp_survives_an_old_service_but_beats_no_directive():
    service, newcomer = Directives("a"), Directives("b")
    churn(service)
    service.give([Directive(DRAIN, False)], 0)
    newcomer.adopt(Directive(key, True) for key in KEYS[:2])
    newcomer.merge(service.edition())
    newcomer.date_the_undated()
    service.merge(newcomer.edition())
    assert in_force(service) == in_force(newcomer) == {KEYS[1]}


def test_the_time_of_day_decides_between_writers_that_never_met():
    old, new = Directives("a"), Directives("b")
    for _ in range(5):
        old.give([Directive(DRAIN, True)], 1000)
    new.give([Directive(DRAIN, False)], 2000)
    new.merge(old.edition())
    assert not in_force(new)
