from hypothesis import given
from hypothesis import strategies as st

from proxy_core.endpoints.lifecycle import Diagnosis, Fault, Lifecycle, State

REFUSED = Diagnosis(Fault.UNREACHABLE, "refused")


def up():
    lifecycle = Lifecycle(lambda: None, lambda: None)
    lifecycle.probe_passed()
    return lifecycle


def test_an_engine_that_never_answered_is_starting_not_down():
    lifecycle = Lifecycle(lambda: None, lambda: None)
    lifecycle.probe_failed(REFUSED)
    assert (lifecycle.state, lifecycle.reason) == (State.STARTING, "refused")


def test_a_refusal_counts_at_once_and_silence_only_three_times_running():
    lifecycle = up()
    lifecycle.probe_failed(REFUSED)
    assert lifecycle.state is State.DOWN
    for _ in range(2):
        lifecycle.probe_passed()
        lifecycle.probe_unanswered("slow")
        lifecycle.probe_unanswered("slow")
        assert lifecycle.state is State.UP
    lifecycle.probe_unanswered("slow")
    assert (lifecycle.state, lifecycle.reason) == (State.DOWN, "slow")


def test_a_drain_outlasts_a_restart_and_an_ejection_does_not():
    lifecycle = up()
    lifecycle.ejected("fails")
    assert (lifecycle.state, lifecycle.can_serve) == (State.EJECTED, True)
    lifecycle.drained("by hand")
    epoch = lifecycle.epoch
    lifecycle.heartbeat_changed()
    assert (lifecycle.state, lifecycle.reason) == (State.DRAINED, "by hand")
    assert lifecycle.epoch is not epoch
    lifecycle.activated()
    assert lifecycle.state is State.UP


EVENTS = [
    ("probe_passed",),
    ("probe_failed", REFUSED),
    ("probe_unanswered", "slow"),
    ("probe_unanswered", "slow", True),
    ("heartbeat_changed",),
    ("activated",),
    ("stood_by", "not ready"),
    ("drained", "by hand"),
    ("left", "goodbye"),
    ("ejected", "fails"),
    ("readmitted",),
]


@given(st.lists(st.sampled_from(EVENTS), max_size=30))
def test_the_state_its_reason_and_can_serve_always_agree(events):
    lifecycle = Lifecycle(lambda: None, lambda: None)
    for name, *arguments in events:
        getattr(lifecycle, name)(*arguments)
        assert lifecycle.can_serve == (lifecycle.state in (State.UP, State.EJECTED))
        assert (lifecycle.reason == "") == (lifecycle.state is State.UP)
