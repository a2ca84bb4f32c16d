"""Workers' indexes agree, whatever happens to the events between them."""

import random

import pytest
from msgspec import msgpack

from pd_proxy.doors.messages import Worker
from pd_proxy.scheduling.allowance import Allowance
from pd_proxy.scheduling.cache_news import Cached, CacheNews, apply
from pd_proxy.scheduling.hashing import block_hashes
from pd_proxy.scheduling.prefix import Prefix
from pd_proxy.scheduling.prefix_cache import PrefixIndex
from pd_proxy.scheduling.timings import Timings
from pd_proxy.shared_state.clocks import Clocks, Reading
from proxy_core.scheduling.policy import Demand
from tests.unit.pd_proxy.test_policies import node

SYSTEM = b"s" * 3000


def demand_of(data):
    return Demand(len(data) // 4, block_hashes(b"", data), len(data))


class Door:
    def __init__(self, cache_tokens=None):
        self.index, self.news, self.unsent = PrefixIndex(), CacheNews(), []
        self.policy, self.nodes = Prefix(self.index), [node(name, []) for name in "abcd"]
        self.ranks = {one.ranks[0].name: one.ranks[0] for one in self.nodes}
        for rank in self.ranks.values():
            rank.note_kv(cache_tokens, None)
        self.index.set_listener(lambda it: self.unsent.append(self.news.tell(it.rank.name, it, 0)))

    def send(self, data):
        """Return the event."""
        rank = self.policy.pick(self.nodes, demand := demand_of(data))
        self.policy.reserve(rank, demand).release()
        return self.unsent.pop()

    def hear(self, event):
        event = msgpack.decode(msgpack.encode(event), type=Cached)
        if demand := self.news.read(event):
            apply(event, demand, self.ranks[event.rank], self.policy, self.index, len(self.ranks))
        return bool(demand)

    def lacking(self, data):
        demand = demand_of(data)
        return {name: self.index.uncached_tokens(r, demand) for name, r in self.ranks.items()}

    def leads(self):
        return [self.policy.lead_of(rank) for rank in self.ranks.values()]


def turns(draw, count):
    """Conversations that grow, and now and then go back."""
    prompts = [SYSTEM + draw.randbytes(draw.randint(3000, 90_000)) for _ in range(12)]
    for _ in range(count):
        at = draw.randrange(len(prompts))
        kept = len(prompts[at]) * 3 // 4 if draw.random() < 0.1 else None
        prompts[at] = prompts[at][:kept] + draw.randbytes(draw.randint(1, 9000))
        yield prompts[at]


@pytest.mark.parametrize("seed", range(4))
def test_doors_that_hear_everything_know_what_one_door_would(seed):
    draw, doors = random.Random(seed), [Door(cache_tokens=40_000) for _ in range(3)]
    for prompt in turns(draw, 150):
        first, *others = draw.sample(doors, 3)
        assert all(one.lacking(prompt) == first.lacking(prompt) for one in others)
        event = first.send(prompt)
        assert all(one.hear(event) for one in others)
        assert all(one.leads() == pytest.approx(first.leads()) for one in others)


@pytest.mark.parametrize("seed", range(8))
def test_one_turn_mends_losses_repeats_and_restarts(seed):
    draw, doors, old = random.Random(seed), [Door() for _ in range(3)], []
    for prompt in turns(draw, 100):
        if draw.random() < 0.05:
            doors[draw.randrange(3)] = Door()
        sender, *others = draw.sample(doors, 3)
        old.append(event := sender.send(prompt))
        for door in others:
            door.hear(draw.choice(old[:-1] or old))
        if draw.random() < 0.4:
            continue
        if False in [one.hear(event) for one in others]:
            whole = sender.news.retell(event.number)
            assert all(one.hear(whole) for one in others)
            assert not sender.news.retell(event.number)
        for door in others:
            assert door.lacking(prompt)[event.rank] == 0
            assert door.index.holders(door.nodes, demand_of(prompt))[0].name == event.rank


def test_a_later_turn_takes_few_bytes():
    door, prompt = Door(), random.Random(0).randbytes(400_000)
    assert len(msgpack.encode(door.send(prompt))) > 2000
    assert len(msgpack.encode(door.send(prompt + bytes(3000)))) < 120


def test_the_bases_take_bounded_memory(monkeypatch):
    monkeypatch.setattr("pd_proxy.scheduling.cache_news._MOST_HASHES", 1000)
    door, prompts = Door(), [bytes([number]) * 10_000 for number in range(50)]
    for prompt in prompts:
        door.send(prompt)
    assert [bool(door.send(prompt).base) for prompt in (prompts[-1], prompts[0])] == [True, False]


@pytest.mark.parametrize("seed", range(4))
def test_an_index_that_is_taken_over_finds_the_same(seed):
    draw, old, new = random.Random(seed), Door(cache_tokens=40_000), Door(cache_tokens=40_000)
    events = [(prompt, old.send(prompt)) for prompt in turns(draw, 60)]
    for name, rank in old.ranks.items():
        new.index.take_over(new.ranks[name], list(old.index.stretches(rank)))
    for prompt, event in events:
        assert new.lacking(prompt) == old.lacking(prompt)
        if not old.lacking(prompt)[event.rank]:
            assert new.ranks[event.rank] in new.index.holders(new.nodes, demand_of(prompt))


def test_a_prompt_that_forks_from_a_moved_conversation_finds_its_new_rank():
    door, prompt = Door(), random.Random(0).randbytes(400_000)
    for name in ("a0", "b0"):
        door.index.add(door.ranks[name], demand_of(prompt))
    for kept in range(100_000, 140_000, 2048):
        fork = demand_of(prompt[:kept] + bytes(50_000))
        assert door.ranks["b0"] in door.index.holders(door.nodes, fork)


def test_timings_are_learnt_from_another_worker_as_from_our_own_requests():
    teacher, pupil, latecomer = Timings(), Timings(), Timings()
    teacher.set_listener(pupil.learn)
    teacher.note_prefill(2, 100, 5000)
    for is_local in (True, False):
        teacher.note_first_token(1, is_local, 500, 5000)
    teacher.note_reply(9, 100, 50_000)
    latecomer.take_over(teacher.learnt())
    assert pupil.learnt() == teacher.learnt() == latecomer.learnt() != Timings().learnt()


def test_an_allowance_permits_a_burst_and_then_a_rate():
    allowance = Allowance(8, each_second=2)
    assert [sum(allowance.take(now) for _ in range(20)) for now in (100, 101, 999)] == [8, 2, 8]


@pytest.mark.parametrize("speed", [0.9995, 1, 1.0005])
def test_an_events_time_is_found_whatever_the_other_clock_and_the_delays(speed):
    draw, clocks, worker = random.Random(0), Clocks(0), Worker("a", "door")
    for now in range(5000):
        delay = draw.uniform(0, 5) if now % 10 else 0
        clocks.hear(worker, Reading(their_time := speed * now - 10**6, 0), now + delay)
        assert their_time + clocks.offset(worker) == pytest.approx(now, abs=0.02)
