"""The real queues, gate, pre-emption and keep-alive, between model clients and model engines."""

import asyncio
import contextlib
import math
from collections import Counter
from types import SimpleNamespace

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.gate import Gate, Held, Passage
from pd_proxy.admission.places import Busy
from pd_proxy.admission.preemption import Preemptor
from pd_proxy.admission.queue import Queue, QueueRules
from pd_proxy.filters.keep_alive import KeepAlive
from pd_proxy.request.occupancy import Occupancy
from pd_proxy.scheduling.matching import Constraints, Matching
from proxy_core.endpoints.pool import Pool
from proxy_core.endpoints.spec import EndpointSpec
from proxy_core.errors import Reason, StartOver
from proxy_core.scheduling.policy import Demand
from proxy_core.scheduling.seats import Reading
from proxy_core.scheduling.simple import LeastTokens
from proxy_core.vllm.family import VLLM

STEP, TOKENS_A_STEP = 0.05, 10
SEATS, SIZE, TIMEOUT, KEEP_ALIVE = 3, 4, 2.0, 0.5
PRIORITIES = {"chat": Priority.HIGH, "app": Priority.NORMAL, "a": Priority.LOW, "b": Priority.LOW}
TIMEOUTS = {"app": 0.4}


class Loop(asyncio.SelectorEventLoop):
    """Its time moves only when told to, so an example always takes the same course."""

    now = 0.0

    def time(self):
        return self.now

    def turn(self):
        self.call_soon(self.stop)
        self.run_forever()

    def run_until_idle(self):
        for _ in range(1000):
            self.turn()
            if not self._ready:
                return
        raise AssertionError("the loop is spinning")


class Cluster:
    """A prefiller, and two decoders that each run a few sequences in their order of arrival."""

    def __init__(self, loop):
        self.loop, self.clients, self.work = loop, [], Counter()
        pools = [Pool(role, LeastTokens(), slots=2, family=VLLM) for role in ("prefill", "decode")]
        for pool, address in ((pools[0], "p:1"), (pools[1], "d:1"), (pools[1], "d:2")):
            pool.add(EndpointSpec.parse(address), named=True).lifecycle.probe_passed()
        matching = Matching(*pools)
        self.prefillers, self.decoders = self.queues = [Queue(pool, matching) for pool in pools]
        self.engines = {rank: [] for rank in pools[1].eligible_ranks("")}
        self.gate = Gate(self.queues, lambda mode: None)
        self.preemptor = Preemptor(*self.queues)
        self._readings = 0

    def configure(self, slots, preempts, weight_of_a, size=SIZE):
        self.slots, self.weights = slots or math.inf, dict.fromkeys(PRIORITIES, 1)
        self.weights["a"] = weight_of_a
        rules = QueueRules(size, TIMEOUT, 1, Priority.NORMAL, weights=self.weights)
        self.preemptor.configure(preempts)
        self.prefillers.configure(rules)
        self.decoders.configure(rules, self.preemptor)
        self.decoders.pool.configure(self.decoders.policy, slots, False)
        self.call(self.decoders.pool.changed)

    def call(self, function, *arguments):
        self.loop.call_soon(function, *arguments)
        self.loop.run_until_idle()

    def send(self, tenant, **kind):
        self.call(lambda: self.clients.append(Client(self, tenant, **kind)))

    def open_clients(self):
        return [client for client in self.clients if not client.task.done()]

    def step(self):
        self.loop.now += STEP
        for rank in self.engines:
            for part in self.running_on(rank):
                part.step()
        self.loop.run_until_idle()

    def running_on(self, rank):
        running = []
        for part in self.engines[rank]:
            if sum(one.demand.sequences for one in running) < SEATS:
                running.append(part)
        return running

    def read_gauges(self):
        self._readings += 1
        for rank, parts in self.engines.items():
            count = sum(part.demand.sequences for part in parts)
            reading = Reading(self._readings, max(0, count - SEATS), min(count, SEATS))
            rank.note_reading(reading, self.loop.now)


class Client:
    """One request, and the outlet to its client. It follows the dispatcher's steps."""

    has_begun, throttled_at = False, math.inf
    refusal = None

    def __init__(self, cluster, tenant, n=1, is_split=False, is_streamed=False, **of_part):
        self.cluster, self.is_streamed = cluster, is_streamed
        self.claim = Claim(
            tenant,
            PRIORITIES[tenant],
            cluster.weights[tenant],
            since=cluster.loop.now,
            timeout=TIMEOUTS.get(tenant),
        )
        sizes = [1] * n if is_split else [n]
        self.parts = [Part(self, sequences, **of_part) for sequences in sizes]
        self.task = asyncio.create_task(self._serve())

    def begin(self, head=None):
        assert not self.refusal
        self.has_begun = True

    def write(self, events):
        pass

    async def _serve(self):
        keep_alive = KeepAlive(self, self.claim, KEEP_ALIVE if self.is_streamed else 0)
        if len(self.parts) > 1:
            self.claim.note_split(len(self.parts))
        tasks = [asyncio.create_task(part.serve()) for part in self.parts]
        try:
            await asyncio.gather(*tasks)
        except Busy:
            assert not self.has_begun, "a refusal came inside a 200"
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            keep_alive.close()
            made = sum(part.made for part in self.parts)
            prompt = self.parts[0].demand.tokens if made else 0
            self.claim.settle(prompt, made)
            self.cluster.work[self.claim.tenant] += prompt + 2 * made


