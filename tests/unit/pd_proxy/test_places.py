import pytest

from pd_proxy.admission.claim import Claim, Priority
from pd_proxy.admission.order import Entry
from pd_proxy.admission.places import Busy, Places
from pd_proxy.scheduling.matching import Constraints
from proxy_core.scheduling.policy import Demand

SIZE = 6


def entry(tenant, priority=Priority.LOW, weight=1):
    return Entry(Constraints("m"), Demand(), Claim(tenant, priority, weight, since=0))


def flood(places, tenant, commits=False, **keys):
    """Return how many of the tenant's requests find a place."""
    count = 0
    while (loser := places.to_turn_away_for(new := entry(tenant, **keys), SIZE)) is not new:
        count += 1
        assert count <= SIZE
        if loser:
            places.remove(loser)
        places.add(new)
        if commits:
            new.claim.commit()
    return count


def test_one_tenant_cannot_keep_another_out_of_a_full_queue():
    places = Places()
    for _ in range(SIZE):
        places.add(newest := entry("a"))
    assert places.to_turn_away_for(new := entry("a"), SIZE) is new
    assert places.to_turn_away_for(entry("b"), SIZE) is newest


def test_places_go_by_priority_and_then_by_weight():
    places = Places()
    assert [flood(places, "a"), flood(places, "b", weight=2), len(places)] == [6, 4, SIZE]
    assert [flood(places, "c", priority=Priority.HIGH), len(places)] == [6, SIZE]


def test_committed_requests_keep_no_one_from_their_part():
    places = Places()
    assert [flood(places, tenant, commits=True) for tenant in "abca"] == [6, 3, 2, 0]
    assert flood(places, "d", priority=Priority.HIGH) == SIZE


@pytest.mark.parametrize(
    ("count", "time_left", "least", "most"),
    [(b"0", 60, 1, 7), (b"1", 3600, 15, 60), (b"1", 0, 1, 1)],
)
def test_an_sdk_is_told_to_wait_longer_before_its_last_try(count, time_left, least, most):
    headers = [(b"x-stainless-retry-count", count)]
    waits = [int(Busy("", time_left).retry_after(headers)[0][1]) for _ in range(200)]
    assert least <= min(waits) <= max(waits) <= most
    assert len(set(waits)) > (most - least) / 2
