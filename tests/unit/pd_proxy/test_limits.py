import dataclasses

import pytest

from pd_proxy.tenancy.limits import CONCURRENT, REQUESTS, TOKENS, Limits
from pd_proxy.tenancy.settings import TenantSettings


def settings(**given):
    unset = dict.fromkeys(field.name for field in dataclasses.fields(TenantSettings))
    return TenantSettings(**unset | given)


def limited(**given):
    limits = Limits(on_change=lambda: None)
    limits.configure(settings(**given), now=0)
    return limits


def levels(limits, now):
    return {name: bucket.level for name, bucket in limits.levels(now).items()}


def test_a_request_that_ends_makes_room_for_another():
    limits = limited(max_concurrent=2)
    assert [limits.begin(1, now=0) for _ in range(2)] == [None, None]
    assert limits.begin(1, now=1000).limit == CONCURRENT
    limits.end(sequences=1)
    assert limits.begin(1, now=1000) is None


def test_a_refusal_says_how_long_to_wait_and_that_is_enough():
    limits = limited(requests_per_minute=2)
    assert [limits.begin(1, now=0) for _ in range(2)] == [None, None]
    assert limits.begin(1, now=10) == (REQUESTS, "2 requests a minute", pytest.approx(20))
    assert limits.begin(1, now=29.9) is not None
    assert limits.begin(1, now=30.1) is None


def test_idle_time_saves_up_no_more_than_a_minutes_worth():
    limits = limited(requests_per_minute=3)
    assert [limits.begin(1, now=3600) is None for _ in range(4)] == [True, True, True, False]


def test_a_refused_request_takes_nothing():
    limits = limited(requests_per_minute=10, tokens_per_minute=100)
    limits.begin(60, now=0)
    assert limits.begin(60, now=0).limit == TOKENS
    assert (levels(limits, 0), limits.open_requests) == ({REQUESTS: 9, TOKENS: 40}, 1)
    assert limits.refusals == {CONCURRENT: 0, REQUESTS: 0, TOKENS: 1}


def test_of_several_limits_the_one_with_the_longest_wait_is_named():
    limits = limited(max_concurrent=1, requests_per_minute=1, tokens_per_minute=60)
    limits.begin(60, now=0)
    assert limits.begin(5, now=0)[::2] == (REQUESTS, 60)


def test_a_prompt_larger_than_the_bucket_waits_only_until_it_is_full():
    limits = limited(tokens_per_minute=60)
    limits.begin(30, now=0)
    assert limits.begin(1000, now=0).wait == 30
    assert limits.begin(1000, now=30) is None


def test_a_long_reply_leaves_a_debt():
    limits = limited(tokens_per_minute=60)
    limits.begin(10, now=0)
    limits.charge(170, begun_under=60, now=0)
    assert limits.begin(10, now=0).wait == 130
    assert dict(limits.headers(now=0)) == {
        b"x-ratelimit-limit-tokens": b"60",
        b"x-ratelimit-remaining-tokens": b"0",
        b"x-ratelimit-reset-tokens": b"180.000s",
    }


@pytest.mark.parametrize(
    ("used", "new_rate", "left"),
    [(40, 600, 560), (40, 50, 10), (40, 6, 0), (120, 6, -6)],
    ids=["raised", "lowered", "lowered below the use", "a minute's debt stays a minute's"],
)
def test_a_new_rate_keeps_what_has_been_used(used, new_rate, left):
    limits = limited(tokens_per_minute=60)
    limits.begin(used, now=0)
    limits.configure(settings(tokens_per_minute=new_rate), now=0)
    assert levels(limits, 0) == {TOKENS: left}


def test_buckets_refill_while_the_proxy_is_down():
    before, after = limited(tokens_per_minute=60), Limits(on_change=lambda: None)
    before.begin(50, now=0)
    after.restore(before.levels(now=0), then=-20)
    after.configure(settings(tokens_per_minute=60), now=0)
    assert levels(after, 0) == {TOKENS: 30}


def test_a_client_is_told_to_come_back_within_a_minute_however_deep_the_debt():
    limits = limited(tokens_per_minute=60)
    limits.begin(600, now=0)
    assert [limits.begin(1, now).retry_after for now in (0, 530.5)] == [60, 11]


@pytest.mark.parametrize("rate", ["requests_per_minute", "tokens_per_minute"])
def test_a_rate_that_a_restart_lowers_makes_no_one_wait_over_a_minute(rate):
    before, after = limited(**{rate: 1000}), Limits(on_change=lambda: None)
    for _ in range(900):
        before.begin(1, now=0)
    after.restore(before.levels(now=0), then=0)
    after.configure(settings(**{rate: 1}), now=0)
    assert after.begin(10**6, now=0).wait == 60