class Part:
    """What runs on one rank. To an `Occupancy` it is both the request and its suspension."""

    model = ""
    made = tokens = restarts = answers = 0
    has_streamed = has_had_a_slot = False
    willing_since = math.inf  # to give way

    def __init__(self, client, sequences, prompt=10, steps=2, is_in_call=False):
        self.client, self.cluster, self.claim = client, client.cluster, client.claim
        self.demand = Demand(prompt, sequences=sequences)
        self.length = steps * TOKENS_A_STEP * sequences
        self.work = SimpleNamespace(forget=self._note_restart)
        self._is_in_call, self._rests_until = is_in_call, 0
        self._is_resumable = client.is_streamed and sequences == 1
        suspension = self if self._is_resumable else None
        self.occupancy = Occupancy(self.cluster.preemptor, self, suspension)

    async def serve(self):
        gate, room = self.cluster.gate, SIZE
        try:
            while True:
                if gate.is_closed:
                    await gate.wait(self.claim, room)
                self.passage, self.constraints, room = Passage(gate), Constraints(""), math.inf
                with contextlib.suppress(Held):
                    await self._generate()
                    self.answers += 1
                    return
        except Busy as refusal:
            self.client.refusal = str(refusal)
            self._check_refusal(str(refusal))
            raise

    def step(self):
        if self._end.done():
            return
        self.tokens += TOKENS_A_STEP * self.demand.sequences
        if self.client.is_streamed and not self.occupancy.has_output:
            self.claim.commit()
            self.client.begin()
            self.has_streamed = True
            self.passage.bind(self.passage.pauses)
            self.occupancy.note_output()
            can_yield = self._is_resumable and not self._is_in_call
            self.willing_since = self.cluster.loop.now if can_yield else math.inf
        if self.made + self.tokens >= self.length:
            self._end.set_result(None)

    def end_soon(self):
        one_more = TOKENS_A_STEP * self.demand.sequences
        self.length = min(self.length, self.made + self.tokens + one_more)

    def constrain(self, constraints):
        self.constraints = constraints

    def note_running(self):
        pass

    def is_stalled(self, now):
        return False

    def is_worth_asking(self, now):
        return now >= self._rests_until

    async def suspend(self, rank, why, is_still_wanted):
        await asyncio.sleep(0)
        if self._is_in_call:
            self._rests_until = self.cluster.loop.now + 0.5
            return False
        if self._end.done() or not (self.passage.may_suspend and is_still_wanted()):
            return False
        [build] = rank.endpoint.builds
        self.constrain(self.constraints._replace(is_suspended=True, began_on=build))
        self.claim.wait_anew(self.cluster.loop.now)
        self._end.set_result(StartOver(Reason.SUSPENSION))
        return True

    async def _generate(self):
        while True:
            try:
                with self.passage.begin_attempt():
                    return await self._attempt()
            except StartOver:
                self.constrain(self.constraints._replace(is_retry=True))

    async def _attempt(self):
        cluster = self.cluster
        slot = await cluster.decoders.reserve(self.constraints, self.demand, self.claim)
        self.has_had_a_slot = True
        with slot, self.occupancy.on(slot):
            self.passage.check()
            with await cluster.prefillers.reserve(
                self.constraints, Demand(self.demand.tokens), self.claim, slot.rank
            ):
                if self.claim.parts:
                    self.claim.note_part_begun()
                await asyncio.sleep(STEP / 2 if self.demand.tokens > 100 else 0)
            self._end = asyncio.Future()
            self.passage.note_arrived()
            self.occupancy.note_sent()
            cluster.engines[slot.rank].append(self)
            self.claim.follow(self)
            self.willing_since = math.inf if self.restarts else cluster.loop.now
            try:
                if cut := await self._end:
                    raise cut
            finally:
                cluster.engines[slot.rank].remove(self)
                is_kept = self.has_streamed or not self._end.cancelled()
                self.claim.stop_following(self, is_kept)
                self.made, self.tokens = self.made + self.tokens * is_kept, 0
                self.willing_since = math.inf

    def _note_restart(self):
        self.restarts += 1

    def _check_refusal(self, why):
        cluster, ours = self.cluster, self.claim.priority
        assert not self.claim.is_committed
        assert not any(part.made for part in self.client.parts)
        if "the queue is full" in why:
            others = list((cluster.decoders if "decode" in why else cluster.prefillers).waiting())
            lower = [one for one in others if one.claim.priority > ours]
            assert all(one.claim.is_committed or one.constraints.is_retry for one in lower)
        elif "paused" in why:
            others = [part for client in cluster.open_clients() for part in client.parts]
            waiting = [one for one in others if one.claim.is_waiting]
            assert all(one.claim.is_committed for one in waiting if one.claim.priority > ours)
