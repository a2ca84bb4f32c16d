import pytest

from dp_proxy.step_sync.deduplicator import NotifyDeduplicator


def rank_with(per_step):
    deduplicator = NotifyDeduplicator(per_step)
    deduplicator.set_ranks(["a"])
    return deduplicator


def test_the_first_copy_of_each_step_counts():
    deduplicator = rank_with(3)
    assert [deduplicator.steps("a", None, now=0) for _ in range(7)] == [1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("numbers", "steps"),
    [
        pytest.param([5, 5, 6, 5, 6], [1, 0, 1, 0, 0], id="copies, in any order"),
        pytest.param([5, 8], [1, 3], id="two lost"),
        pytest.param([900, 0, 1], [1, 1, 1], id="a restart"),
        pytest.param([0, 2**60], [1, 1], id="nonsense"),
    ],
)
def test_numbers_need_no_flag(numbers, steps):
    deduplicator = rank_with(1)
    assert [deduplicator.steps("a", number, now=0) for number in numbers] == steps


@pytest.mark.parametrize(
    ("flag", "truth", "verdict"), [(1, 1, 0), (4, 4, 0), (1, 2, 2), (2, 8, 8), (4, 2, 2), (2, 1, 1)]
)
def test_a_wrong_flag_shows(flag, truth, verdict):
    deduplicator = rank_with(flag)
    for step in range(40):
        for _ in range(truth):
            deduplicator.steps("a", None, now=step / 50)
        deduplicator.note_idle_answer("a")
    assert deduplicator.likely_per_step == verdict


def test_spare_steps_and_a_few_bunched_steps_are_no_evidence():
    deduplicator = rank_with(1)
    for step in range(200):
        deduplicator.steps("a", None, now=(step - (step % 10 == 1)) / 50)
        if step % 2:
            deduplicator.note_idle_answer("a")
    assert deduplicator.likely_per_step == 0


def test_answers_to_steps_from_before_the_count_are_no_evidence():
    deduplicator = rank_with(4)
    deduplicator.note_real_work("a")
    for step in range(40):
        for _ in range(4 * (step >= 2)):
            deduplicator.steps("a", None, now=step / 50)
        deduplicator.note_idle_answer("a")
    assert deduplicator.likely_per_step == 0
