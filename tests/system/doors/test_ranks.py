"""Ranks' load and slots, through several front doors."""

import asyncio
import contextlib
import json
import re

import pytest

from tests.support.cluster import stat
from tests.support.doors import CLUSTER_KEY, Wire, start_doors
from tests.support.mock_engine import decoded, prefilled
from tests.support.waiting import until

BODY = {"prompt": [1] * 100, "max_tokens": 1}


@pytest.fixture
async def postings(rig):
    """Requests that are left open."""
    tasks = []
    yield tasks
    await hang_up(tasks)


async def hang_up(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def plain(engines, *flags):
    return "--connector", "none", *(f"--decode={engine.address}" for engine in engines), *flags


async def serving(rig, *flags_of_each):
    doors = await start_doors(rig, *flags_of_each)
    for door in doors:
        await door.until_serving()
        await door.until_status(lambda status: {m["state"] for m in status["members"]} == {"up"})
    return doors


async def node_for(rig, doors, ranks, *flags):
    others = [f"--pd-proxy={door.register}" for door in doors[1:]]
    flags += "--cluster-key", CLUSTER_KEY, *others, *(f"--rank={rank}" for rank in ranks)
    node = await rig.dp(*flags, pd=doors[0])
    for door in doors:
        await door.until_decoders_use("link")
        await door.until_serving()
    return node


async def requests_seen_by(door):
    page = (await door.get("/metrics")).body.decode()
    return sum(map(float, re.findall(r"^lockstep_rank_requests_in_flight\S* (\S+)", page, re.M)))


async def until_seen(door, count):
    async def has_seen():
        return await requests_seen_by(door) == count

    await until(has_seen, 15)


@pytest.mark.parametrize("is_behind_node", [False, True])
async def test_two_doors_send_a_rank_no_more_than_its_limit_together(store, rig, is_behind_node):
    engines = [await rig.sim("decode") for _ in range(2)]
    flags = *store.flags, *plain([] if is_behind_node else engines, "--max-per-rank", 4)
    if is_behind_node:
        doors = await start_doors(rig, flags, flags)
        # Left to itself, this node would send most of the short prompts to one rank.
        await node_for(rig, doors, [one.spec for one in engines], "--policy", "least-tokens")
    else:
        doors = await serving(rig, flags, flags)

    async def peaks_with(senders):
        bodies = [{"prompt": [1] * (1 if n % 8 else 2000), "max_tokens": 60} for n in range(24)]
        posts = asyncio.gather(*(senders[n % 2].post(body) for n, body in enumerate(bodies)))
        peaks = [0, 0]
        while not posts.done():
            peaks = list(map(max, peaks, stat(engines, "open")))
            await asyncio.sleep(0)
        assert {answer.status for answer in posts.result()} == {200}
        return peaks

    assert await peaks_with(doors) == [4, 4]
    assert await peaks_with([doors[0], doors[0]]) == [4, 4]


async def test_a_prefillers_only_slot_goes_to_whichever_door_needs_it(store, rig, postings):
    prefiller, decoder = await rig.mock(), await rig.mock(decoded)
    flags = *store.flags, "--prefill", prefiller.address, "--decode", decoder.address
    doors = await serving(rig, *[(*flags, "--max-per-prefiller", 1)] * 2)
    for round_, (first, second) in enumerate((doors, doors[::-1])):
        postings.append(first.posting(BODY))
        request = await prefiller.next_request()
        postings.append(second.posting(BODY))
        await second.until_status(lambda status: status["waiting"]["prefiller"] == 1)
        assert len(prefiller.requests) == 2 * round_ + 1
        prefilled(request)
        prefilled(await prefiller.next_request())
        assert {answer.status for answer in await asyncio.gather(*postings)} == {200}


async def test_a_policy_sees_another_doors_sequences(store, rig, postings):
    engines = [await rig.mock() for _ in range(2)]
    flags = *store.flags, *plain(engines, "--decode-policy", "least-requests")
    first, second = await serving(rig, flags, flags)
    postings.append(first.posting(BODY | {"n": 5}))
    await until_seen(second, 1)
    idle, busy = sorted(engines, key=lambda engine: len(engine.requests))
    for _ in range(4):
        postings.append(second.posting(BODY))
    await until(lambda: len(idle.requests) + len(busy.requests) == 5)
    assert len(idle.requests) == 4


async def test_a_nodes_report_adds_only_the_senders_that_share_nothing(store, rig, postings):
    rank, flags = await rig.mock(), plain([], "--decode-policy", "least-tokens")
    sharing, alone = (*store.flags, *flags), ("--cluster-key", CLUSTER_KEY, *flags)
    doors = await start_doors(rig, sharing, sharing, alone)
    node = await node_for(rig, doors, [rank.address])
    for count, sender in enumerate((*doors, node), start=1):
        postings.append(sender.posting(BODY))
        await until(lambda n=count: len(rank.requests) == n)
    # The door that shares nothing knows of the others only from the report.
    for door in reversed(doors):
        await until_seen(door, 4)


async def test_a_door_that_is_cut_off_serves_on_its_share_and_forgets_the_others_load(
    store, rig, postings
):
    engine = await rig.mock()
    flags = plain([engine], "--max-per-rank", 4)
    async with Wire(store) as wire, contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(hang_up, postings)
        lonely, other = await serving(rig, (*wire.flags, *flags), (*store.flags, *flags))
        postings.append(other.posting(BODY))
        await until_seen(lonely, 1)
        wire.cut()
        await until_seen(lonely, 0)
        postings += [lonely.posting(BODY) for _ in range(3)]
        await until(lambda: len(engine.requests) == 3)
        await lonely.until_status(lambda status: status["waiting"]["decoder"] == 1)
        wire.mend()
        await until(lambda: len(engine.requests) == 4)


async def test_a_deployment_that_a_reload_adds_shares_its_limit(store, rig, postings, tmp_path):
    old, new, path = await rig.mock(decoded), await rig.mock(), tmp_path / "config.yaml"

    def configure(name, engine):
        deployment = {"connector": "none", "decode": [engine.address], "max-per-rank": 1}
        path.write_text(json.dumps({"deployments": {name: deployment}}))

    configure("old", old)
    doors = await serving(rig, *[(*store.flags, "--config", path)] * 2)
    configure("new", new)
    for door in doors:
        assert (await door.post({}, "/reload")).status == 200
    postings += [door.posting(BODY) for door in doors]
    request = await new.next_request()
    for door in doors:
        await until_seen(door, 1)
    assert len(new.requests) == 1
    decoded(request)
    decoded(await new.next_request())
    assert {answer.status for answer in await asyncio.gather(*postings)} == {200}
