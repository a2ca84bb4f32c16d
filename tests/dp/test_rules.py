"""Transcripts of the step-sync rules."""

from dp_proxy.step_sync.rules import BUSY_GRACE, STALL, Idle, StepSync

A, B, C = "abc"
GRACE = 0.0005


def group(*ranks):
    sync = StepSync(len(ranks), GRACE)
    sync.set_ranks(ranks)
    return sync


def test_all_laggards_are_woken_at_once_after_the_grace():
    sync = group(A, B, C)
    assert sync.next_due() is None
    sync.announced(A, now=0)
    assert (sync.take_due(GRACE / 2), sync.next_due()) == ([], GRACE)
    assert sync.take_due(GRACE) == [Idle(B, 1), Idle(C, 1)]
    assert sync.take_due(STALL / 2) == []


def test_an_announcement_that_overtakes_a_peers_is_not_lost():
    sync = group(A, B)
    for rank in (A, A, B):
        sync.announced(rank, now=0)
    assert sync.take_due(1) == [Idle(B, 2)]


def test_missing_steps_are_asked_for_one_after_another():
    sync = group(A, B)
    for _ in range(2):
        sync.announced(A, now=0)
    [first] = sync.take_due(0.5)
    assert sync.take_due(0.6) == []
    sync.idle_answered(first, now=0.6)
    assert sync.take_due(0.6) == [Idle(B, 2)]


def test_a_rank_with_work_gets_longer_but_not_for_ever():
    sync = group(A, B, C)
    sync.set_busy(B, True, now=0)
    sync.set_busy(C, True, now=0)
    sync.announced(A, now=0)
    assert sync.next_due() == BUSY_GRACE
    sync.set_busy(C, False, now=0)
    assert sync.take_due(GRACE) == [Idle(C, 1)]
    assert sync.take_due(BUSY_GRACE) == [Idle(B, 1)]


def test_a_failed_idle_is_sent_again_ever_more_slowly():
    sync = group(A, B)
    sync.announced(A, now=0)
    now, waits = 1, []
    for _ in range(12):
        [idle] = sync.take_due(now)
        assert idle == Idle(B, 1)
        sync.idle_failed(idle, now)
        waits.append(round(sync.next_due() - now, 6))
        now = sync.next_due()
    assert (waits[:3], waits[-2:]) == ([0.005, 0.01, 0.02], [1, 1])


def test_an_idle_that_fails_after_its_step_was_announced_is_not():
    sync = group(A, B)
    sync.announced(A, now=0)
    [idle] = sync.take_due(1)
    sync.announced(B, now=1)
    sync.idle_failed(idle, now=2)
    assert sync.next_due() is None


def test_a_replacement_owes_only_the_step_that_its_peers_wait_in():
    sync = group(A, B)
    for rank in (A, B, A, B, A):
        sync.announced(rank, now=0)
    sync.set_ranks([A, B, C])
    sync.set_ranks([A, C])
    assert sync.take_due(1) == [Idle(C, 3)]


def test_a_rank_that_holds_a_request_and_never_steps_seldom_gets_the_long_grace():
    sync = group(A, B)
    sync.set_busy(B, True, now=0)
    waited = []
    for step in range(1, 21):
        sync.announced(A, now=step)
        waited.append(sync.next_due() == step + BUSY_GRACE)
        assert sync.take_due(sync.next_due()) == [Idle(B, step)]
        sync.announced(B, now=step + 0.1)
    assert [step for step, long in enumerate(waited) if long] == [0, 1, 2, 16]
    for rank in (B, A, A):  # it steps by itself again
        sync.announced(rank, now=21)
    assert sync.next_due() == 21 + BUSY_GRACE


def test_a_step_that_we_never_heard_of_is_found_out():
    sync = group(A, B)
    for rank in (A, B):
        sync.announced(rank, now=0)
    sync.set_busy(A, True, now=1)  # and A is waiting in step 2 already
    assert sync.next_due() == 1 + STALL
    idles = sync.take_due(1 + STALL)
    assert set(idles) == {Idle(A, 2), Idle(B, 2)}
    for rank in (B, A):
        sync.announced(rank, now=3)
    sync.idle_answered(next(idle for idle in idles if idle.rank == B), now=3)
    assert sync.take_due(3 + STALL) == [Idle(B, 3)]


def test_a_slow_step_is_no_stall():
    sync = group(A, B)
    sync.set_busy(A, True, now=0)
    sync.announced(A, now=0)
    sync.take_due(GRACE)
    sync.announced(B, now=GRACE)
    assert sync.next_due() is None


def test_ranks_that_do_not_announce_are_left_alone():
    sync = group(A, B)
    sync.set_busy(A, True, now=0)
    assert sync.next_due() is None
    for rank in (A, B):
        sync.announced(rank, now=0)
    # They are replaced by stock engines, which answer and say nothing.
    sent = 0
    while (now := sync.next_due()) and sent < 100:
        for idle in sync.take_due(now):
            sync.idle_answered(idle, now)
            sent += 1
    assert sent == 2 * 4


def test_ranks_found_one_by_one_keep_their_first_steps():
    sync = StepSync(3, GRACE)
    for known in ([A], [A, B]):
        sync.set_ranks(known)
        sync.announced(known[-1], now=0)
    sync.set_ranks([A, B, C])
    assert sync.take_due(1) == [Idle(C, 1)]
