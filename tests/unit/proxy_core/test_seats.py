import random

import pytest

from proxy_core.scheduling.seats import Reading, Seats


def limits(capacities, seats=None, interval=0.2):
    """The limit after each reading of a rank that always has as many sequences as it may."""
    random.seed(len(capacities))
    seats, sequences, history = seats or Seats(), 0, []
    for capacity in capacities:
        running, number = min(sequences, capacity), seats.reading.number + 1
        seats.note_reading(
            Reading(number, sequences - running, running), sequences, interval * number
        )
        history.append(sequences := seats.limit)
    return history


@pytest.mark.parametrize("capacity", [1, 10, 256])
def test_the_limit_of_a_rank_settles_at_what_it_can_run(capacity):
    settled = limits([capacity] * 200, interval=2)[20:]
    assert capacity <= min(settled) <= max(settled) <= capacity + 1
    assert settled.count(capacity) > 0.85 * len(settled)


def test_the_limit_follows_a_rank_that_can_run_more_and_then_fewer():
    history = limits([10] * 100 + [200] * 80 + [50] * 10, interval=2)
    assert 200 <= history[179] <= 201
    assert 50 <= history[-1] <= 51


@pytest.mark.parametrize("guess", [1, 30, 500])
def test_a_wrong_guess_is_soon_put_right(guess):
    seats = Seats()
    seats.expect(guess)
    assert limits([32] * 24, seats)[-1] in (32, 33)
    assert (seats.when_full, seats.was_seen_full) == (32, True)


def test_readings_are_needed_only_until_the_limit_has_settled():
    seats = Seats()
    assert seats.needs_reading(0)
    limits([32] * 2, seats)
    assert (seats.needs_reading(1), seats.needs_reading(seats.limit)) == (False, True)
    limits([32] * 18, seats)
    assert not seats.needs_reading(32)


def test_quick_readings_do_not_raise_the_limit_while_its_requests_are_in_prefill():
    seats = Seats()
    for number in range(1, 11):
        seats.note_reading(Reading(number), seats.limit if number > 1 else 0, 0.1 * number)
    assert seats.limit == 32


def test_a_moments_wait_does_not_lower_the_limit():
    seats = Seats()
    limits([32] * 24, seats)
    for number, waiting, running in [(25, 0, 20), (26, 2, 20), (27, 5, 22), (28, 0, 25)]:
        seats.note_reading(Reading(number, waiting, running), 32, 0.2 * number)
        assert seats.limit >= seats.when_full == 32


def test_a_rank_that_is_still_filling_up_is_not_taken_for_full():
    seats = Seats()
    for number, (waiting, running) in enumerate([(0, 0), (6, 4), (5, 9), (4, 14)], 1):
        seats.note_reading(Reading(number, waiting, running), 20, 0.2 * number)
    assert not seats.has_been_full
    seats.note_reading(Reading(5, 6, 14), 20, 1)
    assert seats.limit == 14
