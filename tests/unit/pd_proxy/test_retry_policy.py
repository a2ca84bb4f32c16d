"""The numbered rules at the top of retry_policy.py, and the budget."""

import itertools

import pytest

from pd_proxy.request.retry_policy import Attempts, Budget, Others, RetryLimits, Verdict
from proxy_core.errors import Cause

GIVE_UP, RETRY, ON_BUDGET = Verdict.GIVE_UP, Verdict.RETRY, Verdict.RETRY_ON_BUDGET


def new_request():
    return Attempts(RetryLimits(attempts=3, resumes=5, budget=0.2))


def verdicts(cause, others=Others.ALL_TRIED, status=500, got_further=False, request=None):
    """Fail a request in one way until it is given up, and return the verdicts before that."""
    request = request or new_request()
    judged = (request.judge(cause, status, got_further, others) for _ in range(50))
    return list(itertools.takewhile(lambda verdict: verdict is not GIVE_UP, judged))


@pytest.mark.parametrize("got_further", [False, True])
@pytest.mark.parametrize("cause", [Cause.FINAL, Cause.LOCAL])
def test_a_failure_that_no_other_try_could_mend_ends_the_request(cause, got_further):
    assert verdicts(cause, Others.UNTRIED, got_further=got_further) == []


@pytest.mark.parametrize(
    ("cause", "verdict"),
    [
        (Cause.FAILED, ON_BUDGET),
        (Cause.SILENT, ON_BUDGET),
        (Cause.DIED, RETRY),
        (Cause.EVICTED, RETRY),
    ],
)
def test_a_request_gets_its_attempts_and_needs_the_budget_if_load_may_be_why(cause, verdict):
    assert verdicts(cause) == [verdict] * 2


@pytest.mark.parametrize(
    ("cause", "others", "forgiven"),
    [
        (Cause.STALE, Others.ALL_TRIED, 2),
        (Cause.STALLED, Others.ALL_TRIED, 2),
        (Cause.UNSENT, Others.ALL_TRIED, 0),
        (Cause.UNSENT, Others.ALL_TRIED_AND_IT_HAS_GONE, 3),
        (Cause.UNSENT, Others.NONE_UP, 3),
    ],
)
def test_the_first_few_failures_that_are_no_ones_fault_are_not_attempts(cause, others, forgiven):
    assert verdicts(cause, others) == [RETRY] * (forgiven + 2)


def test_a_request_that_reached_no_engine_may_try_every_other():
    request = new_request()
    assert verdicts(Cause.UNSENT, Others.UNTRIED, request=request) == [RETRY] * 50
    assert verdicts(Cause.DIED, request=request) == [RETRY] * 2


@pytest.mark.parametrize(
    ("cause", "verdict"), [(Cause.DIED, RETRY), (Cause.SILENT, RETRY), (Cause.FAILED, ON_BUDGET)]
)
def test_a_stream_that_gets_further_is_resumed_up_to_the_limit(cause, verdict):
    assert verdicts(cause, got_further=True) == [verdict] * 5


def test_a_resumed_stream_gets_all_its_attempts_again():
    request = new_request()
    for got_further in (False, False, True):
        request.judge(Cause.DIED, 500, got_further, Others.UNTRIED)
    assert verdicts(Cause.DIED, request=request) == [RETRY] * 2


@pytest.mark.parametrize(
    ("status", "others", "expected"),
    [
        (429, Others.UNTRIED, [RETRY] * 2),
        (429, Others.ALL_TRIED, []),
        (429, Others.NONE_UP, []),
        (503, Others.ALL_TRIED, [ON_BUDGET] * 2),
        (503, Others.NONE_UP, [RETRY] * 5),
    ],
)
def test_a_declined_request_goes_elsewhere_and_only_a_503_is_repeated(status, others, expected):
    assert verdicts(Cause.DECLINED, others, status) == expected


def test_every_run_of_failures_ends():
    no_one_new = set(Others) - {Others.UNTRIED}
    for case in itertools.product(Cause, (429, 503), (False, True), no_one_new):
        attempts = new_request()
        assert [attempts.judge(*case) for _ in range(6)][-1] is Verdict.GIVE_UP


def spendable(budget):
    return sum(budget.spend() for _ in range(1000))


def test_the_budget_starts_with_a_few_retries_and_earns_its_share():
    budget = Budget(0.25)
    assert spendable(budget) == 10
    for _ in range(11):
        budget.earn()
    assert (spendable(budget), spendable(Budget(0))) == (2, 0)


def test_the_budget_cannot_be_saved_up_without_end():
    budget = Budget(0.2)
    for _ in range(10_000):
        budget.earn()
    assert spendable(budget) == 100
