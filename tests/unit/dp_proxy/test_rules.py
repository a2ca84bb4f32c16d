"""Transcripts of the step-sync rules."""

import math

from dp_proxy.step_sync.counts import LONG_STALL, STALL
from dp_proxy.step_sync.fillers import OVERLAP
from dp_proxy.step_sync.rank_steps import LATENESS, Due, Idle
from dp_proxy.step_sync.rules import BUSY_GRACE, StepSync, Tuning

A, B, C = "abc"
GRACE = 0.0005
STUCK_AFTER = 15


def group(*ranks, grace=GRACE, filler_tokens=0, size=0):
    sync = StepSync(size or len(ranks), Tuning(grace, STUCK_AFTER, filler_tokens))
    sync.set_ranks(ranks)
    return sync


def step(sync, ranks, now):
    for rank in ranks:
        sync.announced(rank, now)


def sent(sync, now):
    return sync.take_due(now).send


def test_all_laggards_are_woken_at_once_after_the_grace():
    sync = group(A, B, C)
    assert sync.next_due() is None
    sync.announced(A, now=0)
    assert (sent(sync, GRACE / 2), sync.next_due()) == ([], GRACE)
    assert sent(sync, GRACE) == [Idle(B, 1), Idle(C, 1)]
    assert sent(sync, STALL / 2) == []


def test_an_announcement_that_overtakes_a_peers_is_not_lost():
    sync = group(A, B)
    step(sync, (A, A, B), now=0)
    assert sent(sync, 0.1) == [Idle(B, 2)]


def test_missing_steps_are_asked_for_one_after_another():
    sync = group(A, B)
    step(sync, (A, A), now=0)
    [first] = sent(sync, 0.5)
    assert sent(sync, 0.6) == []
    sync.ended(first, answered=True, now=0.6)
    assert sent(sync, 0.6) == [Idle(B, 2)]


def test_empty_ranks_are_woken_ahead_until_the_request_is_at_its_limit():
    sync = group(A, B)
    step(sync, (A, B), now=0)
    sync.dispatched(A, limit=2, now=1)
    assert sent(sync, 1) == [Idle(B, 2)]
    step(sync, (A, B), now=1)
    assert sent(sync, 1) == [Idle(B, 3)]
    step(sync, (A, B), now=1.02)
    assert sent(sync, 1.03) == []


def test_a_long_grace_turns_waking_ahead_off():
    sync = group(A, B, grace=0.2)
    step(sync, (A, B), now=0)
    sync.dispatched(A, limit=9, now=1)
    sync.announced(A, now=1)
    assert (sent(sync, 1), sync.next_due()) == ([], 1.2)


def test_a_rank_with_work_gets_longer_but_not_for_ever():
    sync = group(A, B, C)
    for rank in (B, C):
        sync.dispatched(rank, math.inf, now=0)
    sync.announced(A, now=0)
    assert sync.next_due() == BUSY_GRACE
    sync.emptied(C, now=0)
    assert sent(sync, GRACE) == [Idle(C, 1)]
    assert sent(sync, BUSY_GRACE) == [Idle(B, 1)]


def test_a_failed_idle_is_sent_again_ever_more_slowly():
    sync = group(A, B)
    sync.announced(A, now=0)
    now, waits = GRACE, []
    for _ in range(12):
        [idle] = sent(sync, now)
        assert idle == Idle(B, 1)
        sync.ended(idle, answered=False, now=now)
        waits.append(round(sync.next_due() - now, 6))
        now = sync.next_due()
    assert (waits[:3], waits[-2:]) == ([0.005, 0.01, 0.02], [1, 1])


def test_an_idle_that_fails_after_its_step_was_announced_is_not():
    sync = group(A, B)
    sync.announced(A, now=0)
    [idle] = sent(sync, 1)
    sync.announced(B, now=1)
    sync.ended(idle, answered=False, now=2)
    assert sync.next_due() is None


def test_a_replacement_owes_only_the_step_that_its_peers_wait_in():
    sync = group(A, B)
    step(sync, (A, B, A, B, A), now=0)
    sync.set_ranks([A, B, C])
    sync.set_ranks([A, C])
    assert sent(sync, 1) == [Idle(C, 3)]


