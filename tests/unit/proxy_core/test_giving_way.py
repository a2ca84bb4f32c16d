"""The rules for who gives way, without a proxy."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from pd_proxy.admission.overload import Overload
from proxy_core.errors import ProxyError
from proxy_core.exchange.holdings import Holder, Holdings
from proxy_core.exchange.pacing import Manner, Pacing
from proxy_core.exchange.standing import Standings

LIMIT = 100
TENANTS = {"high": (0, 1), "a": (1, 1), "b": (1, 3), "low": (2, 1)}


def standings_of(tenants=TENANTS):
    standings = Standings()
    standings.configure(tenants)
    return standings


class Sharing(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tenants = standings_of().by_tenant
        self.holdings = Holdings(lambda: ProxyError(429, "full"))
        self.held, self.committed = {}, set()

    def used(self, standing):
        return sum(amount for one, amount in self.held.items() if one.standing is standing)

    def gone(self):
        gone = {one: self.held.pop(one) for one in list(self.held) if one.refusal}
        assert not gone.keys() & self.committed
        return gone

    @rule(name=st.sampled_from(list(TENANTS)), amount=st.integers(5, 20), commits=st.booleans())
    def arrive(self, name, amount, commits):
        standing = self.tenants[name]
        if not self.holdings.has_room(standing, amount, LIMIT):
            assert not self.gone()
            # Only committed requests or those that do not give way to it can have kept it out.
            kept = [
                held
                for one, held in self.held.items()
                if one in self.committed or one.standing.priority <= standing.priority
            ]
            assert sum(kept) + amount > (LIMIT if name == "high" else LIMIT / 2)
            return
        ranks = {one: one.rank(self.used(one)) for one in self.tenants.values()}
        holder = Holder(standing, repr)
        assert holder.take(self.holdings, amount, LIMIT)
        self.held[holder] = amount
        gone = self.gone()
        for other in gone:
            assert ranks[other.standing] > standing.rank(self.used(standing))
            waiting = self.held.keys() - self.committed
            assert all(one.standing.priority <= other.standing.priority for one in waiting)
        if commits:
            self._commit(holder)

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def commit(self, data):
        self._commit(data.draw(st.sampled_from(list(self.held))))

    def _commit(self, holder):
        assert holder.commit(is_stream=True)
        self.committed.add(holder)
        assert all(one.standing is not self.tenants["high"] for one in self.gone())

    @precondition(lambda self: self.held)
    @rule(data=st.data())
    def end(self, data):
        holder = data.draw(st.sampled_from(list(self.held)))
        holder.release()
        del self.held[holder]

    @invariant()
    def the_books_are_right(self):
        assert self.holdings.total == sum(self.held.values()) <= LIMIT
        assert sum(one.open_requests for one in self.tenants.values()) == len(self.held)

    @rule()
    def the_highest_priority_always_has_room_for_a_fifth(self):
        high = self.tenants["high"]
        assert self.holdings.has_room(high, max(0, LIMIT // 5 - self.used(high)), LIMIT)


TestSharing = Sharing.TestCase
TestSharing.settings = settings(max_examples=60, stateful_step_count=40, derandomize=True)


@pytest.mark.parametrize(
    ("loads", "refused"),
    [
        ({"high": 5, "low": 100}, {"low"}),
        ({"high": 100, "low": 50}, {"low"}),
        ({"a": 100, "b": 5}, {"a", "low"}),
        ({"a": 100, "b": 300}, {"a", "b", "low"}),
        ({"high": 1000, "low": 1}, {"high", "a", "b", "low"}),
        ({"high": 5, "low": 5, "strangers": 100}, set()),
    ],
)
def test_a_full_cpu_refuses_those_that_give_way_first(loads, refused):
    standings = standings_of()
    overload, tenants = Overload(standings), standings.by_tenant
    for _ in range(20):
        for name, load in loads.items():
            for _ in range(load):
                tenants.get(name, standings.strangers).note_request(0)
        overload.note_lag(0.1, 0.25)
    counts = {name: sum(map(overload.refuses_next, [one] * 100)) for name, one in tenants.items()}
    assert {name for name, count in counts.items() if count} == refused
    assert counts["high"] <= 90


def test_a_burst_and_clients_that_wait_are_refused_at_once():
    standings = standings_of()
    pacing, low = Pacing(standings), standings.by_tenant["low"]
    storm = [pacing.delay(low, Manner.HASTY, True, 0, 0) for _ in range(5000)]
    assert 2 <= min(storm[1000:]) < max(storm) <= 6
    assert not any(pacing.delay(low, Manner.NEW, True, 100, 0) for _ in range(450))
    for second in range(1, 10):
        assert not any(pacing.delay(low, Manner.POLITE, True, 100, second) for _ in range(600))


def test_calls_without_a_model_are_paced_only_for_a_rival():
    standings = standings_of({"a": (1, 1), "b": (1, 1), "low": (2, 1)})
    pacing, (a, b, low) = Pacing(standings), standings.by_tenant.values()

    def is_paced(now):
        return any(pacing.delay(a, Manner.HASTY, False, 0, now) for _ in range(2000))

    low.note_request(0)
    assert not is_paced(0)
    b.note_request(0)
    assert is_paced(0)
    assert not is_paced(100)
