"""A model of ranks behind a barrier, their DP proxies' rules, and messages with random delays."""

import heapq
import itertools
import math
from dataclasses import dataclass, field

from dp_proxy.step_sync.deduplicator import NotifyDeduplicator
from dp_proxy.step_sync.rules import StepSync, Tuning

TICK = 0.25
STUCK_AFTER = 15
MOST_EVENTS = 200_000


@dataclass(frozen=True)
class Setup:
    """The shape and timing of a modelled group, and how untidy its ranks are."""

    nodes: int = 1
    ranks_each: int = 2
    filler_tokens: int = 0
    step_time: float = 0.02
    longest_delay: float = 0.001
    copies: int = 1
    numbers_steps: bool = False
    spare_step: str = ""  # whether a reply comes "before" or "after" the spare step, if any


@dataclass(eq=False)
class Job:
    """A real or idle request inside an engine."""

    tokens: int
    on_end: object
    is_real: bool = False
    steps: int = 0


@dataclass(eq=False)
class Engine:
    """One modelled rank."""

    name: int
    jobs: list = field(default_factory=list)
    batch: list = None  # the jobs of the current step, or None between steps
    is_stuck: bool = False


class Node:
    """One DP proxy: the real rules, driven as the monitor thread drives them."""

    def __init__(self, world, number):
        self.world, self.name, setup = world, str(number), world.setup
        self.ranks = range(number * setup.ranks_each, (number + 1) * setup.ranks_each)
        self.sync = StepSync(setup.ranks_each, Tuning(0.0005, STUCK_AFTER, setup.filler_tokens))
        self.deduplicator = NotifyDeduplicator(setup.copies)
        self.sync.set_ranks(self.ranks)
        self.deduplicator.set_ranks(self.ranks)
        self.open = {}  # the rank and job of each open request, real or idle
        self.timer, self.shared, self.is_alive = math.inf, None, True
        self.tick()

    def tell(self, fact, *arguments):
        if self.is_alive:
            fact(*arguments, self.world.now)
            self.act()

    def act(self):
        world = self.world
        send, drop = self.sync.take_due(world.now)
        for filler in drop:
            self.abort(filler)
        for idle in send:
            self.send(idle)
        if (due := self.sync.next_due()) is not None and due < self.timer:
            self.timer = due
            world.at(due, lambda: self.timer == due and self.wake())
        p = self.sync.progress(world.now)
        if (news := (p.step, p.real, p.recount, p.expected, p.busy)) != self.shared:
            self.shared = news
            self.share()

    def wake(self):
        self.timer = math.inf
        self.tell(lambda now: None)

    def tick(self):
        if self.is_alive:
            self.share()
            self.wake()
            self.world.at(self.world.now + TICK, self.tick)

    def share(self):
        progress = self.sync.progress(self.world.now)
        for peer in self.world.nodes:
            if peer.name != self.name:
                self.world.post((self, peer), peer.hear, self, progress)

    def hear(self, peer, progress):
        if peer.is_alive:
            self.tell(self.sync.hear_peer, peer.name, progress)

    def hear_step(self, rank, number):
        if steps := self.deduplicator.steps(rank, number, self.world.now):
            self.tell(lambda now: self.sync.announced(rank, now, steps))

    def send(self, idle):
        world = self.world
        world.idles.append((world.now, idle))

        def ended(answered):
            if self.open.get(idle) == (idle.rank, job):
                del self.open[idle]
                self.tell(self.sync.ended, idle, answered)

        job = Job(idle.tokens, lambda: world.post(job, ended, True))
        self.open[idle] = idle.rank, job
        if world.failures and world.failures.pop():
            world.failed += 1
            world.post(job, ended, False)
        else:
            world.post(job, world.add_job, idle.rank, job)

    def abort(self, request):
        rank, job = self.open.pop(request)
        self.world.post(job, self.world.remove_job, rank, job)

    def dispatch(self, rank, tokens, limit, kv_wait):
        world, started = self.world, self.world.now

        def ended():
            if self.open.pop(job, None):
                world.took.append(world.now - started)
                if not any(other.is_real and at == rank for at, other in self.open.values()):
                    self.tell(self.sync.emptied, rank)

        job = Job(tokens, lambda: world.post(job, ended), is_real=True)
        self.open[job] = rank, job
        self.tell(self.sync.dispatched, rank, limit)
        world.at(world.now + kv_wait, lambda: world.post(job, world.add_job, rank, job))


