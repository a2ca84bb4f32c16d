"""The checks of a chaos run pass what is right, and fail what is not."""

import json
from types import SimpleNamespace

import pytest

from tests.chaos import excess, sglang, usage
from tests.chaos.doors import Door
from tests.chaos.excess import Asked, Drain, Run
from tests.chaos.store import Absence, Store
from tests.support.replies import Answer, event
from tests.support.rig import CHAT, COMPLETIONS, RESPONSES

B_IS_CUT_OFF = [Absence("b", start=100, mended=110, end=111)]


def runs(door, count, start, end=None):
    return [Run(str(n), door, start, start, end or start + 1) for n in range(count)]


def served_at(per_second, seconds, start=0):
    times = (start + number / per_second for number in range(int(per_second * seconds)))
    return [Asked("rated", "a", at, at, is_served=True) for at in times]


def test_slots_are_summed_over_the_doors():
    full = runs("a", 2, 0) + runs("b", 2, 0.5) + runs("c", 2, 1)
    assert excess.of_slots(full, 4, []) == []
    [problem] = excess.of_slots(full + runs("c", 1, 0.9), 4, [])
    assert "with 5" in problem


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ([], None),
        (runs("b", 2, 108), "had 2 for a share of 1"),
        (runs("c", 1, 106), "exceeded"),
        (runs("a", 4, 112) + runs("b", 1, 112), "exceeded"),
    ],
    ids=["its share", "more than that", "by the others", "afterwards"],
)
def test_only_a_cut_off_door_s_last_share_is_excused(more, problem):
    usual = runs("a", 3, 101) + runs("b", 1, 101) + runs("a", 4, 106) + runs("b", 1, 106)
    problems = excess.of_slots(usual + more, 4, B_IS_CUT_OFF)
    assert [problem in one for one in problems] == ([True] if problem else [])


def test_a_drain_binds_every_door_that_can_have_heard_of_it():
    earlier, meanwhile = [Drain(90, 120)], [Drain(102, 120)]
    assert excess.of_drains(runs("b", 1, 105) + runs("a", 1, 121), meanwhile, B_IS_CUT_OFF) == []
    assert excess.of_drains(runs("b", 1, 105), earlier, B_IS_CUT_OFF)
    assert excess.of_drains(runs("a", 1, 105), meanwhile, B_IS_CUT_OFF)
    assert excess.of_drains(runs("b", 1, 112), meanwhile, B_IS_CUT_OFF)


def test_a_rate_may_be_off_by_a_tenth():
    burst = served_at(1000, 0.12)
    assert excess.of_rate(burst + served_at(2.1, 600), 120, []) == []
    assert excess.of_rate(burst + served_at(2.3, 600), 120, [])
    refilled = burst + served_at(2, 600) + served_at(1000, 0.03, start=500)
    assert excess.of_rate(refilled, 120, [])
    doubled = burst + served_at(2, 600) + served_at(2, 10, start=100)
    assert excess.of_rate(doubled, 120, [])
    assert excess.of_rate(doubled, 120, B_IS_CUT_OFF) == []
    refused = [Asked("rated", "a", one.sent, one.sent) for one in served_at(2, 600)]
    [problem] = excess.of_rate(burst + served_at(1.6, 600) + refused, 120, [])
    assert problem.startswith("only")


@pytest.mark.parametrize(
    ("logged", "problem"), [("12", None), ("122", "several"), ("1", "no line"), ("123", "stranger")]
)
def test_a_request_has_one_line_in_the_usage_log(tmp_path, logged, problem):
    door = Door(SimpleNamespace(name="a"), None, tmp_path / "usage")
    for request_id in "12":
        with door.life.serving(request_id):
            door.life.note_answer(request_id)
    door.usage_log.write_text("".join(json.dumps({"request_id": one}) + "\n" for one in logged))
    assert [problem in one for one in usage.mismatches(door)] == ([True] if problem else [])


def test_a_room_has_one_leg_of_each_role_and_is_empty_at_the_end():
    legs = {("prefill", 1): 1, ("decode", 1): 1}
    assert sglang.misused_rooms(legs, {"a": 0}) == []
    assert sglang.misused_rooms(legs | {("decode", 2): 2}, {"a": 0})
    assert sglang.misused_rooms(legs, {"a": 1})


def test_a_crash_excuses_only_the_requests_that_were_open_in_its_deployment():
    crashes = sglang.Crashes()
    before, elsewhere = crashes.watch("a"), crashes.watch("b")
    with crashes.of(["a"]):
        during = crashes.watch("a")
    assert [one() for one in (before, during, elsewhere)] == [True, True, False]
    assert not crashes.watch("a")()


@pytest.mark.parametrize(
    ("path", "shown", "is_excused"),
    [
        (CHAT, [{"choices": []}], True),
        (CHAT, [], False),
        (COMPLETIONS, [{"choices": []}], False),
        (RESPONSES, [{"type": "response.output_item.added"}], True),
        (RESPONSES, [{"type": "response.created"}], False),
    ],
)
def test_a_crash_may_end_only_a_stream_with_output_and_no_ids(path, shown, is_excused):
    answer = Answer(200, {}, b"".join(map(event, [*shown, {"error": {}}])))
    assert sglang.cannot_survive_crash(answer, path) == is_excused


async def test_the_store_may_hold_no_secret_and_nothing_of_a_gone_worker(store):
    watched = Store(store)
    store.client.hset("records", mapping={"one": "x", "other": "y"})
    assert await watched.excess(workers=2) == []
    assert await watched.excess(workers=1, seconds=0)
    for text in (b"a digest", b"Bearer key-of-chat", b"17 w0 w1 w2 w3"):
        watched.look_for_secrets(text)
    assert len(watched.leaks) == 2
