"""A tenant's limits hold for all front doors together."""

import asyncio
import json
from collections import Counter

import pytest

from engine_sim.faults import Fault
from tests.support.cluster import stat
from tests.support.doors import frozen_process, start_doors
from tests.support.replies import question
from tests.support.rig import COMPLETIONS, PATIENT
from tests.support.waiting import until
from tests.system.fleet.parts import until_held
from tests.system.tenants.parts import key, send, tenants

USAGE = {"prompt_tokens": 10, "completion_tokens": 990, "total_tokens": 1000}


def answer(request):
    request.reply({"choices": [{"text": "a", "finish_reason": "stop"}], "usage": USAGE})


@pytest.fixture
def flags_for(tmp_path):
    def flags(engine, **limits):
        config = {"connector": "none", "decode": [engine.address]} | tenants(team=limits)
        (path := tmp_path / "lockstep.yaml").write_text(json.dumps(config))
        return "--config", path

    return flags


async def two_doors(rig, store, flags):
    doors = await start_doors(rig, *[(*flags, *store.flags)] * 2)
    for door in doors:
        await door.until_serving()
    return doors


async def burst(doors, count):
    answers = await asyncio.gather(*(send(doors[n % len(doors)], "team") for n in range(count)))
    return Counter(one.status for one in answers)


async def test_a_burst_at_two_doors_gets_one_bucket_which_a_new_door_finds_empty(
    store, rig, flags_for
):
    flags = flags_for(await rig.mock(answer), **{"requests-per-minute": 4})
    doors = await two_doors(rig, store, flags)
    assert await burst(doors, 20) == {200: 4, 429: 16}
    late = await rig.pd(*flags, *store.flags)
    await late.until_serving()
    assert await burst([late], 4) == {429: 4}


async def test_a_long_reply_at_one_door_leaves_the_debt_at_the_other(store, rig, flags_for):
    flags = flags_for(await rig.mock(answer), **{"tokens-per-minute": 100})
    a, b = await two_doors(rig, store, flags)
    assert (await send(a, "team")).status == 200

    async def remaining():
        counted = await send(b, "team", path="/tokenize")
        return counted.headers["x-ratelimit-remaining-tokens"] == "0"

    await until(remaining)
    assert (await send(b, "team")).status == 429


@pytest.mark.parametrize("used", [1, 2])
async def test_max_concurrent_is_for_all_doors_and_one_can_use_it_whole(
    store, rig, flags_for, used
):
    engine = await rig.mock()
    doors = await two_doors(rig, store, flags_for(engine, **{"max-concurrent": 8}))
    requests = [send(doors[n % used], "team") for n in range(20)]
    await until(lambda: sum(one.done() for one in requests) == 12 and len(engine.requests) >= 8)
    assert (await send(doors[1], "team")).status == 429
    for request in engine.requests:
        answer(request)
    assert Counter(one.status for one in await asyncio.gather(*requests)) == {200: 8, 429: 12}


async def test_a_frozen_doors_queued_request_does_not_go_on_in_a_place_that_is_taken(
    store, rig, processes, flags_for
):
    engine = await rig.sim("decode")
    flags = *flags_for(engine, **{"max-concurrent": 1}), *store.flags
    frozen, other = await asyncio.gather(processes.pd(*flags), rig.pd(*flags))
    for door in frozen, other:
        await door.until_serving()
    assert (await other.post(b"", "/pause?hold_only=true")).status == 200
    queued = frozen.posting(question(COMPLETIONS, "a", 4), headers=key("team"), timeout=PATIENT)
    await until_held(frozen, 1)
    with frozen_process(frozen.process):
        assert (await other.post(b"", "/resume", timeout=PATIENT)).status == 200
        engine.routes.faults.add(Fault("hang", after_tokens=1, times=1))
        running = send(other, "team", stream=True)
        await until(lambda: stat([engine], "open") == [1])
    assert "limit of 1 open sequences" in (await queued).json["error"]["message"]
    running.cancel()
    await asyncio.wait([running])


async def test_a_door_with_no_share_left_says_that_it_lacks_the_store(store, rig, flags_for):
    engine = await rig.mock()
    a, b = await two_doors(rig, store, flags_for(engine, **{"max-concurrent": 1}))
    running, request = send(a, "team"), await engine.next_request()
    assert (await send(b, "team")).error.endswith("limit of 1 open sequences")
    store.stop()
    await b.until_status(lambda status: not status["store"]["reachable"])
    assert (await send(b, "team")).error.endswith("share of it while it lacks the store")
    answer(request)
    assert (await running).status == 200


async def test_without_the_store_requests_go_on_within_the_rate(store, rig, flags_for):
    flags = flags_for(await rig.mock(answer), **{"requests-per-minute": 4})
    doors = await two_doors(rig, store, flags)
    with store.frozen():
        assert await burst(doors, 20) == {200: 4, 429: 16}


async def test_workers_share_a_bucket_and_usage_outlasts_a_change_in_their_number(
    rig, processes, flags_for
):
    flags = flags_for(await rig.mock(answer), **{"requests-per-minute": 4})
    door = await processes.pd("--workers", 2, *flags)
    await door.until_serving()
    assert await burst([door], 20) == {200: 4, 429: 16}
    await door.stop()
    alone = await rig.pd(*flags, "--port", door.port, start=False)
    alone.port, alone.url = door.port, door.url
    await alone.start()
    await alone.until_serving()
    assert [one["requests"] for one in (await alone.status())["tenants"][0]["usage"]] == [4]
    assert await burst([alone], 4) == {429: 4}
    assert len(list(rig.state_dir.glob("*.tenants*"))) == 1