class World:
    """A discrete-event simulation of a whole group, with its own clock."""

    def __init__(self, setup, random, failures=(), losses=()):
        self.setup, self.random = setup, random
        self.failures, self.losses = list(failures), list(losses)
        self.now, self.steps, self.failed, self.stepped_at = 100.0, 0, 0, 0.0
        self.idles, self.took = [], []
        self._events, self._sequence, self._last_arrival = [], itertools.count(), {}
        self.engines = [Engine(name) for name in range(setup.nodes * setup.ranks_each)]
        self.nodes = []
        self.nodes = [Node(self, number) for number in range(setup.nodes)]
        self.run_for(2 * TICK)

    def node_of(self, rank):
        return self.nodes[rank // self.setup.ranks_each]

    def request(self, rank, tokens, limit=None, after=0.0, kv_wait=0.0):
        rank %= len(self.engines)
        self.at(
            self.now + after,
            lambda: self.node_of(rank).dispatch(rank, tokens, limit or tokens, kv_wait),
        )

    def restart_proxy(self, number):
        old = self.nodes[number]
        old.is_alive = False
        for request in list(old.open):
            old.abort(request)
        for node in self.nodes:
            node.sync.lose_peer(old.name)
        self.nodes[number] = new = Node(self, number)
        new.sync.counts.expect_steps()
        new.tell(new.sync.counts.doubt)

    def has_requests(self):
        return any(job.is_real for node in self.nodes for _, job in node.open.values())

    def is_at_rest(self):
        return not any(engine.jobs or engine.batch for engine in self.engines)

    def run_for(self, seconds):
        end = self.now + seconds
        for _ in range(MOST_EVENTS):
            if self._events[0][0] > end:
                self.now = end
                return
            self.now, _, event = heapq.heappop(self._events)
            event()
        raise AssertionError("the model spins")

    def run_until(self, condition, seconds=60):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline
            self.run_for(self.setup.step_time)

    def at(self, time, event):
        heapq.heappush(self._events, (max(time, self.now), next(self._sequence), event))

    def post(self, connection, deliver, *arguments):
        """Only messages on one connection keep their order."""
        delay = self.setup.longest_delay * self.random.random() ** 2
        time = max(self.now + delay, self._last_arrival.get(connection, 0))
        self._last_arrival[connection] = time
        self.at(time, lambda: deliver(*arguments))

    def add_job(self, rank, job):
        if job.tokens:
            self.engines[rank].jobs.append(job)
            self.begin_step(self.engines[rank])

    def remove_job(self, rank, job):
        job.tokens = 0
        if job in self.engines[rank].jobs:
            self.engines[rank].jobs.remove(job)

    def begin_step(self, engine):
        if engine.batch is not None or not engine.jobs or engine.is_stuck:
            return
        engine.batch = list(engine.jobs)
        number = self.steps if self.setup.numbers_steps else None
        # The first announcement must arrive, or this could be a stock engine.
        if not (self.steps and self.losses and self.losses.pop()):
            for worker in range(self.setup.copies):
                node = self.node_of(engine.name)
                self.post((engine, worker), node.hear_step, engine.name, number)
        if all(other.batch is not None for other in self.engines):
            self.at(self.now + self.setup.step_time, self._finish_step)

    def _finish_step(self):
        self.steps, self.stepped_at = self.steps + 1, self.now
        spare = self.setup.spare_step
        for engine in self.engines:
            for job in engine.batch:
                if job in engine.jobs:
                    job.steps += 1
                    if job.steps == job.tokens + (spare == "after"):
                        job.on_end()
                    if job.steps == job.tokens + bool(spare):
                        engine.jobs.remove(job)
            engine.batch = None
        for engine in self.engines:
            self.begin_step(engine)