def test_a_rank_that_holds_a_request_and_never_steps_is_seldom_waited_for():
    sync = group(A, B)
    for rank in (A, B):
        sync.dispatched(rank, math.inf, now=0)
    waits = {}
    for number in range(1, 35):
        now = number / 10
        sync.announced(A, now)
        waits[number] = round(sync.next_due() - now, 6)
        [idle] = sent(sync, sync.next_due())
        sync.announced(B, now + 0.051)
        sync.ended(idle, answered=True, now=now + 0.09)
    long_waits = {number: wait for number, wait in waits.items() if wait != GRACE}
    assert long_waits == {1: BUSY_GRACE, 17: LATENESS, 33: LATENESS}
    step(sync, (A, B, A, B, A), now=4)  # it steps by itself again
    assert sync.next_due() == 4 + BUSY_GRACE


def test_a_step_that_we_never_heard_of_is_found_out():
    sync = group(A, B)
    step(sync, (A, B), now=0)
    sync.dispatched(A, limit=1, now=1)  # and A is waiting in step 2 already
    [ahead] = sent(sync, 1)
    sync.announced(B, now=1)
    assert sent(sync, sync.next_due()) == [Idle(A, 2)]
    sync.announced(A, now=2)
    sync.ended(ahead, answered=True, now=2)
    assert sync.next_due() == 2 + STALL
    assert sent(sync, 2 + STALL) == [Idle(B, 3)]


def test_a_step_that_every_rank_is_in_may_take_longer():
    sync = group(A, B)
    sync.dispatched(A, limit=1, now=0)
    sync.announced(A, now=0)
    sent(sync, GRACE)
    sync.announced(B, now=1)
    assert sync.next_due() == 1 + LONG_STALL


def test_waking_for_another_nodes_request_after_a_rest_is_no_stall():
    here, there = group(A), group(B)
    here.announced(A, now=0)
    there.announced(B, now=0)
    here.hear_peer("there", there.progress(0), now=0)
    [recount] = sent(here, STALL)  # nodes that meet compare their counts
    here.announced(A, now=STALL)
    here.ended(recount, answered=True, now=STALL)
    there.announced(B, now=STALL)
    here.hear_peer("there", there.progress(STALL), now=STALL)
    assert sent(here, STALL) == []
    there.dispatched(B, limit=9, now=60)
    here.hear_peer("there", there.progress(60), now=60)
    assert sent(here, 60) == [Idle(A, 3)]
    assert here.next_due() >= 60 + STALL


def test_ranks_that_do_not_announce_are_left_alone():
    sync = group(A, B)
    sync.dispatched(A, math.inf, now=0)
    assert (sent(sync, 0), sync.next_due()) == ([], None)
    step(sync, (A, B), now=0)
    # They are replaced by stock engines, which answer and say nothing.
    now, count = 0, 0
    while (due := sync.next_due()) is not None and count < 100:
        now = max(now, due)
        for idle in sent(sync, now):
            sync.ended(idle, answered=True, now=now)
            count += 1
    assert 8 <= count <= 9


def test_ranks_found_one_by_one_keep_their_first_steps():
    sync = group(size=3)
    for known in ([A], [A, B]):
        sync.set_ranks(known)
        sync.announced(known[-1], now=0)
    sync.set_ranks([A, B, C])
    assert sent(sync, 1) == [Idle(C, 1)]


def test_a_fillers_life():
    sync, length = group(A, B, filler_tokens=20), 20
    step(sync, (A, B), now=0)
    sync.dispatched(A, math.inf, now=1)
    first, second = Idle(B, 2, length), Idle(B, 2 + length - OVERLAP, length)
    assert sync.take_due(1) == Due([first], [])
    for _ in range(length - OVERLAP - 1):
        step(sync, (A, B), now=1)
        assert sync.take_due(1) == Due([], [])
    step(sync, (A, B), now=1)
    assert sync.take_due(1) == Due([second], [])
    sync.ended(first, answered=True, now=1)
    sync.dispatched(B, math.inf, now=1)
    assert sync.take_due(1) == Due([], [second])


def test_a_first_announcement_that_is_lost_is_made_up_for():
    sync = group(A, B)
    sync.counts.suspect_steps()
    sync.dispatched(A, math.inf, now=0)
    assert (sent(sync, 0), sync.next_due()) == ([], LONG_STALL)
    idles = sent(sync, LONG_STALL)
    assert idles == [Idle(A, 1), Idle(B, 1)]
    assert sync.counts.stuck_without(LONG_STALL + 8 * STUCK_AFTER) == []
    # They answer without announcing a step, so they are stock engines after all.
    for idle in idles:
        sync.ended(idle, answered=True, now=130)
    assert sync.next_due() is None
