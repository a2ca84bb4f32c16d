"""The lease's rules, with no sockets. Times are seconds, and the lease is NIXL's."""

import math

from hypothesis import given
from hypothesis import strategies as st

from pd_proxy.connectors import CONNECTORS
from pd_proxy.kv.lease import KvLease, Outcome, Terms
from proxy_core.endpoints.activity import NEVER, Liveness


def prefilling(is_renewed=True, heard_until=0):
    lease = KvLease()
    lease.begin_prefill(Terms(30, is_renewed), now=0)
    for now in range(2, heard_until + 1, 2):
        lease.hear_prefiller(now, NEVER, now)
    return lease


def kept(is_renewed=True):
    lease = prefilling(is_renewed)
    lease.end_prefill(0)
    return lease


def test_a_reply_that_is_read_late_does_not_start_the_lease():
    lease = prefilling()
    lease.end_prefill(now=40)
    assert not lease.holds(40)


def test_a_long_prefill_keeps_nearly_all_its_lease():
    lease = prefilling(heard_until=100)
    lease.end_prefill(now=101)
    assert lease.last_offer(101) > 115
    assert (lease.holds(125), lease.holds(131)) == (True, False)


def test_an_answer_just_after_a_silence_does_not_vouch_for_the_reply():
    lease = prefilling(heard_until=10)
    lease.hear_prefiller(50, NEVER, now=50)
    lease.hear_prefiller(52, NEVER, now=52)
    assert not lease.holds(53)
    for now in range(54, 96, 2):
        lease.hear_prefiller(now, NEVER, now)
    assert lease.holds(95)


def test_a_prefiller_that_has_finished_everything_has_finished_ours():
    lease = prefilling(heard_until=4)
    for now in range(6, 40, 2):
        lease.hear_prefiller(now, emptied_at=6, now=now)
    assert not lease.holds(40)


def test_only_a_renewed_lease_lasts_while_its_rank_steps():
    for is_renewed in (True, False):
        lease = kept(is_renewed)
        for now in range(5, 100, 5):
            lease.hear_decoder(Liveness(1, now - 2, NEVER), now)
        assert (lease.holds(100), lease.holds(115)) == (is_renewed, False)


def test_steps_count_only_once_the_rank_has_the_request():
    lease = kept()
    lease.hear_decoder(Liveness(math.inf, 28, 28), now=28)
    assert not lease.holds(30)


def test_a_lease_that_may_have_run_out_is_never_revived():
    lease = kept()
    assert not lease.hear_decoder(Liveness(1, 39, 39), now=40)
    assert not lease.holds(40)


def test_an_empty_queue_shows_a_read_only_once_the_request_has_had_time_to_join_it():
    lease = kept(is_renewed=False)
    assert not lease.hear_decoder(Liveness(1, 2, 2), now=3)
    assert lease.hear_decoder(Liveness(1, 5, 5), now=6)


def test_a_lease_ends_once():
    lease = kept()
    assert (lease.end(Outcome.CONSUMED), lease.end(Outcome.STRANDED)) == (True, False)
    assert lease.holds(1000)


@given(st.lists(st.tuples(st.floats(0.1, 25), st.floats(0, 10)), max_size=30))
def test_we_never_trust_kv_that_nixl_has_freed(gaps):
    """The rank steps after each gap, and we learn of each step after some delay."""
    lease, expiry, renewed_at, step, now = kept(), 30.0, NEVER, 0.0, 0.0
    for gap, delay in gaps:
        step += gap
        if step < expiry and step - renewed_at >= 5:
            expiry, renewed_at = max(expiry, step + 20), step
        now = max(now, step + delay)
        lease.hear_decoder(Liveness(0, step, NEVER), now)
        assert lease.expires(now) <= expiry + 1e-9


def test_nixl_renews_from_vllm_0_22_on():
    terms = CONNECTORS["nixl"].lease_terms
    assert {terms(version) for version in ("0.9.2", "0.11.0", "0.21.0+cpu")} == {(120, False)}
    assert {terms(version) for version in ("0.22.0", "1.0.0", "0.1.dev9", "")} == {(30, True)}
