"""The whole admission as a state machine. model.py also checks each refusal as it is made."""

import random
from collections import Counter
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pd_proxy.admission.claim import Priority
from pd_proxy.admission.pause import Pause
from pd_proxy.request.occupancy import MOST_RESTARTS
from tests.unit.admission.model import (
    PRIORITIES,
    SEATS,
    SIZE,
    STEP,
    TIMEOUT,
    TIMEOUTS,
    Cluster,
    Loop,
)

TENANTS = st.sampled_from(list(PRIORITIES))
KINDS = st.fixed_dictionaries(
    {
        "n": st.sampled_from([1, 1, 1, 2, 16]),
        "is_split": st.booleans(),
        "is_streamed": st.sampled_from([True, False]),
        "is_in_call": st.booleans(),
        "prompt": st.sampled_from([10, 100_000]),
        "steps": st.sampled_from([100, 20, 2]),
    }
).map(lambda kind: kind | {"is_split": kind["is_split"] and kind["n"] == 2})
SETTINGS = {
    "slots": st.sampled_from([SEATS, 0]),
    "preempts": st.sampled_from([True, False]),
    "weight_of_a": st.sampled_from([1, 2]),
}
PROMPTLY = 6 * STEP


class Admission(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        random.seed(0)
        self.loop, self.bugs, self.changed_at = Loop(), [], 0
        self.loop.set_exception_handler(lambda loop, context: self.bugs.append(context))
        self.clock = patch("registry.clock.now", self.loop.time)
        self.clock.start()
        self.failed_tasks = patch(
            "proxy_core.tasks.log.error", lambda *_, **how: self.bugs.append(how)
        )
        self.failed_tasks.start()
        self.cluster = Cluster(self.loop)

    @initialize(**SETTINGS)
    def start(self, **settings):
        self.cluster.configure(**settings)
        self.cluster.read_gauges()

    @rule(**SETTINGS)
    def reload(self, **settings):
        self.cluster.configure(**settings)
        self.changed_at = self.loop.now

    @rule(tenant=TENANTS, kind=KINDS, count=st.sampled_from([8, 3, 1]))
    def arrive(self, tenant, kind, count):
        for _ in range(count):
            self.cluster.send(tenant, **kind)

    @rule(tenant=st.sampled_from("ab"), kind=KINDS, other=TENANTS, steps=st.sampled_from([12, 1]))
    def retry_storm(self, tenant, kind, other, steps):
        for _ in range(5):
            self.arrive(tenant, kind, 8)
            self.cluster.send(other)
            self.wait(steps)

    @rule(kind=KINDS)
    def chats_come_and_go(self, kind):
        self.arrive("a", kind, 2 * SEATS)
        for _ in range(MOST_RESTARTS + 2):
            self.arrive("chat", {}, SEATS)
            self.wait(4)

    @rule(tenant=TENANTS, every=st.sampled_from([1, 3]), turns=st.integers(0, 2))
    def give_up(self, tenant, every, turns):
        """They leave while the loop is passing on the slots that the first of them has freed."""
        theirs = [one for one in self.cluster.open_clients() if one.claim.tenant == tenant]
        for client in theirs[::every]:
            client.task.cancel()
            for _ in range(turns):
                self.loop.turn()
        self.loop.run_until_idle()

    @rule(steps=st.sampled_from([1, 3, 12, 45]))
    def wait(self, steps):
        for _ in range(steps):
            self.cluster.step()
            self.no_seat_idles()
            self.a_chat_waits_for_no_one_who_could_give_way()

    @rule()
    def read_gauges(self):
        self.cluster.read_gauges()
        self.cluster.step()

    @rule()
    def pause(self):
        self.cluster.call(self.cluster.gate.close, Pause())

    @precondition(lambda self: self.cluster.gate.is_closed)
    @rule()
    def resume(self):
        held = [one for one in self.cluster.open_clients() if one.claim.is_waiting]
        top = min((one.claim.priority for one in held), default=None)
        new = [part for one in held for part in one.parts if not part.has_had_a_slot]
        self.cluster.call(self.cluster.gate.open)
        assert all(part.claim.priority == top for part in new if part.has_had_a_slot)
        self.changed_at = self.loop.now
        self.wait(2)
        assert not self.cluster.gate.held

    @invariant()
    def nothing_has_failed(self):
        assert not self.bugs
        for client in self.cluster.clients:
            if client.task.done() and not client.task.cancelled():
                client.task.result()
                assert client.refusal or all(part.answers == 1 for part in client.parts)
                assert client.refusal or all(part.made == part.length for part in client.parts)
            assert all(part.restarts <= MOST_RESTARTS for part in client.parts)

    @invariant()
    def no_seat_idles(self):
        cluster = self.cluster
        for rank in cluster.engines if len(cluster.decoders) else ():
            assert rank.sequences >= min(cluster.slots, rank.seats.limit)

    @invariant()
    def waits_are_bounded(self):
        for queue in self.cluster.queues:
            places = Counter()
            for one in queue.waiting():
                if not (one.claim.is_committed or one.constraints.is_suspended):
                    timeout = TIMEOUTS.get(one.claim.tenant, TIMEOUT)
                    assert self.loop.now <= one.joined_at + timeout + STEP
                    places[one.claim.tenant] += not one.constraints.is_retry
            assert max(places.values(), default=0) <= SIZE

    def a_chat_waits_for_no_one_who_could_give_way(self):
        cluster, long_ago = self.cluster, self.loop.now - PROMPTLY
        if not cluster.preemptor.is_on or cluster.gate.is_closed or self.changed_at > long_ago:
            return
        chats = [one for one in cluster.decoders.waiting() if one.claim.priority == Priority.HIGH]
        if any(one.joined_at < long_ago for one in chats):
            lower = [p for parts in cluster.engines.values() for p in parts if p.claim.priority]
            assert all(part.willing_since > long_ago for part in lower)

    def teardown(self):
        try:
            if hasattr(self.cluster, "slots"):
                self._finish_all()
        finally:
            for client in self.cluster.open_clients():
                client.task.cancel()
            self.loop.run_until_idle()
            self.clock.stop()
            self.failed_tasks.stop()
            self.loop.close()

    def _finish_all(self):
        cluster = self.cluster
        cluster.call(cluster.gate.open)
        for client in cluster.open_clients():
            for part in client.parts:
                part.end_soon()
        for _ in range(200):
            if not cluster.open_clients():
                break
            cluster.step()
        assert not cluster.open_clients()
        self.nothing_has_failed()
        assert (cluster.gate.held, cluster.gate.is_clear) == (0, True)
        for queue in cluster.queues:
            assert (len(queue), queue.is_full) == (0, False)
            assert not any(rank.sequences or rank.tokens for rank in queue.pool.eligible_ranks(""))
            queue.order.shares.bring_up_to(self.loop.now)
            shares = {queue.order.shares.of(client.claim) for client in cluster.clients}
            assert all(share.served == share.settled for share in shares)
        cluster.clients.clear()

    @precondition(lambda self: len(self.cluster.clients) > 20)
    @rule()
    def shares_converge(self):
        """Whatever has gone before, two tenants that keep the queue busy get work by weight."""
        cluster = self.cluster
        self._finish_all()
        cluster.configure(SEATS, False, cluster.weights["a"], size=100)
        self.loop.now += 1
        kinds = {"a": {"n": 2, "steps": 3}, "b": {"prompt": 60, "steps": 1}}
        for step in range(100):
            if step == 20:  # by now the estimates fit these requests
                cluster.work.clear()
            waiting = Counter(one.claim.tenant for one in cluster.decoders.waiting())
            for tenant, kind in kinds.items():
                self.arrive(tenant, kind, 8 - waiting[tenant])
            cluster.step()
        ratio = cluster.work["a"] / cluster.work["b"]
        assert ratio == pytest.approx(cluster.weights["a"], rel=0.15)
        self._finish_all()
        self.reload(slots=SEATS, preempts=True, weight_of_a=1)


TestAdmission = Admission.TestCase
TestAdmission.settings = settings(max_examples=100, stateful_step_count=15)
