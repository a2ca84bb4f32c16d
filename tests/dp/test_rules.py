"""Transcripts of the step-sync rules."""

from dp_proxy.step_sync.rules import BUSY_GRACE, Idle, StepSync

A, B, C, D = "abcd"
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
    assert (sync.take_due(99), sync.next_due()) == ([], None)


def test_an_announcement_that_overtakes_a_peers_is_not_lost():
    sync = group(A, B)
    for rank in (A, A, B):
        sync.announced(rank, now=0)
    assert sync.take_due(1) == [Idle(B, 2)]


def test_missing_steps_are_asked_for_one_after_another():
    sync = group(A, B)
    for _ in range(2):
        sync.announced(A, now=0)
    [first] = sync.take_due(1)
    assert sync.take_due(2) == []
    sync.idle_answered(first)
    assert sync.take_due(2) == [Idle(B, 2)]


def test_a_rank_with_work_gets_longer_but_not_for_ever():
    sync = group(A, B, C)
    sync.set_busy(B, True)
    sync.set_busy(C, True)
    sync.announced(A, now=0)
    assert sync.next_due() == BUSY_GRACE
    sync.set_busy(C, False)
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


def test_the_step_of_a_rank_that_died_is_owed_by_no_one():
    sync = group(A, B)
    sync.announced(A, now=0)
    [idle] = sync.take_due(1)
    sync.idle_failed(idle, now=1)
    sync.rank_died(A)
    assert sync.next_due() is None


def test_ranks_found_one_by_one_keep_their_first_steps():
    sync = StepSync(3, GRACE)
    for known in ([A], [A, B]):
        sync.set_ranks(known)
        sync.announced(known[-1], now=0)
    sync.set_ranks([A, B, C])
    assert sync.take_due(1) == [Idle(C, 1)]
